"""`Muon` against torch's. The iteration is bfloat16, so params agree only to a few percent of how far they moved."""

import copy
import math
import pickle

import pytest
import torch

import phi
from phi.kernels.define import matrices
from phi.optim.rules.parts.newton_schulz import in_runs
from tests.optim_support import assert_same, everything_of, give_grads, new_params, params_of, train, twins_of, widened
from tests.support import same_bits

SHAPES = [(12, 5), (5, 12), (7, 7), (12, 5)]


def as_matrices(tensor):
    return list(tensor) if tensor.ndim == 3 else [tensor.flatten(1)]


def assert_moved_alike(got, wanted, start, tolerance=0.06):
    got, wanted, start = map(widened, (got, wanted, start))
    assert (got - wanted).norm() <= tolerance * (wanted - start).norm()


def follow(groups, steps=3, missing=lambda step, index: False, **options):
    """Step phi's, and torch's on a float64 copy of each matrix."""
    groups = groups if isinstance(groups[0], dict) else [{"params": groups}]
    options = {"lr": 0.1, **options}
    twins = {param: twins_of(as_matrices(widened(param))) for group in groups for param in group["params"]}
    starts = {param: widened(param) for param in twins}
    theirs = torch.optim.Muon(
        [group | {"params": [twin for param in group["params"] for twin in twins[param]]} for group in groups],
        **{key: value for key, value in options.items() if key not in ("max_grad_norm", "master_weights", "maximize")},
    )
    ours = phi.optim.Muon(groups, **options)
    for step in range(steps):
        give_grads(twins)
        theirs.zero_grad()
        for index, param in enumerate(twins):
            if missing(step, index):
                param.grad = None
                continue
            for twin, grad in zip(twins[param], as_matrices(widened(param.grad)), strict=True):
                twin.grad = -grad if options.get("maximize") else grad
        grads = {param: param.grad.clone() for param in twins if param.grad is not None}
        if "max_grad_norm" in options:
            torch.nn.utils.clip_grad_norm_(params_of(theirs), options["max_grad_norm"])
        ours.step()
        theirs.step()
        assert all(same_bits(param.grad, grad) for param, grad in grads.items())
    for param, each in twins.items():
        state = ours.state.get(param, {})
        assert bool(state) == (each[0] in theirs.state)
        tensors = state.get("master_param", param), starts[param], state.get("momentum_buffer", param)
        for twin, got, start, buffer in zip(each, *map(as_matrices, tensors), strict=True):
            assert_moved_alike(got, twin, start)
            bound = 1e-12 if param.dtype is torch.float64 else 1e-6
            wanted = theirs.state[twin]["momentum_buffer"] if state else start
            torch.testing.assert_close(widened(buffer), wanted, rtol=bound, atol=bound)
    return ours


def test_tall_wide_and_square(device):
    follow(new_params(device, shapes=SHAPES), steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"nesterov": False},
        {"momentum": 0},
        {"momentum": 0.3, "weight_decay": 0},
        {"weight_decay": 3.0, "lr": torch.tensor(0.25)},
        {"adjust_lr_fn": "original"},
        {"adjust_lr_fn": "match_rms_adamw"},
        {"ns_steps": 0},
        {"ns_steps": 2},
        {"ns_coefficients": (1.5, -0.5, 0)},
        {"ns_coefficients": [2, -1.5, 0.5]},
        {"eps": 100.0, "ns_steps": 1},
        {"maximize": True},
    ],
    ids=str,
)
def test_every_option(dtype, options):
    follow(new_params("cpu", dtype, [*SHAPES, (1, 9), (9, 1), (40, 70)]), **options)


def test_an_unclamped_rate_also_shrinks_for_a_wide_matrix():
    """In a group, since the constructor takes only what the installed torch's does."""
    grads, moved = [torch.randn(5, 20), torch.randn(20, 5)], []
    for rule in ("original", "spectral_unclamped"):
        moved.append(params := [torch.zeros_like(grad) for grad in grads])
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        phi.optim.Muon([{"params": params, "adjust_lr_fn": rule}], lr=1).step()
    (wide, tall), unclamped = moved
    assert wide.norm() > 1
    torch.testing.assert_close(unclamped, [wide / 2, tall])


