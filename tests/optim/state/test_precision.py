"""`master_weights`, `moment_dtype` and `stochastic_rounding`."""

import math

import pytest
import torch

import phi
from tests.optim_support import Pair, assert_same, give_grads, new_params, train, twins_of
from tests.support import EMULATED

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


@pytest.mark.parametrize(
    ("dtype", "options", "moments", "master"),
    [
        (BF16, {}, BF16, None),
        (F16, {"master_weights": True}, F32, F32),
        (F32, {"master_weights": True}, F32, None),
        (BF16, {"master_weights": True, "moment_dtype": "bf16"}, BF16, F32),
        (F16, {"moment_dtype": F32}, F32, None),
        (F64, {"moment_dtype": "torch.float32"}, F32, None),
        (torch.cfloat, {"moment_dtype": BF16}, torch.cfloat, None),
    ],
    ids=str,
)
def test_dtypes_of_the_state(dtype, options, moments, master):
    (param,) = params = new_params("cpu", dtype, [(5,)])
    for optimizer in (phi.optim.AdamW(params, **options), phi.optim.AdamW([{"params": params, **options}])):
        found = {key: value.dtype for key, value in train(optimizer, [0]).state[param].items()}
        assert found == {"step": F32, "exp_avg": moments, "exp_avg_sq": moments} | (
            {"master_param": master} if master else {}
        )


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_the_param_is_its_master_rounded(device, dtype):
    params = new_params(device, dtype)
    params[1].data[0] *= 1e-6  # denormal in float16
    pair = Pair("AdamW", params, lr=1e-4, master_weights=True)
    for _ in range(4):
        pair.step().check(tolerance=2e-6)
    assert all(torch.equal(param, pair.ours.state[param]["master_param"].to(dtype)) for param in params)


def test_a_master_follows_a_param_that_was_changed(device):
    (param,) = params = new_params(device, BF16, [(64,)])
    optimizer = train(phi.optim.AdamW(params, lr=1e-4, master_weights=True), [0])
    before = optimizer.state[param]["master_param"].clone()
    param.data[:32] = 0
    optimizer.param_groups[0]["lr"] = 0
    master = train(optimizer, [1]).state[param]["master_param"]
    assert not master[:32].any()
    assert torch.equal(master[32:], before[32:])


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_master_follows_a_change_of_the_last_place(device, dtype):
    (param,) = params = new_params(device, dtype, [(3000,)])
    optimizer = train(phi.optim.AdamW(params, lr=0.01, eps=1.0, master_weights=True), [0])
    optimizer.param_groups[0]["lr"] = 0
    for direction in (1, -1):
        param.data.view(torch.int16)[direction::2] += direction
        param.data[0] = -math.inf
        expected = param.detach().clone()
        train(optimizer, [2])
        assert torch.equal(param, expected)


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_a_bfloat16_second_moment_decays_with_stochastic_rounding(device, dtype):
    means = []
    for stochastic in (False, True):
        param = torch.ones(1024, dtype=dtype, device=device)
        optimizer = phi.optim.Adam([param], moment_dtype=BF16, stochastic_rounding=stochastic)
        param.grad = torch.zeros_like(param)
        optimizer.step()
        moment = optimizer.state[param]["exp_avg_sq"].fill_(1)
        for _ in range(10):
            optimizer.step()
        means.append(moment.double().mean().item())
    assert means == [1, pytest.approx(0.999**10, abs=1e-3)]


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize(
    ("options", "learns"),
    [({}, False), ({"master_weights": True}, True), ({"stochastic_rounding": True}, True)],
    ids=str,
)
def test_learns_where_plain_bfloat16_stalls(device, options, learns):
    """Each update is under half a unit of the last place."""
    weight = torch.ones(256, dtype=BF16, device=device, requires_grad=True)
    optimizer, losses = phi.optim.AdamW([weight], lr=3e-3, weight_decay=0, **options), []
    for _ in range(40):
        optimizer.zero_grad()
        loss = (weight.float() - 1.125).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.15 * losses[0] if learns else losses[-1] == losses[0]


def rounded_once(device, shape, fraction, step=0, position=0):
    """Which of some ones go up, when each is moved by a fraction of a unit of the last place."""
    others = [torch.ones(1, dtype=BF16, device=device) for _ in range(position)]
    param = torch.ones(shape, dtype=BF16, device=device)
    optimizer = phi.optim.Adam([*others, param], fraction / 128, (0.0, 0.0), 0, stochastic_rounding=True)
    param.grad = -torch.ones_like(param)
    if step:
        optimizer.state[param] = {"step": step, "exp_avg": param.clone(), "exp_avg_sq": param.clone()}
    optimizer.step()
    assert ((param == 1) | (param == 1 + 1 / 128)).all()
    return (param > 1).cpu()


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("fraction", [0, 0.1, 0.5, 0.9])
def test_stochastic_rounding_has_no_bias(device, fraction):
    count = 8000 if EMULATED else 200_000
    spread = math.sqrt(fraction * (1 - fraction) / count)
    assert rounded_once(device, count, fraction).double().mean() == pytest.approx(fraction, abs=4 * spread)


def test_the_draws_depend_on_the_step_and_the_param_alone(device):
    first = rounded_once(device, 5000, 0.5)
    torch.manual_seed(123)
    state = torch.get_rng_state()
    with phi.flags(cpu_isa="off"):
        assert torch.equal(first, rounded_once("cpu", 5000, 0.5)), "the same on every backend"
    assert torch.equal(state, torch.get_rng_state())
    for other in (rounded_once(device, 5000, 0.5, step=1), rounded_once(device, 5000, 0.5, position=1)):
        assert (first == other).double().mean() == pytest.approx(0.5, abs=0.04)


def test_the_draws_ignore_the_grads_layout_and_other_params(device):
    first = [param.detach().T.requires_grad_() for param in new_params(device, BF16, [(2, 3), (40, 70)])]
    second = twins_of(first)
    optimizers = [phi.optim.AdamW(params, stochastic_rounding=True) for params in (first, second)]
    give_grads(first, second)
    second[0].grad, second[1].grad = None, second[1].grad.contiguous()
    for optimizer in optimizers:
        optimizer.step()
    assert_same({0: first[1]}, {0: second[1]})


def test_stochastic_rounding_keeps_inf_and_nan(device):
    param = torch.tensor([math.inf, -math.inf, math.nan, 0, 1] * 300, dtype=BF16, device=device)
    param.grad, before = torch.zeros_like(param), param.clone()
    phi.optim.Adam([param], stochastic_rounding=True).step()
    torch.testing.assert_close(param, before, rtol=0, atol=0, equal_nan=True)


def test_float16_is_not_rounded_stochastically_in_silence():
    with pytest.warns(UserWarning, match="is for bfloat16"):
        phi.optim.AdamW(new_params("cpu", F16), stochastic_rounding=True)
