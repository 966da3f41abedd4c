"""Differently broken kernels, each of which `check` must catch, and right ones, which it must pass."""

import ctypes
from typing import Literal

import pytest
import torch

import phi
from phi.testing import Sample, check, check_call
from tests.support import EMULATED
from tests.testing.support import INPUT_WRITTEN, OUT_OF_BOUNDS, UNWRITTEN, WRONG


def reference(x, y, alpha):
    return alpha * x + y


@pytest.fixture
def op(define_op):
    @define_op(inplace={"out": "x"})
    def axpy(x: phi.TensorMeta, y: phi.TensorMeta, *, alpha: float = 1.0):
        if torch.broadcast_shapes(x.dims, y.dims) != x.dims:
            raise phi.InvalidArgumentError(f"y {y.dims} does not broadcast to x {x.dims}")
        return x

    return axpy.name


def register(op, body, **options):
    def kernel(x, y, *, alpha, out):
        body(x.data, y.data, alpha, out.data)

    kernel.__name__ = kernel.__qualname__ = options.pop("name", body.__name__)
    return phi.register_kernel(op, **{"backend": "CPU", "layout": "STRIDED", "dtypes": "float32", **options})(kernel)


def right(x, y, alpha, out):
    out.copy_(alpha * x + y)


def flat(tensor, count=None, skip=0):
    return tensor.as_strided((tensor.numel() if count is None else count,), (1,), tensor.storage_offset() + skip)


def is_plain(x, y, out):
    return x.shape == y.shape and all(each.is_contiguous() for each in (x, y, out))


def ignores_a_transpose(x, y, alpha, out):
    right(x, flat(y).view(y.shape) if y.ndim == 2 and y.T.is_contiguous() else y, alpha, out)


def ignores_steps(x, y, alpha, out):
    right(x, flat(y) if y.ndim == 1 else y, alpha, out)


def ignores_the_offset(x, y, alpha, out):
    right(x.as_strided(x.shape, x.stride(), 0), y, alpha, out)


def ignores_broadcasting(x, y, alpha, out):
    right(x, y if y.shape == x.shape else flat(y, x.numel()).view(x.shape), alpha, out)


def ignores_the_attribute(x, y, alpha, out):
    right(x, y, 1.0, out)


def rounds_through_half(x, y, alpha, out):
    out.copy_((alpha * x + y).half())


def adds_to_its_output(x, y, alpha, out):
    out.copy_(alpha * x + y + (0 if out.data_ptr() == x.data_ptr() else out))


def writes_before_it_reads(x, y, alpha, out):
    out.copy_(y).add_(x.clone(), alpha=alpha)


def is_wrong_after_one_block(x, y, alpha, out):
    right(x, y, alpha, out)
    if out.ndim == 1:
        out[1024:] *= 1.01


def drops_the_tail(x, y, alpha, out):
    if not is_plain(x, y, out) or out.data_ptr() == x.data_ptr():
        return right(x, y, alpha, out)
    count = x.numel() // 8 * 8
    return right(flat(x, count), flat(y, count), alpha, flat(out, count))


def skips_0d(x, y, alpha, out):
    if x.ndim:
        right(x, y, alpha, out)