def test_groups_of_one_shape_keep_their_own_options():
    own = [{}, {"lr": 0.5, "weight_decay": 0}, {"momentum": 0.2}, {"ns_steps": 1}, {"eps": 1e3, "ns_steps": 1}]
    follow([{"params": new_params("cpu", shapes=[(12, 5)]), **options} for options in own])


def test_options_that_change_between_steps():
    params = new_params("cpu", shapes=SHAPES)
    ours, theirs = phi.optim.Muon(params), torch.optim.Muon(twins := twins_of(params))
    for change in ({}, {}, {"lr": 0.1}, {"momentum": 0.5}, {"ns_steps": 1}, {"eps": 1e3}, {"weight_decay": 0.0}):
        starts = twins_of(params)
        give_grads(params, twins)
        for optimizer in (ours, theirs):
            optimizer.param_groups[0].update(change)
            optimizer.step()
        for param, twin, start in zip(params, twins, starts, strict=True):
            assert_moved_alike(param, twin, start)
            twin.detach().copy_(param.detach())


def test_missing_grads():
    follow(new_params("cpu", shapes=[*SHAPES, (12, 5)]), 6, lambda step, index: index == 4 or (step + index) % 3 == 2)


def test_a_zero_grad_leaves_only_the_decay_at_the_unscaled_rate():
    param, empty = torch.ones(12, 3), torch.ones(0, 3)
    param.grad, empty.grad = torch.zeros(12, 3), torch.zeros(0, 3)
    phi.optim.Muon([param, empty], lr=0.5, weight_decay=0.5).step()
    assert param.unique().tolist() == [0.75]


def test_a_bfloat16_buffer_is_not_normalised(place):
    param = torch.ones(4, 6, dtype=torch.bfloat16, device=place)
    param.grad = torch.full_like(param, 2)
    optimizer = phi.optim.Muon([param], lr=0.1, weight_decay=0, momentum=0.5, nesterov=False)
    optimizer.step()
    assert optimizer.state[param]["momentum_buffer"].unique().tolist() == [1]
    assert param.grad.unique().tolist() == [2]
    assert param.mean().item() == pytest.approx(1 - 0.1 * 0.7 / 24**0.5, abs=2**-7)  # one singular value, near 0.7


