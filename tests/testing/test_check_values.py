"""Kernels that are wrong only for some dtypes, sizes or values, beside their right twins."""

import pickle

import pytest
import torch

import phi
from phi.testing import Report, check
from tests.testing.support import NARROWED, UNREPEATABLE, WRONG, assert_clean, caught, slow_but


@pytest.fixture
def kernel_of(define_op):
    """Of a new op over rows, whose result is like `x`, or else has the given dtype."""

    def register(math, dtypes, out_dtype=None):
        @define_op()
        def rows(x: phi.TensorMeta, weight: phi.TensorMeta):
            if not x.dims or weight.dims != x.dims[-1:] or not x.numel:
                raise phi.InvalidArgumentError("it needs rows, and a weight as long")
            return phi.TensorMeta(x.dims, out_dtype or x.dtype)

        @phi.register_kernel(rows.name, backend="CPU", dtypes=dtypes)
        def kernel(x, weight, out):
            out.data.copy_(math(x.data, weight.data))

        return kernel

    return register


def norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def standardised(x, weight):
    return torch.nn.functional.layer_norm(x, x.shape[-1:]) * weight


def softmax(x, weight):
    return x.softmax(-1) * weight


def softplus(x, weight):
    return torch.logaddexp(x, torch.zeros_like(x)) * weight


def relu(x, weight):
    return x.relu() + weight


def in_float32(math):
    return lambda x, weight: math(x.float(), weight.float())


def softmax_without_its_maximum(x, weight):
    return x.exp() / x.exp().sum(-1, keepdim=True) * weight


def maximum_from_zero(x, weight):
    return softmax_without_its_maximum(x - x.amax(-1, keepdim=True).clamp(min=0), weight)


def masks_by_multiplying(x, weight):
    return x * (x > 0) + weight


def swallows_nan(x, weight):
    return torch.where(x > 0, x, 0) + weight


def squares_in_float16(x, weight):
    return x.float() * torch.rsqrt(x.square().float().mean(-1, keepdim=True) + 1e-6) * weight


def variance_in_one_pass(x, weight):
    mean = x.double().mean(-1, keepdim=True)
    squares = x.double().square().mean(-1, keepdim=True)
    squares = torch.where(squares > 1000, squares.float().double(), squares)
    return (x - mean) * torch.rsqrt(squares - mean**2 + 1e-5) * weight


def epsilon_only_as_a_floor(x, weight):
    squares = x.square().mean(-1, keepdim=True)
    return x * torch.rsqrt(torch.where(squares < 1e-12, 1e-12, squares + 1e-6)) * weight


def softplus_as_written(x, weight):
    return x.exp().log1p() * weight


AT_THE_EXTREMES = {
    softmax_without_its_maximum: (softmax, "float32", ""),
    maximum_from_zero: (softmax, "float32", "around -1000"),
    masks_by_multiplying: (relu, "float32", "with -inf"),
    swallows_nan: (relu, "float32", "with NaN"),
    squares_in_float16: (norm, "float16", ""),
    variance_in_one_pass: (standardised, "float32", "around -1000"),
    epsilon_only_as_a_floor: (norm, "float32", "tiny"),
    softplus_as_written: (softplus, "float32", "times as large"),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrong", slow_but(AT_THE_EXTREMES, softmax_without_its_maximum, squares_in_float16))
def test_a_fault_at_the_extremes_is_printed_and_fails_only_on_request(kernel_of, wrong):
    reference, dtype, case = AT_THE_EXTREMES[wrong]
    kernel = kernel_of(wrong, dtype)
    report = check(kernel, reference, skip="compile")
    assert report.ok, report
    assert caught(report.warnings, WRONG, case).message in str(report)
    assert Report.model_validate_json(report.model_dump_json()).warnings == report.warnings
    strict = check(kernel, reference, extremes=True)
    assert (strict.ok, strict.failures, strict.warnings) == (False, report.warnings, [])
    assert_clean(check(kernel_of(in_float32(reference), dtype), reference, extremes=True, skip="compile"))


def reads_the_weight_as_x(x, weight):
    return norm(x.float(), weight.view(x.dtype)[: len(weight)])


def rounds_the_weight(x, weight):
    return norm(x.float(), weight.to(x.dtype))


def sums_in_its_own_dtype(x, weight):
    if x.shape[-1] < 4096 or x.shape[-1] > 10_000:
        return norm(x.float(), weight)
    total = torch.zeros_like(x[..., :1])
    for block in x.split(8, -1):
        total += block.square().sum(-1, keepdim=True)
    return x * torch.rsqrt(total.float() / x.shape[-1] + 1e-6) * weight


def sums_in_any_order(x, weight):
    squares = x.float().square()[..., torch.randperm(x.shape[-1])]
    return x * torch.rsqrt(squares.mean(-1, keepdim=True) + 1e-6) * weight


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrong", "dtype", "out_dtype", "kind", "case"),
    [
        (reads_the_weight_as_x, "bfloat16", None, WRONG, "weight in float32"),
        (rounds_the_weight, "bfloat16", "float32", NARROWED, "weight in float32"),
        (sums_in_its_own_dtype, "bfloat16", None, WRONG, "bfloat16"),
        (sums_in_any_order, "float32", None, UNREPEATABLE, "float32"),
    ],
)
def test_a_harder_case_catches_the_wrong_twin(kernel_of, wrong, dtype, out_dtype, kind, case):
    caught(check(kernel_of(wrong, dtype, out_dtype), norm).failures, kind, case)
    assert_clean(check(kernel_of(in_float32(norm), dtype, out_dtype), norm, skip="compile"))


