"""Wrong gradient kernels, each of which `check` must catch, beside their right twins."""

import numpy as np
import pytest
import torch

import phi
from phi import functor as fn
from phi.testing import check
from tests.testing.support import (
    INPUT_WRITTEN,
    OUT_OF_BOUNDS,
    RAISES,
    UNREPEATABLE,
    UNWRITTEN,
    WRONG,
    assert_clean,
    caught,
    slow_but,
)

pytestmark = pytest.mark.usefixtures("restored_registry")
ON_THE_CPU = {"backend": "CPU", "layout": "STRIDED"}


def formula(x, y):
    return x * x * y


def product(backward, dtypes="float32", backend="CPU", **options):
    """The op x * x * y, with a gradient kernel whose math is `backward(x, y, dout, dx, dy)`."""

    @phi.register_op("product", grad="product_grad", replace=True)
    def infer(x: phi.TensorMeta, y: phi.TensorMeta):
        if torch.broadcast_shapes(x.dims, y.dims) != x.dims:
            raise phi.InvalidArgumentError("y does not broadcast to x")
        return x

    @phi.register_op("product_grad", outputs=("dx", "dy"), replace=True, **options)
    def infer_gradients(x: phi.TensorMeta, y: phi.TensorMeta, dout: phi.TensorMeta):
        if dout.dims != infer(x, y).dims:
            raise phi.InvalidArgumentError("dout is not like x")
        return x, y

    @phi.register_kernel("product", backend=backend, layout="STRIDED", dtypes=dtypes)
    def forward_kernel(x, y, out):
        out.data.copy_(formula(x.data.float(), y.data.float()))

    @phi.register_kernel("product_grad", backend=backend, layout="STRIDED", dtypes=dtypes)
    def backward_kernel(x, y, dout, dx, dy):
        backward(x.data, y.data, dout.data, *(None if each is None else each.data for each in (dx, dy)))

    return forward_kernel, backward_kernel


def right(x, y, dout, dx, dy):
    x, y, dout = x.float(), y.float(), dout.float()
    if dx is not None:
        dx.copy_(2 * x * y * dout)
    if dy is not None:
        dy.copy_((x * x * dout).sum_to_size(dy.shape))


def as_if_dense(tensor):
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape).stride())


def has_the_wrong_sign(x, y, dout, dx, dy):
    right(x, y, -dout, dx, dy)


def is_off_by_a_percent(x, y, dout, dx, dy):
    right(x, 1.01 * y, dout, dx, dy)


def ignores_the_upstream(x, y, dout, dx, dy):
    right(x, y, torch.ones_like(dout), dx, dy)


def does_not_sum_over_a_broadcast(x, y, dout, dx, dy):
    right(x, y, dout, dx, None)
    if dy is not None:
        dy.copy_((x * x * dout).flatten()[: dy.numel()].view(dy.shape))


def averages_over_a_broadcast(x, y, dout, dx, dy):
    right(x, y, dout, dx, dy)
    if dy is not None and dy.numel():
        dy /= x.numel() // dy.numel()


def takes_an_expanded_upstream_for_dense(x, y, dout, dx, dy):
    right(x, y, as_if_dense(dout) if 0 in dout.stride() and x.is_contiguous() else dout, dx, dy)


def takes_the_upstream_for_laid_out_as_x(x, y, dout, dx, dy):
    right(x, y, as_if_dense(dout) if x.is_contiguous() and 0 not in dout.stride() else dout, dx, dy)


def makes_dy_only_beside_dx(x, y, dout, dx, dy):
    if dx is not None:
        right(x, y, dout, dx, dy)


def swaps_a_lone_gradient(x, y, dout, dx, dy):
    right(x, y, dout, dx, dy)
    if dy is None:
        dx.copy_(x * x * dout)


def needs_both_gradients(x, y, dout, dx, dy):
    right(x, y, dout, dx.zero_(), dy.zero_())