def test_stacks_and_higher_ranks():
    follow(new_params("cpu", shapes=[(3, 12, 5), (12, 5), (3, 12, 5), (1, 4, 9), (6, 2, 3, 2), (20, 2, 1, 2, 2)]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "arranged",
    [
        pytest.param(lambda new: new(6, 4, 3, 2).contiguous(memory_format=torch.channels_last), id="channels_last"),
        pytest.param(lambda new: new(12, 5).T, id="transposed"),
        pytest.param(lambda new: new(5, 3, 12).permute(1, 2, 0), id="permuted_stack"),
        pytest.param(lambda new: new(7, 20)[1:, 1::2], id="gaps"),
    ],
)
def test_any_strides(place, arranged):
    param = arranged(lambda *shape: torch.randn(shape, device=place))
    follow([param, torch.randn(param.shape, device=place)], steps=2)


def test_more_matrices_than_a_stack_holds(monkeypatch):
    monkeypatch.setattr(matrices, "_LARGEST_STACK", 130)
    params, sizes, allocate = new_params("cpu", shapes=[(11, 5)] * 5 + [(11, 13)] * 2), [], matrices.allocate
    optimizer = follow(params, 4, lambda step, index: step == 2 and index in (0, 1, 3))
    monkeypatch.setattr(matrices, "allocate", lambda meta: sizes.append(meta.numel) or allocate(meta))
    optimizer.step()
    assert max(sizes) <= 11 * 13, "the extra memory is that of one stack, or of one matrix that is larger"


@pytest.mark.parametrize("own", [{}, {"betas": (0.5, 0.8), "eps": 0.1, "lr": 0.3, "weight_decay": 0.0}], ids=str)
@pytest.mark.parametrize("added_later", [False, True])
def test_a_group_without_muon_takes_adamw(own, added_later):
    hidden, rest = new_params("cpu", shapes=[(12, 5)]), new_params("cpu", shapes=[(12, 5), (3,), ()])
    hidden_twins, rest_twins, start = twins_of(hidden), twins_of(rest), hidden[0].clone()
    group, shared = {"params": rest, "use_muon": False, **own}, {"lr": 0.05, "weight_decay": 0.5}
    ours = phi.optim.Muon([{"params": hidden}, *[group] * (not added_later)], eps=1e-3, **shared)
    if added_later:
        ours.add_param_group(group)
    theirs = torch.optim.Muon(hidden_twins, eps=1e-3, **shared), torch.optim.AdamW(rest_twins, **shared | own)
    for _ in range(4):
        give_grads(hidden + rest, hidden_twins + rest_twins)
        rest[1].grad *= 1e-7  # so that eps counts
        rest_twins[1].grad *= 1e-7
        for optimizer in (ours, *theirs):
            optimizer.step()
    assert_moved_alike(hidden[0], hidden_twins[0], start)
    torch.testing.assert_close(rest, rest_twins)
    torch.testing.assert_close([ours.state[param] for param in rest], [theirs[1].state[twin] for twin in rest_twins])


def whole_model(dtype=torch.float32, **options):
    torch.manual_seed(0)
    hidden, rest = new_params("cpu", dtype, [(12, 5), (2, 5, 6)]), new_params("cpu", dtype, [(5,)])
    return phi.optim.Muon([{"params": hidden}, {"params": rest, "use_muon": False}], lr=0.1, **options)


def test_clipping():
    follow(new_params("cpu", shapes=SHAPES), max_grad_norm=0.5)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("index", [0, 2])
def test_a_nonfinite_grad_of_either_kind_skips_the_whole_step(bad, index):
    optimizer, unbroken = (train(whole_model(max_grad_norm=0.5, skip_nonfinite=True), range(2)) for _ in range(2))
    params_of(optimizer)[index].grad[0] = bad
    optimizer.step()
    assert not optimizer.grad_norm.isfinite()
    assert_same(optimizer, unbroken)
    assert_same(train(optimizer, [2]), train(unbroken, [2]))


def test_a_nan_stays_in_its_own_matrix():
    optimizer = train(whole_model(), [0])
    stack = params_of(optimizer)[1]
    stack.grad[0, 0, 0] = math.nan
    optimizer.step()
    assert stack[0].isnan().all()
    assert stack[1].isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_master_weights(place, dtype):
    optimizer = follow(new_params(place, dtype, SHAPES[:2]), steps=2, lr=1e-3, master_weights=True)
    assert all(same_bits(param, state["master_param"].to(dtype)) for param, state in optimizer.state.items())


@pytest.mark.slow
def test_stochastic_rounding_adds_up_small_updates():
    params = [torch.ones(64, 64, dtype=torch.bfloat16) for _ in range(3)]
    exact = torch.ones(64, 64)
    groups = [{"params": params[:2], "stochastic_rounding": True}, {"params": params[2:]}]
    for optimizer in (
        kind(each, 0.02, 0, ns_steps=0) for kind, each in [(phi.optim.Muon, groups), (torch.optim.Muon, [exact])]
    ):
        for param in params_of(optimizer):
            param.grad = torch.ones_like(param)
        for _ in range(40):
            optimizer.step()
    assert [1 - param.float().mean().item() for param in params] == pytest.approx(
        [1 - exact[0, 0].item()] * 2 + [0], rel=0.05
    )
    assert not torch.equal(*params[:2])


@pytest.mark.parametrize("kinds", [(phi.optim, torch.optim), (torch.optim, phi.optim)], ids=["to_torch", "from_torch"])
def test_checkpoints_both_ways(kinds):
    first = train(kinds[0].Muon(params := new_params("cpu", shapes=SHAPES), lr=0.1, momentum=0.9), range(2))
    second, starts = kinds[1].Muon(twins := twins_of(params)), twins_of(params)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for optimizer in (first, second):
        train(optimizer, [2, 3])
    for param, twin, start in zip(params, twins, starts, strict=True):
        assert_moved_alike(twin, param, start)
        torch.testing.assert_close(second.state[twin]["momentum_buffer"], first.state[param]["momentum_buffer"])


def test_a_checkpoint_is_torchs_and_a_count():
    ours, theirs = (
        train(x.Muon(new_params("cpu", shapes=SHAPES)), [0, 1]).state_dict() for x in (phi.optim, torch.optim)
    )
    assert ours["param_groups"] == theirs["param_groups"]
    assert ours["state"][0].keys() == {*theirs["state"][0], "step"}
    assert ours["state"][0]["step"] == 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"dtype": torch.bfloat16, "master_weights": True, "max_grad_norm": 0.5}, marks=pytest.mark.slow),
        pytest.param({"dtype": torch.bfloat16, "stochastic_rounding": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_resuming_and_pickling_are_exact(options):
    unbroken, resumed = train(whole_model(**options), range(2)), whole_model(**options)
    resumed.load_state_dict(copy.deepcopy(unbroken.state_dict()))
    for param, saved in zip(params_of(resumed), params_of(unbroken), strict=True):
        param.detach().copy_(saved.detach())
    others = resumed, pickle.loads(pickle.dumps(unbroken)), copy.deepcopy(unbroken)
    train(unbroken, range(2, 5))
    for other in others:
        assert_same(train(other, range(2, 5)), unbroken)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_changes_nothing(dtype):
    with torch.autocast("cpu", dtype):
        inside = train(whole_model(), range(3))
    assert_same(inside, train(whole_model(), range(3)))


@pytest.mark.parametrize("kind", [phi.optim.Muon, torch.optim.Muon], ids=["phi", "torch"])
@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"lr": torch.ones(2)},
        {"momentum": -0.1},
        {"weight_decay": -0.1},
        {"adjust_lr_fn": "other"},
        {"ns_steps": 100},
        {"ns_coefficients": (1.0, 2.0)},
        {"params": [torch.ones(3)]},
        {"params": [torch.ones(())]},
        {"params": []},
    ],
    ids=str,
)
def test_bad_arguments(kind, options):
    param = torch.ones(2, 3)
    param.grad = torch.ones(2, 3)
    with pytest.raises(ValueError):  # noqa: PT011
        kind(**{"params": [param], **options}).step()
    assert param.unique().tolist() == [1]