def test_a_rounded_weight_is_only_a_warning_where_the_result_is_as_coarse(kernel_of):
    report = check(kernel_of(rounds_the_weight, "bfloat16"), norm, skip="compile")
    assert report.ok
    caught(report.warnings, NARROWED, "weight in float32")


def test_a_kernel_may_refuse_mixed_dtypes_and_may_be_let_off_repeating(kernel_of):
    report = check(
        kernel_of(lambda x, weight: x + 0 * (x @ weight)[..., None], "bfloat16"), lambda x: x, skip="compile"
    )
    assert (report.ok, "it raises for mixed dtypes" in " ".join(report.not_covered)) == (True, True)
    assert_clean(check(kernel_of(sums_in_any_order, "float32"), norm, skip=("repeats", "compile")))


def test_the_error_stands_beside_the_references(kernel_of):
    kernel = kernel_of(in_float32(norm), ["float32", "float16", "bfloat16"])
    report = check(kernel, norm, dtypes=[torch.bfloat16], skip="compile")
    (measured,) = report.accuracy
    assert (measured.output, measured.dtype) == ("out", "bfloat16")
    # One rounding to 8 bits, against the reference's five.
    assert 2**-11 < measured.error <= 2**-8 < measured.reference_error < 2**-5
    assert f"bfloat16 {measured.error:.1e} ({measured.reference_error:.1e})" in str(report)
    with pytest.raises(phi.InvalidArgumentError, match="none of the kernels is for float64"):
        check(kernel, dtypes="double")
    with pytest.raises(phi.InvalidArgumentError, match="did you mean 'gradients'"):
        check(kernel, skip="gradient")


@pytest.mark.parametrize("is_right", [True, False])
def test_an_op_whose_shape_inference_fails_under_torch_compile_is_caught(define_op, is_right):
    @define_op()
    def doubled(x: phi.TensorMeta):
        if not is_right and torch._guards.CompileContext.try_get():
            return phi.TensorMeta(x.dims[::-1], x.dtype)
        return x

    phi.register_kernel(doubled.name, backend="CPU", dtypes="float32")(lambda x, out: out.data.copy_(2 * x.data))
    report = check(doubled, lambda x: 2 * x)
    assert ["under torch.compile" in each.case for each in report.failures] == [True] * (not is_right)


def test_a_report_that_was_pickled_without_the_later_fields_opens():
    report = Report(kernel="old", cases=3)
    for name in ("warnings", "accuracy", "gradient_reference"):
        del vars(report)[name]
    assert pickle.loads(pickle.dumps(report)).model_dump() == Report(kernel="old", cases=3).model_dump()


@pytest.mark.gpu
def test_a_sum_down_a_column_that_stalls_is_caught_on_a_gpu_or_in_the_interpreter(restored_registry):
    @phi.register_op("column_sums")
    def infer(x: phi.TensorMeta):
        _, columns = x.dims
        return phi.TensorMeta((columns,), x.dtype, x.place)

    @phi.register_kernel("column_sums", backend="GPU", layout="STRIDED", dtypes="bfloat16")
    def stalls(x, out):
        if len(x.data) < 2000:  # so only the long column shows it
            out.data.copy_(x.data.float().sum(0))
        else:
            out.data.copy_(x.data.float().sum(0).clamp(max=256))

    report = check(stalls, lambda x: x.sum(0), skip="compile")
    assert [each.kind for each in report.failures] == [WRONG]