def has_no_mask(x, y, alpha, out):
    if not is_plain(x, y, out):
        return right(x, y, alpha, out)
    count = -(-x.numel() // 8) * 8
    return right(flat(x, count), flat(y, count), alpha, flat(out, count))


def writes_before_the_start(x, y, alpha, out):
    right(x, y, alpha, out)
    if out.numel():
        ctypes.memset(out.data_ptr() - 4, 0, 4)


def fills_the_gaps(x, y, alpha, out):
    right(x, y, alpha, out)
    if out.ndim and out.stride(-1) == 2 and out.shape[-1] > 1 and out.stride(0) != 1:
        flat(out, 1, skip=1).zero_()


def scales_its_input(x, y, alpha, out):
    right(x, y, alpha, out)
    y.numpy()[...] = 0  # behind torch's back, as a raw kernel would


def restores_its_input(x, y, alpha, out):
    right(x, y, alpha, out)
    if y.is_contiguous():
        y.neg_().neg_()


def fails_on_empties(x, y, alpha, out):
    x.max()
    right(x, y, alpha, out)


BROKEN = {
    ignores_a_transpose: (WRONG, "(2, 2), "),
    ignores_steps: (WRONG, "(2,), every second element"),
    ignores_the_offset: (WRONG, "(1,), at offset"),
    ignores_broadcasting: (WRONG, "y "),
    ignores_the_attribute: (WRONG, "(1,), alpha="),
    rounds_through_half: (WRONG, "float32 ()"),
    adds_to_its_output: (WRONG, "float32 "),
    writes_before_it_reads: (WRONG, "(1,), in place"),
    is_wrong_after_one_block: (WRONG, "(1025,)"),
    drops_the_tail: (UNWRITTEN, "float32 ()"),
    skips_0d: (UNWRITTEN, "float32 ()"),
    has_no_mask: (OUT_OF_BOUNDS, "float32 ()"),
    writes_before_the_start: (OUT_OF_BOUNDS, "float32 ()"),
    fills_the_gaps: (OUT_OF_BOUNDS, "(2,), every second element, in place"),
    scales_its_input: (INPUT_WRITTEN, "float32 ()"),
    restores_its_input: (INPUT_WRITTEN, "float32 "),
    fails_on_empties: ("raises", "(0,)"),
}


@pytest.mark.parametrize("body", BROKEN)
def test_a_broken_kernel_is_caught_and_its_code_fails_until_it_is_fixed(op, body):
    kind, smallest = BROKEN[body]
    kernel = register(op, body)
    register(op, right, priority=1)  # which the registry would choose
    report = check(kernel, reference)
    (failure,) = (each for each in report.failures if each.kind == kind)
    assert (report.ok, report.status) == (False, "failed")
    assert smallest in failure.case
    assert failure.code in str(report)
    with pytest.raises(AssertionError, match=None if kind == WRONG else kind):
        exec(failure.code, {})
    phi.unregister(kernel)
    register(op, right, name=body.__name__)
    exec(failure.code, {})


@pytest.mark.parametrize("layout", ["STRIDED", "ALL_LAYOUT", "NHWC"])
def test_a_right_kernel_passes_though_it_rounds_at_each_step(op, layout):
    state = torch.get_rng_state()
    kernel = register(op, right, layout=layout, dtypes=["float64", "bfloat16"], inputs={"y": phi.Arg("float16")})
    report = check(kernel, reference)
    assert (report.ok, report.failures, report.not_covered) == (True, [], [])
    assert report.cases > 100
    assert torch.equal(state, torch.get_rng_state())


def test_a_fault_in_one_dtype_names_it(op):
    def loses_precision(x, y, alpha, out):
        out.copy_(alpha * x.float() + y)

    (failure,) = check(register(op, loses_precision, dtypes=["float32", "float64"]), reference).failures
    assert failure.dtypes == ["float64"]


def test_without_a_function_the_ops_reference_kernel_serves_and_else_the_kernel_itself(op):
    broken = register(op, ignores_the_attribute, dtypes="float16")
    report = check(broken)
    assert report.ok
    assert "compared only with itself" in report.not_covered[0]
    phi.unregister(broken)
    on_views = register(op, ignores_a_transpose)
    assert [each.kind for each in check(on_views).failures] == [WRONG]
    phi.unregister(on_views)

    good = register(op, right, name="slow_reference", dtypes="float64", layout="ALL_LAYOUT")
    report = check(register(op, ignores_the_attribute, dtypes="float16"))
    assert (report.reference, report.failures[0].kind) == ("slow_reference", WRONG)
    assert check(good).ok


def test_a_users_kernel_for_a_built_in_op_is_compared_with_its_reference():
    @phi.register_kernel("multiply_grad", backend="CPU", dtypes="float32", when=lambda x, y: x.dims == y.dims)
    def swapped(x, y, dout, axis, dx, dy):
        dx.data.copy_(dout.data * x.data)
        dy.data.copy_(dout.data * y.data)

    try:
        report = check(swapped)
    finally:
        phi.unregister(swapped)
    assert (report.reference, {each.kind for each in report.failures}) == ("multiply_grad_reference", {WRONG, "raises"})
    assert "only dx" in str(report)


def test_it_says_what_it_could_not_cover(op):
    kernel = register(op, right, when=lambda x: (len(x.dims) > 0 and x.dims[-1] % 16 == 0) or "it needs whole vectors")
    report = check(kernel, lambda x, y: x + y)
    assert report.ok
    for gap in ("0-d: the kernel declines them (it needs whole vectors)", "does not take alpha"):
        assert gap in "\n".join(report.not_covered)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "given", "message"),
    [
        ({"when": lambda: "never"}, reference, "no case could run: the kernel declines them (never)"),
        ({}, lambda x: x.no_such_method(), "no_such_method"),
        ({}, lambda x, y: {"result": x + y}, "the reference gave no out"),
        ({}, lambda x, y: None, "the reference gave no out"),
    ],
)
def test_a_check_that_saw_nothing_does_not_pass(op, options, given, message):
    (failure,) = check(register(op, right, **options), given).failures
    assert failure.kind == "not checked"
    assert message in failure.message


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_kernel_is_skipped_aloud_without_a_gpu(op):
    with pytest.warns(UserWarning, match="was not checked.*FLAGS_emulate_gpu"):
        report = check(register(op, right, backend="GPU"))
    assert (report.status, report.cases) == ("skipped", 0)


