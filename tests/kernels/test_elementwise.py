import math
import re
from types import SimpleNamespace
from typing import Annotated

import numpy as np
import pydantic
import pytest
import torch

import phi
from phi import functor as fn
from tests.support import FLOATS, traced

pytestmark = pytest.mark.usefixtures("restored_registry")


def swish(x, *, beta: float = 1.0):
    return x / (1 + fn.exp(-beta * x))


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_function_is_a_whole_op(device, dtype):
    phi.elementwise(swish)
    x = torch.randn(37, 5).to(device, dtype).T
    result, copies = traced("swish", x, beta=1.5)
    torch.testing.assert_close(result, (x.double() * torch.sigmoid(1.5 * x.double())).to(dtype))
    assert (copies, result.stride()) == ([], x.stride())


def test_inputs_broadcast_and_promote_as_in_torch(device):
    @phi.elementwise
    def blend(a, b, weight):
        return a + weight * (b - a)

    a, b = torch.randn(4, 1, 6, device=device).half()[..., ::2], torch.randn(3, 5, device=device).T
    torch.testing.assert_close(blend(a, b, 0.25), a + 0.25 * (b - a))
    torch.testing.assert_close(phi.run("blend", 2, b, weight=b), 2 + b * (b - 2))
    assert blend(a[:0], b, 1.0).shape == (0, 5, 3)
    assert blend(a[0, 0, 0], 1.0, 1.0).item() == 1
    with pytest.raises(phi.InvalidArgumentError, match=r"a \(4, 1, 3\) and b \(3, 5\) .* do not broadcast"):
        blend(a, b.T, 0.5)


def test_in_place_and_with_unused_inputs(device):
    phi.elementwise(swish)
    phi.elementwise("second")(lambda x, y: y)
    phi.elementwise("seven")(lambda x: 7)
    buffer = torch.randn(3, 8, device=device)
    expected = buffer.clone()
    expected[:, ::2] = torch.nn.functional.silu(expected[:, ::2])
    phi.run("swish_", buffer[:, ::2])
    torch.testing.assert_close(buffer, expected)
    assert torch.equal(phi.run("second", buffer, buffer[0]), buffer[0].expand(3, 8))
    assert torch.equal(phi.run("second", buffer.T, 2.0), torch.full_like(buffer.T, 2))
    assert torch.equal(phi.run("seven", buffer), torch.full_like(buffer, 7))


def test_conditions_go_in_and_come_out(device):
    above = phi.elementwise("above")(lambda x, *, limit=0.0: x > limit)
    masked = phi.elementwise("masked")(lambda x, mask: fn.where(mask, x, -1))
    x = torch.randn(19, device=device)
    assert torch.equal(above(x, limit=0.5), x > 0.5)
    assert torch.equal(masked(x, above(x)), torch.where(x > 0, x, -1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (fn.tanh, torch.tanh),
        (fn.sigmoid, torch.sigmoid),
        (lambda x: fn.rsqrt(x) + x**1.5 + x**0.5, lambda x: x.rsqrt() + x**1.5 + x**0.5),
        (lambda x: x**5 * x**-2 * x**0, lambda x: x**3),
        (lambda x: 1.5**x, lambda x: 1.5**x),
    ],
)
def test_functions_are_accurate_at_every_scale(device, dtype, ours, theirs):
    phi.elementwise("probe")(lambda x: ours(x))
    sizes = torch.cat((torch.logspace(-6, 1.3, 120), torch.tensor([0.2499, 0.2501, math.nan])))
    x = torch.cat((sizes, -sizes)).to(device, dtype)
    expected, eps = theirs(x.double()).to(dtype), torch.finfo(dtype).eps
    torch.testing.assert_close(phi.run("probe", x), expected, rtol=16 * eps, atol=0, equal_nan=True)


def test_a_float_attribute_costs_no_compile_and_others_may_be_branched_on():
    @phi.elementwise
    def shaped(x, *, gain: Annotated[float, pydantic.Field(gt=0)] = 1.0, power=1, compatible: bool = False):
        return gain * (-x if compatible else x) ** power

    x = torch.randn(5)
    shaped(x)
    with phi.trace() as t:
        results = [shaped(x, gain=gain) for gain in (0.5, 2, 3.25)]
    assert [event.compiles for event in t.events] == [()] * 3
    torch.testing.assert_close(results[2], 3.25 * x)
    torch.testing.assert_close(shaped(x, power=3, compatible=True), -(x**3))
    with pytest.raises(phi.InvalidArgumentError, match="gain is -1"):
        shaped(x, gain=-1)


def test_coefficients_come_as_a_tuple():
    @phi.elementwise
    def series(x, *, terms: tuple[float, ...], unused=None):
        return fn.polynomial(x, terms)

    assert series(torch.tensor([2.0]), terms=[1, 2, 3]).item() == 17
    with pytest.raises(phi.InvalidArgumentError, match="unused is a list"):
        series(torch.ones(1), terms=(1, 2), unused=[])


def test_a_fixed_attribute_keeps_the_sign_of_zero():
    divided = phi.elementwise("divided")(lambda x, *, by=None: x / by if by is not None else x)
    assert [divided(torch.ones(1), by=zero).item() for zero in (0.0, -0.0)] == [math.inf, -math.inf]


