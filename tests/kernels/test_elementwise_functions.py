"""The language's functions on every backend; and ops with several outputs or optional inputs."""

import math

import pytest
import torch

import phi
from phi import functor as fn

pytestmark = pytest.mark.usefixtures("restored_registry")

NAMES = "erf", "log1p", "expm1", "sin", "cos", "sign"
MAGNITUDES = [1e-30, 1e-8, 1e-3, 0.3, 0.4999, 0.5, 0.9999, 1, 2.5, math.pi, 4, 9, 80, 1e4, 1e10, 1e30, math.inf]


def every_function(x):
    return {name: getattr(fn, name)(x) for name in NAMES} | {"clamp": fn.clamp(x, -1, 2.5)}


def in_torch(x):
    return [*(getattr(torch, name)(x) for name in NAMES), x.where((x == -1) | (x == 2.5), x.clamp(-1, 2.5))]


def points(dtype):
    listed = torch.tensor([0, math.nan, *MAGNITUDES, *(-each for each in MAGNITUDES)], dtype=torch.float64)
    return torch.cat([listed, 2 * torch.randn(300, dtype=torch.float64)]).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_values_are_within_a_few_units_in_the_last_place(device, dtype):
    x = points(dtype)
    found = phi.elementwise(every_function)(x.to(device))._asdict()
    for (name, got), exact in zip(found.items(), in_torch(x.double()), strict=True):
        units = 40 if name == "expm1" and device != "cpu" else 6  # a GPU's exp rounds its argument once more
        bounds = {"rtol": units * torch.finfo(dtype).eps, "atol": 0, "equal_nan": True}
        torch.testing.assert_close({name: got.cpu()}, {name: exact.to(dtype)}, **bounds)


def test_gradients_agree_with_autograd(place):
    x = points(torch.float64)
    x = x[x.abs() < 100].to(place).requires_grad_()
    for got, exact in zip(phi.elementwise(grad=True)(every_function)(x), in_torch(x), strict=True):
        ours, theirs = (torch.autograd.grad(each.sum(), x, retain_graph=True)[0] for each in (got, exact))
        torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_normal_cdf_keeps_digits_in_its_tail(device, dtype):
    x = torch.cat([points(dtype), torch.linspace(-6, 6, 2001, dtype=dtype)])
    given = x.to(device).requires_grad_()
    got = phi.elementwise("below", grad=True)(lambda x: fn.normal_cdf(x))(given)
    (slope,), got = torch.autograd.grad(got.sum(), given), got.detach().cpu().double()
    x, is_single = x.detach().double(), dtype is torch.float32
    exact, near = 0.5 * torch.erfc(-x / math.sqrt(2)), x.abs() <= 6
    torch.testing.assert_close(got, exact, rtol=0, atol=2e-7 if is_single else 1e-15, equal_nan=True)
    torch.testing.assert_close(got[near], exact[near], rtol=2e-3 if is_single else 1e-13, atol=0)
    density = torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    torch.testing.assert_close(slope.cpu(), density.to(dtype), rtol=1e-5, atol=1e-30, equal_nan=True)


def test_sigmoid_has_the_bits_of_its_formula(device):
    @phi.elementwise
    def both(x):
        small = fn.exp(-abs(x))
        return {"built_in": fn.sigmoid(x), "plain": fn.where(x < 0, small, 1) / (1 + small)}

    x = torch.cat([points(torch.float32), torch.linspace(-105, 20, 5000)]).to(device)
    torch.testing.assert_close(*both(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("factor", [0, 1e-60, 1e-30])
def test_a_constant_that_is_0_in_float32_flattens_an_infinite_slope(device, factor):
    x = torch.zeros(1, device=device, requires_grad=True)
    phi.elementwise("scaled_root", grad=True)(lambda x: fn.sqrt(x) * factor)(x).backward()
    assert x.grad.item() == (math.inf if factor == 1e-30 else 0)


def test_clamp_between_tensors(place):
    op = phi.elementwise("between", grad=True)(lambda x, low=None, high=None: fn.clamp(x, low, high))
    rows = [[0.0, 1, 2, 3, 2, 2], [1, 1, 1, 1, math.nan, 3], [2.5, 2.5, 2.5, 2.5, 2.5, 1]]
    x, low, high = (torch.tensor(row, device=place, requires_grad=True) for row in rows)
    for bounds in ((low, high), (low, None), (None, high)):
        torch.testing.assert_close(op(x, *bounds), x.clamp(*bounds), equal_nan=True)
    # At a bound all of it goes to x. What torch does there depends on its version.
    found = torch.autograd.grad(op(x, low, high)[:4].sum(), (x, low, high))
    assert [each.tolist() for each in found] == [[0, 1, 1, 0, 0, 0], [1, 0, 0, 0, 0, 0], [0, 0, 0, 1, 0, 0]]
    with pytest.raises(phi.InvalidArgumentError, match="needs min, max or both"):
        op(x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_round_to_rounds_sets_the_dtype_and_passes_gradients(device, dtype):
    @phi.elementwise(grad=True)
    def rounding(x, like):
        rounded = fn.round_to(3 * x, like)
        return {"rounded": rounded, "lost": rounded - fn.stop_gradient(x)}

    x, like = torch.randn(50, device=device, requires_grad=True), torch.ones(1, dtype=dtype, device=device)
    rounded, lost = rounding(x, like)
    assert (rounded.dtype, lost.dtype) == (dtype, torch.float32)
    assert torch.equal(rounded, (3 * x).to(dtype))
    assert torch.equal(lost, rounded - x)
    assert torch.autograd.grad(lost.sum(), x)[0].tolist() == [3] * 50


def test_several_outputs_and_an_optional_input(place):
    @phi.elementwise(grad=True)
    def residual(x, skip=None):
        total = x if skip is None else x + skip
        return {"square": total * total, "total": None if skip is None else total}

    twice = phi.elementwise("twice")(lambda x: residual(x, x).total)
    x, skip = (torch.randn(dims, device=place, requires_grad=True) for dims in ((4, 3), (3,)))
    result = residual(x, skip)
    torch.testing.assert_close((result.square, result.total), ((x + skip) ** 2, x + skip))
    dx = 2 * (x + skip) + 1
    torch.testing.assert_close(torch.autograd.grad(sum(result).sum(), (x, skip)), (dx, dx.sum(0)))
    assert (residual(x).total, residual(x, None).total, residual(x, skip, outputs="total").square) == (None,) * 3
    torch.testing.assert_close(torch.autograd.grad(residual(x).square.sum(), x)[0], 2 * x)
    assert torch.equal(twice(x.detach()), 2 * x)


def test_outputs_that_depend_on_an_attribute_must_be_listed():
    def either(x, *, twice: bool = False):
        return {"double": 2 * x} if twice else {"same": x}

    with pytest.raises(phi.InvalidArgumentError, match="it returns double, but its outputs are same.*outputs="):
        phi.elementwise(either)(torch.ones(1), twice=True)
    assert phi.elementwise(outputs=["same", "double"])(either)(torch.ones(1), twice=True) == (None, 2)