def overwrites_its_upstream(x, y, dout, dx, dy):
    right(x, y, dout, dx, dy)
    dout.numpy()[...] = 0


def overwrites_a_saved_input(x, y, dout, dx, dy):
    right(x, y, dout, dx, dy)
    x.numpy()[...] = 0


def writes_past_dy(x, y, dout, dx, dy):
    right(x, y, dout, dx, dy)
    if dy is not None and dy.is_contiguous():
        dy.as_strided((dy.numel() + 1,), (1,))[-1] = 0


def adds_to_dy(x, y, dout, dx, dy):
    right(x, y, dout, dx, None)
    if dy is not None:
        dy += (x * x * dout).sum_to_size(dy.shape)


def sums_in_any_order(x, y, dout, dx, dy):
    right(x, y, dout, dx, dy)
    if dx is not None:
        parts = torch.rand(dx.shape)
        dx.copy_(dx * parts + dx * (1 - parts))


BROKEN = {
    has_the_wrong_sign: (WRONG, "float32 ()"),
    is_off_by_a_percent: (WRONG, "float32 ()"),
    ignores_the_upstream: (WRONG, "float32 ()"),
    does_not_sum_over_a_broadcast: (WRONG, "(2,), y "),
    averages_over_a_broadcast: (WRONG, "(2,), y "),
    takes_an_expanded_upstream_for_dense: (WRONG, "the upstream gradient expanded"),
    takes_the_upstream_for_laid_out_as_x: (WRONG, "the upstream gradient"),
    makes_dy_only_beside_dx: (UNWRITTEN, "only the gradient of y"),
    swaps_a_lone_gradient: (WRONG, "only the gradient of x"),
    needs_both_gradients: (RAISES, "only the gradient of"),
    overwrites_its_upstream: (INPUT_WRITTEN, "float32 ()"),
    overwrites_a_saved_input: (INPUT_WRITTEN, "float32 ()"),
    writes_past_dy: (OUT_OF_BOUNDS, "float32 ()"),
    adds_to_dy: (WRONG, "float32 "),
    sums_in_any_order: (UNREPEATABLE, "float32 "),
}


@pytest.mark.parametrize(
    "backward",
    slow_but(
        BROKEN, has_the_wrong_sign, does_not_sum_over_a_broadcast, makes_dy_only_beside_dx, overwrites_its_upstream
    ),
)
def test_a_wrong_gradient_is_caught_and_its_code_passes_on_the_right_twin(backward):
    product(backward)
    report = check("product", formula)
    fault = caught(report.failures, *BROKEN[backward])
    assert {each.kernel for each in report.failures} == {"backward_kernel"}
    product(right)
    exec(fault.code, {})


@pytest.mark.slow
@pytest.mark.parametrize(
    "backward", [is_off_by_a_percent, averages_over_a_broadcast, takes_an_expanded_upstream_for_dense]
)
def test_finite_differences_catch_it_too(backward):
    caught(check(product(backward)[0]).failures, WRONG, "")


@pytest.mark.parametrize("reference", [formula, pytest.param(None, marks=pytest.mark.slow)])
def test_the_right_twin_passes(reference):
    product(right, ["float32", "bfloat16"])
    report = check("product", reference, extremes=True)
    assert_clean(report)
    assert report.gradient_reference == ("autograd of formula" if reference else "finite differences of forward_kernel")
    assert not [note for note in report.not_covered if "gradients" in note or "compile" in note]


def in_numpy(x, y):
    return torch.from_numpy(np.asarray(formula(x.numpy(), y.numpy())))


WAYS = {
    "the gradient kernel": lambda forward, backward: check(backward),
    "a reference in NumPy": lambda forward, backward: check(forward, in_numpy, skip="compile"),
    "a detached input": lambda forward, backward: check(forward, lambda x, y: formula(x.detach(), y), skip="compile"),
}


