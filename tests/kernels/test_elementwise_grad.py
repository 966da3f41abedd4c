"""`@phi.elementwise(grad=True)`, against torch's autograd in float64."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import phi
from phi import functor as fn

pytestmark = pytest.mark.usefixtures("restored_registry")


def gradients(function, arguments, dout):
    leaves = [each.detach().requires_grad_() for each in arguments]
    return torch.autograd.grad(function(*leaves), leaves, dout)


def assert_same_gradients(ours, theirs, *arguments, **tolerances):
    dout = torch.randn_like(ours(*arguments))
    exact = gradients(theirs, [each.double() for each in arguments], dout.double())
    for got, expected, argument in zip(gradients(ours, arguments, dout), exact, arguments, strict=True):
        torch.testing.assert_close(got, expected.to(argument.dtype), equal_nan=True, **tolerances)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (fn.sigmoid, torch.sigmoid),
        (fn.tanh, torch.tanh),
        (lambda x: x / (1 + fn.exp(-x)), torch.nn.functional.silu),
        (lambda x: fn.maximum(x, 0) + fn.log(1 + fn.exp(-abs(x))), torch.nn.functional.softplus),
        (lambda x: fn.minimum(x, 1) - fn.floor(x), lambda x: torch.minimum(x, x.new_ones(())) - x.floor()),
        (lambda x: fn.sqrt(fn.maximum(x - 0.5, 0)), lambda x: (x - 0.5).clamp(min=0).sqrt()),
        (lambda x: fn.where(x > 0, fn.log(x), x * (x < -1)), lambda x: x.where(x > 0, 1).log() + x * (x < -1)),
        (lambda x: abs(x) ** 1.5 + fn.rsqrt(x**2 + 1), lambda x: x.abs() ** 1.5 + (x**2 + 1).rsqrt()),
        (lambda x: fn.polynomial(x, (1, 2, 3)), lambda x: 2 * x + 3 * x * x),
        (lambda x: fn.fast_exp2(-x * x), lambda x: torch.exp2(-x * x)),
        (lambda x: 7, lambda x: 0 * x),
    ],
)
def test_each_rule_holds_at_kinks_and_far_out(ours, theirs):
    op = phi.elementwise("probe", grad=True)(lambda x: ours(x))
    x = torch.tensor([-1e4, -100, -3, -1, -0.25, -1e-3, 0, 1e-3, 0.25, 1, 3, 100, 1e4])
    with phi.flags(cpu_isa="off"):  # the rules are the same for all backends, and this one compiles nothing
        assert_same_gradients(op, theirs, x)


def test_a_broadcast_input_gets_the_sum_in_its_own_dtype_and_order(place):
    @phi.elementwise(grad=True)
    def gated(x, gate, bias, *, beta=1.0):
        return (x + bias) * fn.sigmoid(beta * gate)

    x, gate = torch.randn(37, 5, device=place).T, torch.randn(5, 1, device=place)
    bias = torch.randn(37, device=place).half()
    assert_same_gradients(
        lambda *each: gated(*each, beta=2), lambda x, g, b: (x + b) * (2 * g).sigmoid(), x, gate, bias
    )
    assert phi.explain("gated_grad", x, gate, bias, x.contiguous()).outputs["dx"].strides == x.stride()


def test_numbers_masks_0d_and_empty_inputs():
    masked = phi.elementwise("masked", grad=True)(lambda x, y, mask: fn.where(mask, x * y, y))
    mask, x = torch.tensor([True, False, True]), torch.randn(3)
    assert_same_gradients(lambda y: masked(2.0, y, mask), lambda y: torch.where(mask, 2 * y, y), x)
    with phi.flags(cpu_isa="off"):
        ours, theirs = lambda x, y: masked(x, y, mask), lambda x, y: torch.where(mask, x * y, y)
        assert_same_gradients(ours, theirs, x, torch.tensor(0.5))
        assert_same_gradients(ours, theirs, torch.ones(0, 3), x)
        assert_same_gradients(lambda x: masked(x, x, mask), lambda x: torch.where(mask, x * x, x), x)


def test_what_is_not_finite_shows_in_the_gradient():
    phi.elementwise("swish", grad=True)(lambda x: x * fn.sigmoid(x))
    dx = phi.run("swish_grad", torch.tensor([math.nan, 1, 1]), torch.tensor([1, math.inf, math.nan]))
    torch.testing.assert_close(dx, torch.tensor([math.nan, math.inf, math.nan]), equal_nan=True)


def test_a_new_definition_replaces_or_removes_the_gradient(recwarn):
    def define(factor, **options):
        @phi.elementwise(**options)
        def scaled(x):
            return factor * x

        return scaled

    x = torch.ones(1)
    assert [gradients(define(factor, grad=True), [x], x)[0].item() for factor in (2, 3)] == [2, 3]
    define(4)
    with pytest.raises(phi.NotFoundError):
        phi.list_kernels("scaled_grad")
    assert not recwarn.list


@pytest.mark.parametrize(
    ("function", "dtypes", "message"),
    [
        (lambda x, dx: x, "float32", "needs the name dx"),
        (lambda x: x, "int32", "real floats"),
        (lambda x: x, ["float32", "complex64"], "real floats"),
    ],
)
def test_what_cannot_be_derived_registers_nothing(function, dtypes, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        phi.elementwise("bad", grad=True, dtypes=dtypes)(function)
    with pytest.raises(phi.NotFoundError):
        phi.list_kernels("bad")


def test_dout_has_the_results_dims():
    phi.elementwise("product", grad=True)(lambda x, y: x * y)
    with pytest.raises(phi.InvalidArgumentError, match=r"expected floats with dims \(2, 3\)"):
        phi.run("product_grad", torch.ones(2, 1), torch.ones(3), torch.ones(3))


@pytest.mark.parametrize("shapes", [((3, 1, 1), (4, 1), (5,)), ((3, 4, 1, 6), (4, 5, 1), (3, 1, 5, 1))], ids=str)
def test_more_kinds_of_sums_than_a_loop_has_axes(device, shapes):
    def product(a, b, c):
        return a * b * c + a

    inputs = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    ours, theirs = phi.elementwise(product, grad=True)(*inputs), product(*inputs)
    dout = torch.randn_like(theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, dout), torch.autograd.grad(theirs, inputs, dout))


def test_a_slope_is_divided_by_a_denormal():
    op = phi.elementwise("log_sigmoid", grad=True)(lambda x: fn.log(fn.sigmoid(x)))
    assert_same_gradients(op, torch.nn.functional.logsigmoid, torch.tensor([-90.0, -100.0]))


def test_grad_false_refuses_to_drop_a_gradient():
    with pytest.raises(phi.InvalidArgumentError, match="has no gradient"):
        phi.elementwise("plain", grad=False)(lambda x: 2 * x)(torch.ones(1, requires_grad=True))


def test_many_sums_fit_a_small_stack():
    phi.elementwise("many", grad=True)(lambda x, a, b, c, d, e, f, g: x * (a + b + c + d + e + f + g))
    x, rows = torch.ones(64, 4096), [torch.ones(4096) for _ in range(7)]
    phi.run("many_grad", x, *rows, x)  # LLVM itself needs more
    before = threading.stack_size(160 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            results = pool.submit(phi.run, "many_grad", x, *rows, x).result()
    finally:
        threading.stack_size(before)
    assert [each.unique().item() for each in results] == [7] + [64] * 7
