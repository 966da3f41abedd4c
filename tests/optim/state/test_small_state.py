"""8-bit moments and the compact master, held to torch's optimizers in float64 and to the documented format."""

import math
import random

import pytest
import torch

import phi
from phi import functor as fn
from tests.optim_support import (
    UNLISTED,
    assert_same,
    everything_of,
    give_grads,
    new_params,
    params_of,
    rule_of,
    train,
    twins_of,
)
from tests.small_support import CODED, COMPACT, SHAPES, SMALL, all_in_floats, assert_is_a_neighbour, distance, in_floats
from tests.support import copies, same_bits

RULES = {
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "RAdam": {},
    "NAdam": {},
    "Adamax": {},
    "Adadelta": {},
    "SGD": {"momentum": 0.9},
    "RMSprop": {"momentum": 0.5},
    "Lion": {},
    "Lamb": {},
    "Muon": {},
    **{name: {} for name in UNLISTED if rule_of(name).codes},
}


def check_next_step(optimizer, kind, **options):
    """One step from the very state that it has, against a plain optimizer of that `kind` in float64."""
    params, before = params_of(optimizer), all_in_floats(optimizer)
    twins = [torch.nn.Parameter(each.pop("param")) for each in before]
    plain = kind(twins, **options)
    plain.state.update(zip(twins, before, strict=True))
    give_grads(params)
    for param, twin in zip(params, twins, strict=True):
        twin.grad = param.grad.cpu().double()
    optimizer.step(), plain.step()
    for param, twin, after in zip(params, twins, all_in_floats(optimizer), strict=True):
        state = optimizer.state[param]
        bound = 2**-15 if "master_bits" in state else max(2e-6, torch.finfo(param.dtype).eps)
        torch.testing.assert_close(after.pop("param"), twin.detach(), rtol=bound, atol=2e-6)
        for key, got in after.items():
            if (codes := state.get(f"{key}_codes")) is None:
                torch.testing.assert_close(got, plain.state[twin][key].double(), rtol=1e-5, atol=1e-6)
            else:
                exact = plain.state[twin][key]
                exact = torch.where((got - exact).abs() < 1e-6 * exact.abs().max(), got, exact)  # where terms cancel
                assert_is_a_neighbour(got, exact, state[f"{key}_scales"], codes.dtype is torch.int8)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, SMALL),
        pytest.param(torch.float32, CODED, marks=pytest.mark.slow),
        pytest.param(torch.float64, CODED, marks=pytest.mark.slow),
        pytest.param(torch.float16, CODED | {"master_weights": True}, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, CODED | {"stochastic_rounding": True}, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, COMPACT, marks=pytest.mark.slow),
    ],
)
def test_a_step_is_adamws_and_then_rounds_to_a_neighbour(device, dtype, options):
    optimizer = train(phi.optim.AdamW(new_params(device, dtype, SHAPES), lr=0.01, **options), range(2))
    check_next_step(optimizer, torch.optim.AdamW, lr=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RULES if name != "Muon"])
def test_every_rule_has_them(device, name):
    options, params = RULES[name] | {"lr": 0.01}, new_params(device, torch.bfloat16, [(33, 129), (4, 1024), (3,)])
    optimizer = train(getattr(phi.optim, name)(params, **options, **SMALL, max_grad_norm=10.0), range(2))
    assert any(key.endswith("_codes") for key in optimizer.state[params[0]])
    check_next_step(optimizer, getattr(phi.optim, name), **options, max_grad_norm=10.0)


@pytest.mark.slow
def test_muon_has_them(place):
    params = new_params(place, torch.bfloat16, [(33, 129), (64, 64), (64, 64)])
    start, twins = all_in_floats(phi.optim.SGD(params)), twins_of(params)
    ours, plain = phi.optim.Muon(params, lr=0.01, **SMALL), phi.optim.Muon(twins, lr=0.01, master_weights=True)
    for first, got, wanted in zip(start, *(all_in_floats(train(x, range(4))) for x in (ours, plain)), strict=True):
        assert distance(got["param"] - first["param"], wanted["param"] - first["param"]) < 0.05
    assert ours.state[params[0]]["momentum_buffer_codes"].dtype is torch.int8