@pytest.mark.slow
@pytest.mark.parametrize("backward", [has_the_wrong_sign, right])
@pytest.mark.parametrize("way", slow_but(WAYS, "the gradient kernel"))
def test_each_way_in_checks_the_gradient(way, backward):
    report = WAYS[way](*product(backward))
    assert (report.ok, report.gradient_reference is not None) == (backward is right, True), report
    assert "only with itself" not in "".join(note for note in report.not_covered if note.startswith("backward_kernel"))


@pytest.mark.slow
@pytest.mark.parametrize("backward", [has_the_wrong_sign, right])
def test_finite_differences_work_with_nothing_but_a_half_type(backward):
    assert check(product(backward, "bfloat16")[1]).ok == (backward is right)


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("backward", [has_the_wrong_sign, right])
def test_gradients_on_the_gpu(gpu, backward):
    product(backward, backend="GPU")
    assert check("product", formula, skip="compile").ok == (backward is right)


@pytest.mark.slow
def test_a_gradient_that_reads_what_it_says_it_ignores_is_caught():
    product(right, ignores={"dx": "y"})
    caught(check("product", formula).failures, WRONG, "only the gradient of x")
    product(right, ignores={"dy": "y"})
    assert_clean(check("product", formula, skip="compile"))


@pytest.mark.slow
def test_a_sum_over_rows_in_bfloat16_is_caught():
    def sums_in_its_own_dtype(x, y, dout, dx, dy):
        right(x, y, dout, dx, dy)
        if dy is not None and x.ndim == 2:
            dy.zero_()
            for rows in (x * x * dout).split(8):
                dy += rows.sum(0)

    def arguments(dims, dtype):
        return {"x": torch.randn(dims, dtype=dtype), "y": torch.randn(dims[-1:], dtype=dtype)}

    for backward in (sums_in_its_own_dtype, right):
        product(backward, "bfloat16")
        report = check("product", formula, arguments=arguments, skip="compile")
        assert any("y.grad" in each.message and "its error is" in each.message for each in report.failures) != report.ok
        assert report.ok == (backward is right)


def unary(math, slope, dtypes="float32", takes="x"):
    """`slope` is given the input, or else the output if that is what the gradient op `takes`."""

    @phi.register_op("unary", grad="unary_grad", grad_names={"saved": takes}, replace=True)
    def infer(x: phi.TensorMeta):
        return x

    @phi.register_op("unary_grad", outputs="dx", replace=True)
    def infer_gradient(saved: phi.TensorMeta, dout: phi.TensorMeta):
        return saved

    phi.register_kernel("unary", **ON_THE_CPU, dtypes=dtypes)(lambda x, out: out.data.copy_(math(x.data)))
    phi.register_kernel("unary_grad", **ON_THE_CPU, dtypes=dtypes)(
        lambda saved, dout, dx: dx.data.copy_(slope(saved.data.float(), dout.data.float()))
    )


def softmax(x):
    return x.softmax(-1)


def row_maximum(x):
    return x.amax(-1, keepdim=True).expand(x.shape) if x.numel() else x


def to_the_first_maximum(x, dout, sign=1):
    if not (x.ndim and x.numel()):
        return dout
    return torch.zeros_like(x).scatter(-1, (sign * x).argmax(-1, keepdim=True), dout.sum(-1, keepdim=True))


TWINS = {  # the math, what the gradient op takes, a right slope, and a wrong one
    "relu": (torch.relu, "x", lambda x, d: d * (x >= 0), lambda x, d: d * (x > 0.25)),
    "abs": (torch.abs, "x", lambda x, d: torch.where(x < 0, -d, d), lambda x, d: d),
    "clamp": (lambda x: x.clamp(-5, 5), "x", lambda x, d: d * (x.abs() < 5), lambda x, d: d),
    "ties": (row_maximum, "x", to_the_first_maximum, lambda x, d: to_the_first_maximum(x, d, -1)),
    "tanh": (torch.tanh, "out", lambda y, d: d * (1 - y * y), lambda y, d: d * (1 - y.tanh() ** 2)),
    "softmax": (softmax, "out", lambda y, d: y * (d - (d * y).sum(-1, True)), lambda y, d: y * (1 - y) * d),
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "by_autograd"), [*((name, True) for name in TWINS), ("relu", False), ("ties", False)])
def test_kinks_and_rounded_outputs_fail_only_the_wrong_twin(name, by_autograd):
    math, takes, right_slope, wrong_slope = TWINS[name]
    unary(math, right_slope, ["float32", "bfloat16"], takes)
    assert_clean(check("unary", math if by_autograd else None, skip="compile"))
    unary(math, wrong_slope, "float32", takes)
    caught(check("unary", math if by_autograd else None, dtypes="float32").failures, WRONG, "")