@pytest.mark.parametrize("body", [right, has_no_mask, drops_the_tail])
def test_gpu_memory_is_guarded_too(op, gpu, body):
    report = check(register(op, body, backend="GPU"), reference)
    assert [each.kind for each in report.failures] == ([] if body is right else [BROKEN[body][0]])
    for failure in report.failures:
        assert ('tensor("cuda")' in failure.code) != EMULATED
        with pytest.raises(AssertionError, match=failure.kind):
            exec(failure.code, {})


@pytest.mark.slow
def test_arguments_are_guessed_from_shape_inference(define_op):
    @define_op(outputs=("out", "norms"))
    def project(
        x: phi.TensorMeta,
        weight: phi.TensorMeta,
        rows: phi.TensorMeta,
        bias: phi.TensorMeta | None,
        *,
        gain: float,
        mode: Literal["plain", "negated"] = "plain",
    ):
        (_, inner), (also, width) = x.dims, weight.dims
        if inner != also or rows.dtype != "int64" or (bias and bias.dims != (width,)):
            raise phi.InvalidArgumentError("no")
        return phi.TensorMeta((*rows.dims, width), x.dtype), phi.TensorMeta(x.dims[:1], x.dtype)

    def math(x, weight, rows, bias, gain, mode):
        out = gain * (x @ weight)[rows] + (0 if bias is None else bias)
        return -out if mode == "negated" else out, x.norm(dim=1)

    seen = set()

    @phi.register_kernel(project.name, backend="CPU", dtypes="float32")
    def kernel(x, weight, rows, bias, gain, mode, out, norms):
        seen.add((bias is None, mode, out is None))
        for target, value in zip(
            (out, norms), math(x.data, weight.data, rows.data, bias and bias.data, gain, mode), strict=True
        ):
            if target is not None:
                target.data.copy_(value)

    report = check(kernel, math)
    assert report.ok, report
    assert seen >= {(True, "plain", False), (False, "plain", False), (True, "negated", False), (True, "plain", True)}
    assert any(note.startswith("0-d: the op refuses them") for note in report.not_covered)


def test_arguments_can_be_supplied_where_they_cannot_be_guessed(define_op):
    @define_op()
    def grey(image: phi.TensorMeta):
        if image.dims[-1:] != (11,):
            raise phi.InvalidArgumentError("it takes 11 channels")
        return phi.TensorMeta(image.dims[:-1], image.dtype)

    @phi.register_kernel(grey.name, backend="CPU", dtypes="float32")
    def kernel(image, out):
        out.data.copy_(image.data[..., :10].sum(-1))

    assert "it takes 11 channels" in check(kernel).failures[0].message
    for make in (lambda dims, dtype: torch.randn(dims, dtype=dtype), Sample):
        (failure,) = check(
            kernel,
            lambda image: image.sum(-1),
            arguments=lambda dims, dtype, make=make: {"image": make((*dims, 11), dtype)},
        ).failures
        with pytest.raises(AssertionError):
            exec(failure.code, {})


def test_lists_and_shared_outputs(define_op):
    @define_op(inplace={"out": "xs"})
    def halve(xs: list[phi.TensorMeta]):
        return xs

    @phi.register_kernel(halve.name, backend="CPU", dtypes="float32")
    def forgets_the_last(xs, out):
        for x, half in zip(xs.data[:-1], out.data, strict=False):
            half.copy_(x / 2)

    assert "out[1]" in check(forgets_the_last, lambda xs: [x / 2 for x in xs]).failures[0].message

    @define_op()
    def same(x: phi.TensorMeta):
        return x

    assert check(
        phi.register_kernel(same.name, backend="CPU", layout="STRIDED", dtypes="int8")(lambda x, out: out.share(x)),
        lambda x: x,
    ).ok


def test_bad_input_is_refused(op):
    kernel = register(op, right)
    with pytest.raises(phi.InvalidArgumentError, match="unknown argument 'alhpa'; did you mean 'alpha'"):
        check(kernel, lambda x, y, alhpa: x)
    with pytest.raises(phi.InvalidArgumentError, match="expected a kernel"):
        check(3)
    with pytest.raises(phi.InvalidArgumentError, match="rtol"):
        check(kernel, rtol=-1)
    with pytest.raises(phi.NotFoundError, match="did you mean 'right'"):
        check_call(op, "rihgt", {})
    with pytest.raises(phi.NotFoundError, match="not float64"):
        check_call(op, kernel, {"x": torch.ones(1).double(), "y": torch.ones(1)})