@pytest.mark.slow_when_emulated
def test_a_users_rule_codes_only_its_marked_state(place, restored_registry):
    @phi.optimizer
    def Mixed(param, grad, mean: phi.FirstMoment, total, size: phi.SecondMoment, *, lr=0.1):
        mean, size = 0.5 * mean + grad, 0.25 + 0 * size
        return {"param": param - lr * mean / fn.amax(abs(mean)), "mean": mean, "total": total + grad, "size": size}

    (param,) = params = new_params(place, shapes=[(9, 459)])
    optimizer = train(Mixed(params, **CODED), range(1))
    assert {key: x.dtype for key, x in optimizer.state[param].items() if x.shape == param.shape} == {
        "mean_codes": torch.int8,
        "total": torch.float32,
        "size_codes": torch.uint8,
    }
    check_next_step(optimizer, Mixed)


def test_a_sum_that_reads_no_codes_stays_within_short_rows(device, restored_registry):
    @phi.optimizer
    def Lars(param, grad, mean: phi.FirstMoment, *, lr=0.1):
        mean = 0.9 * mean + grad * fn.sqrt(fn.sum(param * param) / fn.sum(grad * grad))
        return {"param": param - lr * mean, "mean": mean}

    param = torch.full((2, 33, 129), math.nan, device=device)[0].fill_(2)
    param.grad = torch.ones_like(param)
    Lars([param], **CODED).step()
    torch.testing.assert_close(param, torch.full_like(param, 1.8))