@pytest.mark.slow
def test_it_says_when_a_gradient_was_not_checked():
    unary(torch.nn.functional.dropout, lambda x, dout: dout)
    report = check("unary", skip="compile")
    assert (report.ok, report.gradient_reference) == (True, None)
    assert "gradients: nothing was compared" in str(report)

    forward, backward = product(has_the_wrong_sign)
    assert check(forward, formula, skip=["gradients", "compile"]).gradient_reference is None
    phi.unregister(backward)
    assert check(forward, formula).not_covered == [
        "gradients: product_grad has no kernel for float32 that can run here"
    ]
    phi.unregister(backward.schema)
    assert "gradients: product: its gradient op is not registered" in str(check(forward, formula))


@pytest.mark.slow
def test_a_derived_gradient_is_held_to_the_reference_and_may_stop_on_purpose():
    rounded = phi.elementwise("rounded", grad=True, dtypes="float32")(lambda x: x + fn.stop_gradient(fn.floor(x) - x))
    with phi.flags(cpu_isa="off"):
        assert_clean(check(rounded, lambda x: x + (x.floor() - x).detach()))
        assert not check(rounded, lambda x: x.floor()).ok
        report = check(rounded)
    assert (report.ok, "has a stop_gradient" in " ".join(report.not_covered)) == (True, True)


@pytest.mark.slow
def test_a_hand_written_kernel_for_a_derived_gradient_is_caught_from_the_forward_op():
    cube = phi.elementwise("cube", grad=True, dtypes="float32")(lambda x: x * x * x)

    @phi.register_kernel("cube_grad", **ON_THE_CPU, dtypes="float32")
    def negated(x, dout, dx):
        dx.data.copy_(-3 * x.data**2 * dout.data)

    with phi.flags(cpu_isa="off"):
        for reference in (None, lambda x: x**3):
            assert {each.kernel for each in check(cube, reference).failures} == {"negated"}


@pytest.mark.slow
@pytest.mark.parametrize("power", [1, 2])
def test_a_gradient_op_gets_what_the_forward_kernel_saved(power):
    @phi.register_op("normed", outputs=("out", "scale"), grad="normed_grad")
    def infer(x: phi.TensorMeta):
        _, _ = x.dims
        return x, phi.TensorMeta(x.dims[:1], x.dtype)

    @phi.register_op("normed_grad", outputs="dx")
    def infer_gradient(out: phi.TensorMeta, scale: phi.TensorMeta, dout: phi.TensorMeta):
        return out

    @phi.register_kernel("normed", **ON_THE_CPU, dtypes="float32")
    def forward(x, out, scale):
        found = torch.rsqrt(x.data.square().mean(1) + 1e-5)
        for target, value in ((out, x.data * found[:, None]), (scale, found)):
            if target is not None:
                target.data.copy_(value)

    @phi.register_kernel("normed_grad", **ON_THE_CPU, dtypes="float32")
    def backward(out, scale, dout, dx):
        dx.data.copy_((dout.data - out.data * (dout.data * out.data).mean(1, True)) * scale.data[:, None] ** power)

    assert check("normed", lambda x: {"out": x / (x.square().mean(1, True) + 1e-5).sqrt()}).ok == (power == 1)
    assert check("normed_grad").ok == (power == 1)