@pytest.mark.usefixtures("restored_registry")
def test_an_elementwise_op_passes_as_a_whole():
    masked = phi.elementwise("masked", dtypes="float32")(lambda x, mask, *, low=0.5: phi.functor.where(mask, x, low))
    with phi.flags(cpu_isa="off"):
        report = check(masked, lambda x, mask, low: torch.where(mask, x, low))
    assert (report.ok, report.cases > 100) == (True, True), report


def unary(define_op, math, dtypes="float32", infer=lambda x: x):
    @define_op()
    def one_input(x: phi.TensorMeta):
        return infer(x)

    options = {"backend": "CPU", "layout": "STRIDED", "dtypes": dtypes}
    return phi.register_kernel(one_input.name, **options)(lambda x, out: out.data.copy_(math(x.data)))


def merges_outer_dimensions(x):
    return (
        x.as_strided(x.shape, (*x.stride()[:-3], x.shape[-2] * x.stride(-2), *x.stride()[-2:]))
        if x.ndim > 2 and x.stride(-1) == 1
        else x
    )


@pytest.mark.parametrize(
    ("math", "expected", "dtype", "case"),
    [
        (torch.relu, lambda x: x.clamp(0, 6), "float32", "large values"),
        (lambda x: x / x.abs(), torch.sign, "float32", "zeros and ties"),
        (lambda x: x > 1, lambda x: x >= 1, "float32", "zeros and ties"),
        (lambda x: x.double() + 1, lambda x: x + 1, "int64", "large values"),
        (merges_outer_dimensions, torch.clone, "float32", "outer dimensions swapped"),
    ],
)
def test_faults_that_need_certain_values_or_views(define_op, math, expected, dtype, case):
    (failure,) = check(unary(define_op, math, dtype), expected).failures
    assert case in failure.case
    with pytest.raises(AssertionError):
        exec(failure.code, {})


@pytest.mark.slow
def test_no_false_alarm_for_wrapping_ties_randomness_or_torchs_own_functions(define_op):
    assert check(unary(define_op, lambda x: x * 100, "uint8"), lambda x: x.long() * 100).ok
    assert check(unary(define_op, torch.nn.functional.silu, "float16"), torch.nn.SiLU()).ok
    report = check(unary(define_op, torch.nn.functional.dropout))
    assert (report.ok, "differ from run to run" in str(report)) == (True, True)

    def rows(x):
        if not x.dims or not x.dims[-1]:
            raise phi.InvalidArgumentError("no rows")
        return phi.TensorMeta(x.dims[:-1], "int64")

    last_of_ties = unary(define_op, lambda x: x.shape[-1] - 1 - x.flip(-1).argmax(-1), infer=rows)
    assert check(last_of_ties, lambda x: x.argmax(-1)).ok


def test_ranks_at_which_the_reference_fails_are_reported(define_op):
    report = check(unary(define_op, torch.clone), lambda x: torch.dot(x, x) * 0 + x)
    assert any(note.startswith("rank 2, 3, 4: the reference fails on them") for note in report.not_covered)


def test_an_optional_input_is_tried_as_a_view_and_a_product_at_many_widths(define_op):
    @define_op()
    def linear(x: phi.TensorMeta, weight: phi.TensorMeta, bias: phi.TensorMeta | None):
        (rows, inner), (also, width) = x.dims, weight.dims
        if inner != also or (bias and bias.dims != (width,)):
            raise phi.InvalidArgumentError("no")
        return phi.TensorMeta((rows, width), x.dtype)

    @phi.register_kernel(linear.name, backend="CPU", layout="STRIDED", dtypes="float32")
    def kernel(x, weight, bias, out):
        out.data[:, :128] = (x.data @ weight.data + (0 if bias is None else flat(bias.data)))[:, :128]

    failures = check(kernel, lambda x, weight, bias: x @ weight + (0 if bias is None else bias)).failures
    assert {each.kind: "bias" in each.case for each in failures} == {UNWRITTEN: False, WRONG: True}


def test_the_code_stays_short_for_a_large_case_of_supplied_tensors(op):
    def arguments(dims, dtype):
        return {"x": torch.randn(dims, dtype=dtype), "y": torch.randn(dims, dtype=dtype)}

    (failure,) = check(register(op, is_wrong_after_one_block), reference, arguments=arguments).failures
    assert len(failure.code) < 800
    with pytest.raises(AssertionError):
        exec(failure.code, {})