def test_functions_call_each_other_and_give_gradients():
    plain = phi.elementwise(swish)
    phi.elementwise("gated")(lambda x, gate: plain(gate, beta=2) * x)
    phi.elementwise("cube", grad="cube_grad")(lambda x: x**3)
    phi.elementwise("cube_grad")(lambda x, dout: 3 * x * x * dout)
    x = torch.randn(6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: phi.run("cube", x), x)
    with pytest.raises(phi.InvalidArgumentError, match="has no gradient"):
        plain(x)
    array = np.linspace(-1, 1, 5)
    np.testing.assert_allclose(phi.run("gated", array, array), array**2 / (1 + np.exp(-2 * array)))


def test_integers_only_if_asked_for():
    phi.elementwise(swish)
    affine = phi.elementwise("affine", dtypes=["int64"])(lambda x, *, shift=0.0: 2 * x + shift)
    x = torch.tensor([2**60, -3])
    assert affine(x, shift=1).tolist() == [2**61 + 1, -5]
    with pytest.raises(phi.InvalidArgumentError, match="whole number"):
        affine(x, shift=0.5)
    with pytest.raises(phi.NotFoundError, match="not int64"):
        phi.run("swish", x)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if x > 0 else 0, "phi.functor.where"),
        (lambda x: max(x, 0), "phi.functor.maximum"),
        (lambda x, *, beta=1.0: x if beta else -x, "make the option a bool"),
        (lambda x: math.exp(x), "torch's or phi.functor's functions"),
        (lambda x: torch.lgamma(x), "no lgamma .* can use"),
        (lambda x: np.arctan(x), "can use"),
        (lambda x: x.lgamma(), "no lgamma .* can use"),
        (lambda x: x % 2, "can use"),
        (lambda x, y: x**y, "phi.functor.exp"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_its_line(function, advice):
    line = re.escape(f"{__file__}:{function.__code__.co_firstlineno}")
    with pytest.raises(phi.InvalidArgumentError, match=rf"elementwise untraceable: {line} .*{advice}"):
        phi.elementwise("untraceable")(function)
    with pytest.raises(phi.NotFoundError):
        phi.list_kernels("untraceable")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, beta=1.0: x, "put attributes after a"),
        (lambda *xs: xs[0], r"no \*args"),
        (lambda x: (x, x), "returns tuple"),
        (lambda out: out, "used twice"),
        (abs, "plain Python function"),
    ],
)
def test_a_bad_signature_is_refused(function, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        phi.elementwise("bad")(function)


def test_a_branch_that_only_some_calls_take_is_refused_then():
    leaky = phi.elementwise("leaky")(lambda x, *, strict=False: (x if x > 0 else 0) if strict else x)
    with pytest.raises(phi.InvalidArgumentError, match=r"leaky: .*phi\.functor\.where"):
        leaky(torch.ones(2), strict=True)


def test_a_definition_that_runs_again_replaces_all_of_its_kernels(recwarn):
    def define(factor, **options):
        @phi.elementwise(**options)
        def scaled(x):
            return factor * x

        return scaled

    x = torch.ones(2)
    assert define(2)(x.double()).tolist() == [2, 2]
    assert define(3, dtypes="float32")(x).tolist() == [3, 3]
    assert {kernel.dtypes for kernel in phi.list_kernels("scaled")} == {("float32",)}
    with pytest.raises(phi.AlreadyExistsError):
        phi.elementwise("scaled")(lambda x: x)
    assert phi.run("scaled", x).tolist() == [3, 3]
    assert not recwarn.list


def test_help_shows_the_function_and_a_gradient_may_be_given_as_an_op():
    slope = phi.elementwise("slope")(lambda x, dout: 2 * dout)

    @phi.elementwise(grad=slope)
    def doubled(x, *, unused=1):
        """Twice x."""
        return 2 * x

    assert (doubled.grad, doubled.__doc__) == ("slope", "doubled(x, *, unused=1)\n\nTwice x.")
    with pytest.raises(phi.InvalidArgumentError, match="a lambda has no name"):
        phi.elementwise(lambda x: x)


@pytest.mark.parametrize("exponent", [2.5, -2.5, 0.25, 0.5, -0.5, 3, -3, 0])
def test_powers_of_special_values(device, exponent):
    x = torch.tensor([-math.inf, math.inf, math.nan, -2, 0, 1], device=device)
    raised = phi.elementwise("raised")(lambda x: x**exponent + 1**x)
    torch.testing.assert_close(raised(x), x**exponent + 1**x, equal_nan=True)


@pytest.mark.parametrize("next_use", ["dtype", "gradient", "attribute", "own branch"])
def test_an_outside_value_that_changes_is_refused(next_use):
    config = SimpleNamespace(scale=1)

    @phi.elementwise(grad=True)
    def scaled(x, *, times=1):
        return x * config.scale * times if times else x

    config.scale, x = 2, torch.ones(1, requires_grad=True)
    if next_use == "own branch":
        scaled(x, times=0)
    out = scaled(x)
    config.scale = 3
    use = {"gradient": out.backward, "attribute": lambda: scaled(x, times=2)}.get(next_use, lambda: scaled(x.double()))
    with pytest.raises(phi.InvalidArgumentError, match="has changed since its first call; pass that value as an attr"):
        use()
    assert (out.item(), scaled(x).item(), x.grad) == (2, 2, None)
    config.scale = 2
    assert scaled(x.double()).item() == 2