@pytest.mark.parametrize("fault", ["sparse", "complex", "ns_steps", "ns_coefficients"])
def test_a_refused_step_moves_nothing(fault):
    optimizer = train(whole_model(), range(2))
    last = torch.ones(2, 3, dtype=torch.cfloat if fault == "complex" else None)
    last.grad = last.to_sparse() if fault == "sparse" else last.clone()
    options = {"ns_steps": {"ns_steps": 100}, "ns_coefficients": {"ns_coefficients": (1.0,)}}.get(fault, {})
    optimizer.add_param_group({"params": [last], **options})
    before = everything_of(optimizer)
    with pytest.raises(ValueError if options else RuntimeError, match=fault):
        optimizer.step()
    assert_same(optimizer, before)


def test_a_refused_group_is_not_added():
    optimizer = whole_model()
    with pytest.raises(ValueError, match="use_muon=False"):
        optimizer.add_param_group({"params": [torch.ones(2, 2), torch.ones(3)]})
    assert_same(train(optimizer, [0]), train(whole_model(), [0]))


@pytest.mark.cuda
def test_a_captured_step_equals_eager_ones():
    params = new_params("cuda", shapes=[(32, 16), (16, 32), (32, 16)])
    twins, graph = twins_of(params), torch.cuda.CUDAGraph()
    graphed, eager = (train(phi.optim.Muon(each, lr=0.1, capturable=True), [0]) for each in (params, twins))
    with torch.cuda.graph(graph):
        graphed.step()
    for _ in range(5):
        for param, twin in zip(params, twins, strict=True):
            param.grad.copy_(twin.grad.normal_())
        graph.replay()
        eager.step()
    assert_same(graphed, eager)
    assert graphed.state[params[0]]["step"] == 6


@pytest.mark.parametrize("shape", [(16, 48), (64, 8), (16, 16)])
@pytest.mark.parametrize("steps", [1, 5, 9])
def test_the_gpus_iteration_is_the_same_polynomial_of_the_singular_values(shape, steps):
    (a, b, c), stack = (3.4445, -4.775, 2.0315), torch.randn(2, *shape)
    stack = (stack / stack.norm(dim=(1, 2), keepdim=True)).half()
    left, values, right = torch.linalg.svd(stack.double(), full_matrices=False)
    for _ in range(steps):
        values = a * values + b * values**3 + c * values**5
    expected = left * values[:, None] @ right
    torch.testing.assert_close(in_runs(stack.double(), (a, b, c), steps), expected)
    assert (in_runs(stack, (a, b, c), steps) - expected).norm() < 0.005 * (1 + steps) * expected.norm()


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(1024, 3072), (2048, 512), (768, 768)])
def test_large_matrices_on_a_gpu(shape):
    follow(new_params("cuda", shapes=[shape]), steps=1)
