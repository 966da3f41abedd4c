"""The flag `use_accuracy_compatible_kernel`."""

import numpy as np
import pytest
import torch

import phi
from tests.adam_support import adam_arguments, expected_step, fresh_arguments, wide
from tests.support import FLOATS, on_host, same_bits


@pytest.fixture(autouse=True)
def _compatible():
    with phi.flags(use_accuracy_compatible_kernel=True):
        yield


def power_after(beta, steps):
    power = np.float32(beta)
    for _ in range(steps - 1):
        power = np.float32(beta * float(power))
    return float(power)


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.9999), (0.99, 0.5), (0.9, 0.9), (0.0, 0.0)], ids=str)
def test_powers_that_drift_for_10000_steps_give_the_bits_of_exact_ones(betas):
    start = adam_arguments((30,), "cpu", beta1=betas[0], beta2=betas[1], learning_rate=1.0)
    start["param"].zero_()

    def stepped(powers):
        start["beta1_pow"].fill_(powers[0]), start["beta2_pow"].fill_(powers[1])
        return phi.run("adamw", **start).param_out

    powers = [1.0, 1.0]
    for step in range(1, 10_001):
        powers = [float(np.float32(beta * power)) for beta, power in zip(betas, powers, strict=True)]
        if step < 200 or step % 25 == 0:
            assert torch.equal(stepped(powers), stepped([beta**step for beta in betas])), step


@pytest.mark.parametrize("step", [1, 7, 900, 10_000])
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.9999), (0.99, 0.5), (0.0, 0.0)], ids=str)
def test_corrections_come_from_the_true_step(device, betas, step):
    arguments = adam_arguments((30,), device, beta1=betas[0], beta2=betas[1], learning_rate=1e-3)
    arguments["param"].zero_()
    arguments["beta1_pow"].fill_(power_after(betas[0], step))
    arguments["beta2_pow"].fill_(power_after(betas[1], step))
    narrowed = dict(zip(("beta1", "beta2"), np.float32(betas).tolist(), strict=True))
    exact = narrowed | {f"{name}_pow": beta**step for name, beta in narrowed.items()}
    # 1 - pow(beta2, t) cancels in float32, which is the accuracy of torch's own kernel.
    torch.testing.assert_close(
        wide(phi.run("adamw", **arguments).param_out), expected_step(arguments | exact)["param"], rtol=5e-5, atol=1e-9
    )


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_option_works(device, dtype, skip):
    arguments = adam_arguments((1100,), device, dtype, master=True, amsgrad=True, lr_ratio=0.5, coeff=0.2, beta2=0.9)
    arguments |= {"skip_update": torch.tensor(skip, device=device), "beta1_pow": on_host(arguments["beta1_pow"])}
    expected = expected_step(arguments)
    phi.run("adamw_", **arguments)
    for name, want in expected.items():
        bound = {2: 1e-2, 4: 1e-5, 8: 1e-12}[arguments[name].itemsize]
        torch.testing.assert_close(wide(arguments[name]), want, rtol=bound, atol=bound / 10)


RUNS = {
    "float32": {"steps": 1500},
    "10000_steps": {"steps": 10_000, "betas": (0.9, 0.9999)},
    "powers_underflow": {"steps": 1200, "betas": (0.5, 0.9)},
    "beta1_zero_without_decay": {"betas": (0.0, 0.99), "decay": 0.0},
    "beta1_larger": {"betas": (0.99, 0.6)},
    "amsgrad": {"amsgrad": True},
    "one_block": {"numel": 4000},
    "adam": {"op": "adam_"},
    "powers_on_the_host": {"host": True},
    "float64": {"dtype": torch.float64},
    "bfloat16": {"dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16},
}


def run_beside_torch(
    steps=300, betas=(0.9, 0.999), decay=0.01, amsgrad=False, op="adamw_", host=False, dtype=torch.float32, numel=5000
):
    """The number of values that differed in any bit, summed over the steps."""
    param = torch.randn(numel, device="cuda").to(dtype)
    twin = param.clone()
    # Down to grads whose squares are denormal, and to grads of zero.
    scales = torch.logspace(1, -1 if dtype == torch.float16 else -50, numel, device="cuda")
    state = fresh_arguments(param, *betas, moment2_max=torch.zeros_like(param), amsgrad=amsgrad)
    if host:
        state |= {name: state[name].cpu() for name in ("beta1_pow", "beta2_pow")}
    if op == "adamw_":
        state["coeff"] = decay
        optimizer = torch.optim.AdamW([twin], betas=betas, weight_decay=decay, amsgrad=amsgrad, fused=True)
    else:
        optimizer = torch.optim.Adam([twin], betas=betas, fused=True)
    differing = torch.zeros((), device="cuda")
    for step in range(steps):
        rate = optimizer.param_groups[0]["lr"] = 1e-3 * min(step / 20, 1)
        twin.grad = (torch.randn(numel, device="cuda") * scales).to(dtype)
        optimizer.step()
        phi.run(op, grad=twin.grad, learning_rate=rate, **state)
        differing += (param.view(torch.uint8) != twin.view(torch.uint8)).sum()
    assert same_bits(state["moment1"], optimizer.state[twin]["exp_avg"])
    assert same_bits(state["moment2"], optimizer.state[twin]["exp_avg_sq"])
    return differing.item()


@pytest.mark.cuda
@pytest.mark.parametrize("run", RUNS)
def test_has_the_bits_of_torchs_fused_kernel(run):
    assert run_beside_torch(**RUNS[run]) == 0


def maximum_after_nans(device, step):
    """From a stored NaN, and from a new one."""
    param, grad = torch.ones(2, device=device), torch.tensor([1.0, np.nan], device=device)
    peak = torch.tensor([np.nan, 5.0], device=device)
    step(param, grad, peak)
    return peak.nan_to_num(-1).tolist()


def test_a_maximum_keeps_its_value_beside_a_nan(device):
    def ours(param, grad, peak):
        phi.run("adamw_", grad=grad, learning_rate=0.1, **fresh_arguments(param, moment2_max=peak, amsgrad=True))

    def torchs(param, grad, peak):
        optimizer, param.grad = torch.optim.AdamW([param], amsgrad=True, fused=True), grad
        moments = {"exp_avg": 0 * param, "exp_avg_sq": 0 * param, "max_exp_avg_sq": peak}
        optimizer.state[param] = {"step": param.new_zeros(()), **moments}
        optimizer.step()

    assert maximum_after_nans(device, ours) == [-1, 5]
    if device == "cuda":
        assert maximum_after_nans(device, torchs) == [-1, 5]
