"""What `radam` computes, against float64 and torch's optimizer."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import phi
from tests.adam_support import PRECISIONS, assert_state, cloned, wide
from tests.radam_support import SCALARS, STATE, expected_radam, radam_arguments
from tests.support import EMULATED, on_host, same_bits, traced


def step_both_ways(arguments, t=10):
    """Check a step out of place and then in place, with no copy, and that the two agree in every bit."""
    before, expected = cloned(arguments), expected_radam(arguments, t)
    result = phi.run("radam", **arguments)
    assert result._fields == tuple(f"{name}_out" for name in STATE)
    assert_state(result, expected)
    assert all(same_bits(arguments[name], before[name]) for name in (*expected, "grad"))
    assert traced("radam_", **arguments)[1] == []
    assert all(same_bits(getattr(result, f"{name}_out"), arguments[name]) for name in expected)


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("dims", [(3, 70), (3, 1400)], ids=["one_block", "many_blocks"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_precision(device, precision, dims):
    arguments = radam_arguments(dims, device, **PRECISIONS[precision])
    step_both_ways(cloned(arguments))
    step_both_ways(arguments | {name: arguments[name].fill_(1) for name in SCALARS}, t=1)


@pytest.mark.parametrize("dims", [(), (1,), (2, 33), (5, 1001)], ids=str)
@pytest.mark.parametrize("shaped", [SCALARS, ("beta1_pow",), ("rho",)], ids=str)
def test_the_first_element_of_param_shaped_state_decides(device, shaped, dims):
    arguments = radam_arguments(dims, device, torch.bfloat16, shaped=shaped, master=True)
    for name in shaped:
        arguments[name].view(-1)[1:] = math.nan
    step_both_ways(arguments)


@pytest.mark.parametrize("shaped", [(), SCALARS, ("rho",)], ids=str)
def test_empty_param(device, shaped):
    step_both_ways(radam_arguments((2, 0), device, shaped=shaped))


@pytest.mark.parametrize("numel", [40, 5000])
@pytest.mark.parametrize("shaped", [(), SCALARS], ids=["one_element", "param_shaped"])
@pytest.mark.parametrize("hosted", [SCALARS, *((name,) for name in SCALARS)], ids=str)
def test_scalar_state_is_used_where_it_is(gpu, hosted, shaped, numel):
    arguments = radam_arguments((numel,), gpu, shaped=shaped)
    step_both_ways(arguments | {name: on_host(arguments[name]) for name in hosted})


@pytest.mark.parametrize("numel", [20, 4200])
@pytest.mark.parametrize("beta2", [0.999, 0.9999])
def test_rectifies_from_step_6_as_torch_does(device, beta2, numel):
    state = radam_arguments((numel,), device, taken=0, beta2=beta2, learning_rate=0.01)
    for name in ("param", "moment1", "moment2"):
        state[name].zero_()
    twin = wide(state["param"])
    optimizer = torch.optim.RAdam([twin], 0.01, (0.9, beta2), foreach=False)
    for t in range(1, 11):
        state["param"].zero_()  # so that it shows the step alone
        twin.zero_().grad = wide(state["grad"].uniform_(1, 2))
        optimizer.step()
        phi.run("radam_", **state)
        plain = -0.01 * wide(state["moment1"]) / (1 - 0.9**t)
        assert torch.allclose(wide(state["param"]), plain, rtol=1e-4, atol=0) == (t < 6)
        # A float32 power holds 1 - 0.9999^t to four digits.
        torch.testing.assert_close(wide(state["param"]), twin, rtol=2e-4, atol=0)
        assert state["rho"].item() == pytest.approx(t * beta2**t / (1 - beta2**t), rel=1e-7)


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.9), (0.5, 0.6), (0.9, 0.0)], ids=str)
def test_follows_torchs_optimizer_in_float64(device, betas):
    state = radam_arguments((50,), device, torch.float64, taken=0, beta1=betas[0], beta2=betas[1])
    for name in ("moment1", "moment2"):
        state[name].zero_()
    twin = wide(state["param"])
    optimizer = torch.optim.RAdam([twin], state["learning_rate"], betas, foreach=False)
    for _ in range(20):
        twin.grad = wide(state["grad"].normal_())
        optimizer.step()
        phi.run("radam_", **state)
    torch.testing.assert_close(wide(state["param"]), twin, rtol=1e-11, atol=1e-12)


def test_rho_is_right_for_10000_steps(device):
    state = radam_arguments((1,), device, taken=0, beta2=0.9999)
    steps = 30 if EMULATED else 10_000
    seen = state["rho"].new_empty(steps)
    for step in range(steps):
        phi.run("radam_", **state, outputs=["beta2_pow_out", "rho_out"])
        seen[step : step + 1] = state["rho"]
    t = torch.arange(1, steps + 1, dtype=torch.float64)
    torch.testing.assert_close(wide(seen), t * 0.9999**t / (1 - 0.9999**t), rtol=1e-7, atol=0)


@pytest.mark.parametrize("shaped", [(), SCALARS], ids=["one_element", "param_shaped"])
@pytest.mark.parametrize("power", [1e-39, 6e-45, 0.0])
def test_rho_is_zero_once_the_power_is_not_normal(device, power, shaped):
    arguments = radam_arguments((70,), device, shaped=shaped)
    stored = arguments["beta2_pow"].fill_(power)[0].item()
    step_both_ways(arguments, t=10**6)
    assert set(arguments["rho"].tolist()) == {0}
    assert set(arguments["beta2_pow"].tolist()) == {float(np.float32(0.999 * stored))}


@pytest.mark.slow_when_emulated
@given(
    numel=st.integers(0, 6000),
    taken=st.integers(0, 60),
    shaped=st.sampled_from([(), SCALARS]),
    options=st.fixed_dictionaries(
        {
            "learning_rate": st.floats(0, 0.05),
            "beta1": st.floats(0, 0.9),
            "beta2": st.floats(0.7, 0.9999),
            "epsilon": st.floats(0, 0.1),
        }
    ),
)
def test_random_options(device, numel, taken, shaped, options):
    torch.manual_seed(numel)
    arguments = radam_arguments((numel,), device, taken=taken, shaped=shaped, **options)
    expected = expected_radam(arguments, taken + 1)
    phi.run("radam_", **arguments)
    assert_state(arguments, expected)


def test_scalar_state_keeps_its_dtype_or_may_be_numbers(device):
    arguments = radam_arguments((9,), device, torch.float16, shaped=("rho",))
    arguments |= {name: arguments[name].double() for name in ("beta2_pow", "rho")}
    step_both_ways(cloned(arguments))
    first = arguments | dict.fromkeys(SCALARS, 1)
    assert_state(phi.run("radam", **first), expected_radam(first, t=1))


def test_unused_master_copy_is_left_alone(device):
    arguments = radam_arguments((9,), device, torch.float16, master=True) | {"multi_precision": False}
    arguments["master_param"] += 5
    version = arguments["master_param"]._version
    step_both_ways(arguments)
    assert arguments["master_param"]._version == version


@pytest.mark.parametrize("taken", [0, 9])
def test_nan_and_inf_propagate(device, taken):
    arguments = radam_arguments((6,), device, taken=taken)
    arguments["grad"][:3] = torch.tensor([math.nan, math.inf, -math.inf])
    arguments["moment2"][3] = math.nan  # a step that is not rectified does not use it
    expected = expected_radam(arguments, taken + 1)
    phi.run("radam_", **arguments)
    assert_state(arguments, expected)


def test_channels_last_state(device):
    arguments = radam_arguments((4, 3, 5, 5), device, shaped=SCALARS)
    arguments |= {name: arguments[name].contiguous(memory_format=torch.channels_last) for name in ("param", *SCALARS)}
    expected = expected_radam(arguments)
    phi.run("radam_", **arguments)
    assert_state(arguments, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rho": torch.ones(3)}, r"rho has dims \(3,\); expected one element, or param's \(2, 2\)"),
        ({"beta1_pow": torch.ones(4)}, "beta1_pow has dims"),
        ({"beta2_pow": torch.ones(1, dtype=torch.bfloat16)}, "beta2_pow is written in place, but is bfloat16"),
        ({"rho": torch.ones(1, dtype=torch.int32)}, "rho is int32"),
        ({"rho": 1.0}, "rho is written in place, but is a Python number"),
        ({"rho": math.inf}, "rho is inf"),
        ({"rho": None}, "input rho is missing"),
        ({"beta2_pow": 1.5}, "beta2_pow is 1.5"),
        ({"beta2": 1.0}, "beta2 is 1.0"),
        ({"epsilon": -1.0}, "epsilon is -1.0"),
        ({"learning_rate": torch.ones(2)}, "learning_rate has dims"),
        ({"moment2": torch.ones(4)}, "moment2 has dims"),
        ({"grad": torch.ones(2, 2).half()}, "grad is float16"),
        ({"multi_precision": True}, "needs master_param"),
        ({"rho": torch.ones(()).expand(2, 2)}, "rho is written in place, but overlaps itself"),
        (dict.fromkeys(("beta1_pow", "rho"), torch.ones(1)), "beta1_pow is written in place, but overlaps rho"),
    ],
)
def test_bad_input_writes_nothing(change, message):
    arguments = radam_arguments((2, 2), "cpu") | change
    before = cloned(arguments)
    with pytest.raises(phi.InvalidArgumentError, match=f"radam_: .*{message}"):
        phi.run("radam_", **arguments)
    assert all(same_bits(value, before[name]) for name, value in arguments.items() if torch.is_tensor(value))


def test_rho_needs_a_power_to_come_from():
    with pytest.raises(phi.InvalidArgumentError, match="beta2_pow is empty"):
        phi.run("radam", **radam_arguments((0,), "cpu", shaped=("beta2_pow",)))


@pytest.mark.cuda
@pytest.mark.parametrize("shaped", [(), SCALARS], ids=["one_element", "param_shaped"])
def test_no_block_sees_advanced_state(shaped):
    arguments = radam_arguments((2**24 + 3,), "cuda", taken=0, shaped=shaped)
    for name in ("param", "grad", "moment1", "moment2"):
        arguments[name].fill_(0.5)
    for _ in range(12):
        phi.run("radam_", **arguments)
    assert all(arguments[name].min() == arguments[name].max() for name in ("param", *SCALARS))
    assert arguments["beta1_pow"][0].item() == pytest.approx(0.9**12)


@pytest.mark.cuda
@pytest.mark.parametrize("shaped", [(), SCALARS], ids=["one_element", "param_shaped"])
def test_graph_replays_cross_into_rectified_steps(shaped):
    """A capture also fails on any wait for the GPU."""
    arguments = radam_arguments((9000,), "cuda", taken=0, shaped=shaped)
    arguments["learning_rate"] = torch.tensor(0.0, dtype=torch.float64, device="cuda")
    eager, graph = cloned(arguments), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        phi.run("radam_", **arguments)
    for step in range(8):
        for state in (arguments, eager):
            state["learning_rate"].fill_(0.01 * step)
        graph.replay()
        phi.run("radam_", **eager)
    assert all(same_bits(arguments[name], eager[name]) for name in STATE if name in arguments)