@pytest.mark.parametrize("option", ["mean_scales", "mean_codes"])
def test_the_keys_of_codes_are_no_names_for_options(option):
    exec(f"def Clash(param, grad, mean, *, {option}=1.0): return param", found := {})
    with pytest.raises(phi.InvalidArgumentError, match=f"its own use for the name '{option}'"):
        phi.optimizer(found["Clash"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_all_backends_store_the_same_bits_for_any_shape(device, seed, restored_registry):
    @phi.optimizer
    def Keep(param, grad, mean: phi.FirstMoment, size: phi.SecondMoment):
        return {"param": param + grad, "mean": mean + grad, "size": size + abs(grad)}

    draw = random.Random(seed)
    shapes = [(1 + 4096 // width + draw.randrange(9), width) for width in draw.sample([1, 7, 24, 511, 2049, 4111], 3)]
    results = []
    for where, flags in ((device, {}), ("cpu", {"cpu_isa": "off"})):
        torch.manual_seed(seed)
        params = [torch.nn.Parameter(torch.randn(shape).bfloat16().to(where)) for shape in shapes]
        optimizer = Keep(params, **SMALL)
        for _ in range(3):
            for param in params:
                param.grad = (torch.randn(param.shape) * (5 * torch.randn(param.shape)).exp()).to(param)
            with phi.flags(**flags):
                optimizer.step()
        results.append(everything_of(optimizer))
    assert_same(*results)


def test_the_bytes_for_each_parameter():
    (param,) = params = new_params("cpu", torch.bfloat16, [(64, 1024)])
    for options, size in ((CODED, 2.125), (SMALL, 3.125)):
        state = train(phi.optim.AdamW(params, **options), range(1)).state[param]
        assert sum(x.untyped_storage().nbytes() for x in state.values()) == size * param.numel() + 4


def moved(grads, steps, **options):
    """How far ours and torch's have moved from 0, in units of the rate; ours itself; and its longest step."""
    ours, theirs = (torch.nn.Parameter(torch.zeros(8, 512)) for _ in range(2))
    options = {"lr": 1.0, "weight_decay": 0, **options}
    optimizer, plain, longest = phi.optim.AdamW([ours], **options, **CODED), torch.optim.AdamW([theirs], **options), 0
    for step in range(steps):
        ours.grad = theirs.grad = grads(step)
        before = ours.detach().clone()
        optimizer.step(), plain.step()
        longest = max(longest, (ours - before).abs().max().item())
    return ours.detach(), theirs.detach(), in_floats(ours, optimizer.state[ours]), plain.state[theirs], longest


@pytest.mark.parametrize("size", [1e-12, 1e-6, 1.0, 1e6, 1e12])
def test_any_size_of_grads(size):
    ours, theirs, *_ = moved(lambda _: size * (torch.randn(8, 512) + 0.5), 50, eps=1e-20)
    assert distance(ours, theirs) < 0.03


IS_FIRST_OF_BLOCK = (torch.arange(512) % 16 == 0).expand(8, 512)


@pytest.mark.parametrize(("outlier", "bound"), [(1e2, 0.05), (1e4, 0.15), (1e6, 1), (1e12, 1)])
def test_one_outlier_in_a_block(outlier, bound):
    """Past the codes' range its neighbours slow down. They never leap."""
    sizes = torch.where(IS_FIRST_OF_BLOCK, outlier, 1)
    ours, theirs, state, _, longest = moved(lambda _: sizes * (torch.randn(8, 512) + 0.5), 100)
    assert distance(ours[~IS_FIRST_OF_BLOCK], theirs[~IS_FIRST_OF_BLOCK]) < bound
    assert distance(ours[IS_FIRST_OF_BLOCK], theirs[IS_FIRST_OF_BLOCK]) < 0.04
    assert longest < 3
    assert (state["exp_avg_sq"] > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("neighbour", [0, 1], ids=["alone", "beside an element that goes on"])
def test_a_moment_without_grads_decays(neighbour):
    first = torch.rand(8, 512) + 0.5
    *_, state, wanted, _ = moved(lambda step: first if step < 5 else neighbour * IS_FIRST_OF_BLOCK.float(), 1000)
    ratios = (state["exp_avg_sq"] / wanted["exp_avg_sq"])[~IS_FIRST_OF_BLOCK]
    assert 0.85 < ratios.mean() < 1.15
    assert state["exp_avg"][~IS_FIRST_OF_BLOCK].abs().max() < 1e-38


@pytest.mark.slow
def test_changes_far_below_a_codes_step_add_up():
    *_, state, wanted, _ = moved(lambda step: torch.randn(8, 512) * (1 if step < 500 else 1.5), 1500)
    assert (state["exp_avg_sq"] / wanted["exp_avg_sq"]).mean().item() == pytest.approx(1, abs=0.03)


def test_elements_and_blocks_without_grads_keep_their_bits(isa):
    param = torch.nn.Parameter(torch.ones(8193))
    optimizer, param.grad = phi.optim.AdamW([param], lr=1e-3, weight_decay=0, **CODED), torch.zeros(8193)
    param.grad[4097::2] = 1
    for _ in range(500):
        optimizer.step()
    assert (param[param.grad == 0] == 1).all()
    assert (param[param.grad == 1] - 0.5).abs().max() < 0.01


@pytest.mark.parametrize("grad", [math.nan, math.inf, 1e30])
def test_a_moment_that_is_not_finite_makes_its_block_nan(place, grad):
    (param,) = params = new_params(place, torch.bfloat16, [(32, 128)])
    optimizer, param.grad = phi.optim.AdamW(params, **SMALL), torch.ones_like(param)
    param.grad[0, 17] = grad
    optimizer.step(), optimizer.step()
    assert param.isnan().nonzero().tolist() == [[0, column] for column in range(16, 32)]


@pytest.mark.slow_when_emulated
def test_a_skipped_step_keeps_every_bit(device):
    optimizer = phi.optim.AdamW(new_params(device, torch.bfloat16, [(33, 129)]), skip_nonfinite=True, **SMALL)
    before = everything_of(train(optimizer, range(2)))
    params_of(optimizer)[0].grad[3, 3] = math.nan
    optimizer.step()
    assert_same(optimizer, before)


def test_the_compact_master_adds_up_steps_below_its_last_place(isa):
    param = torch.nn.Parameter(torch.ones(40, dtype=torch.bfloat16))
    optimizer, param.grad = phi.optim.SGD([param], lr=5e-6, **COMPACT), torch.ones_like(param)
    for _ in range(2000):
        optimizer.step()
    assert (in_floats(param, optimizer.state[param])["param"] - 0.99).abs().max() < 2e-4
    assert (param == torch.tensor(0.99).bfloat16()).all()


def test_the_compact_master_follows_its_param(device):
    (param,) = params = new_params(device, torch.bfloat16, [(7, 40)])
    optimizer = train(phi.optim.SGD(params, lr=0.01, **COMPACT), range(3))
    assert optimizer.state[param]["master_bits"].min() < 0 < optimizer.state[param]["master_bits"].max()
    values = torch.tensor([0.0, -0.0, math.inf, -math.inf, 3.0, -1e-30, 2.0**-133])
    param.data.copy_(values[:, None].expand(7, 40))
    before, param.grad = param.detach().clone(), torch.zeros_like(param)
    optimizer.step()
    assert same_bits(param, before)
    param.grad.fill_(-100)
    optimizer.step()
    assert param[:, 0].tolist() == pytest.approx([1, 1, math.inf, -math.inf, 4, 1, 1], rel=2**-7)


@pytest.mark.slow_when_emulated
def test_a_param_that_is_not_row_major_is_copied_in_the_trace(place):
    (plain,) = new_params(place, torch.bfloat16, [(16, 32, 3, 3)])
    turned = torch.nn.Parameter(plain.detach().clone(memory_format=torch.channels_last))
    with phi.trace() as trace:
        results = [train(phi.optim.AdamW([param], **SMALL), range(2)) for param in (plain, turned)]
    assert_same(*results)
    assert copies(trace.events[0]) == []
    assert copies(trace.events[-1]) == [("param[0]", "layout"), ("grad[0]", "layout"), ("param[0]", "write_back")]


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("width", [20, pytest.param(160, marks=pytest.mark.slow)])
def test_a_lazy_step_codes_just_its_rows(device, width):
    (param,) = params = new_params(device, torch.bfloat16, [(210, width)])
    twins, rows = twins_of(params), torch.tensor([[209, 3, 77]], device=device)
    lazy, dense = phi.optim.AdamW(params, lazy_mode=True, **SMALL), phi.optim.AdamW(twins, **SMALL)
    for _ in range(2):
        values = torch.randn(3, width, device=device).bfloat16()
        param.grad = torch.sparse_coo_tensor(rows, values, param.shape, check_invariants=True)
        twins[0].grad = param.grad.to_dense()
        lazy.step(), dense.step()
    ours, theirs = ({key: x[rows[0]] for key, x in everything_of(each).items() if x.ndim} for each in (lazy, dense))
    assert_same(ours, theirs)
    assert all(x.any(1).sum() == 3 for x in lazy.state[param].values() if x.ndim)


def test_a_lazy_grad_that_would_cut_blocks_is_refused():
    (param,) = params = new_params("cpu", shapes=[(64, 65)])
    optimizer, before = phi.optim.SparseAdam(params, **CODED), param.detach().clone()
    param.grad = torch.ones_like(param).to_sparse()
    with pytest.raises(phi.UnsupportedError, match="int8, a sparse grad must list whole rows"):
        optimizer.step()
    assert same_bits(param, before)


def test_centered_rmsprop_keeps_its_variance_exact():
    (param,) = params = new_params("cpu", shapes=[(64, 64)])
    optimizer, param.grad = phi.optim.RMSprop(params, momentum=0.5, centered=True, **CODED), torch.randn(64, 64)
    for _ in range(400):
        optimizer.step()
    assert param.isfinite().all()
    assert {"square_avg", "momentum_buffer_codes"} < optimizer.state[param].keys()


@pytest.mark.parametrize(
    ("name", "dtype", "options", "message"),
    [
        ("Adagrad", torch.float32, CODED, "moment_dtype=int8 is for state that is marked .* Adagrad has none"),
        ("AdamW", torch.complex64, CODED, "moment_dtype=int8 is for real params"),
        ("AdamW", torch.float16, COMPACT, 'master_weights="compact" is for bfloat16 params'),
        ("AdamW", torch.float32, {"moment_dtype": torch.uint8}, "moment_dtype is uint8; expected .* int8"),
        ("AdamW", torch.float32, {"master_weights": "small"}, "master_weights is 'small'; expected .* \"compact\""),
        ("AdamW", torch.float32, {"offload": "cpu"}, "offload is 'cpu'; expected True or False"),
    ],
)
def test_what_cannot_be_is_refused_by_name(name, dtype, options, message):
    kind, params = getattr(phi.optim, name), [torch.nn.Parameter(torch.ones(2, dtype=dtype))]
    made = kind([torch.nn.Parameter(torch.ones(1))])
    for attempt in (
        lambda: kind(params, **options),
        lambda: kind([{"params": params, **options}]),
        lambda: made.add_param_group({"params": params, **options}),
    ):
        with pytest.raises(phi.InvalidArgumentError, match=message):
            attempt()
    assert len(made.param_groups) == 1


def test_usual_spellings_and_params_that_need_nothing():
    params = new_params("cpu", shapes=[(64, 64)])
    optimizer = train(phi.optim.Lion(params, moment_dtype="INT8", master_weights=" Compact", offload=1), range(1))
    assert {key: optimizer.param_groups[0][key] for key in SMALL} == SMALL
    assert list(optimizer.state[params[0]]) == ["step", "exp_avg_codes", "exp_avg_scales"]
    assert_same(train(phi.optim.Lion(twins := twins_of(params), offload=True), [1]), train(phi.optim.Lion(params), [1]))
    assert not twins[0].is_pinned()


def test_a_users_kernel_that_does_not_run_gets_a_warning():
    kernel = phi.register_kernel("merged_lion", backend="CPU", dtypes=["float32"])(lambda **_: None)
    try:
        with pytest.warns(UserWarning, match="small form, for which your kernel for merged_lion does not run"):
            train(phi.optim.Lion(new_params("cpu", shapes=[(64, 64)]), **CODED), range(1))
    finally:
        phi.unregister(kernel)
