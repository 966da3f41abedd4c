"""`check` on functions that phi knows nothing about."""

import copy
import ctypes
from functools import partial

import pytest
import torch

import phi
from phi.testing import Sample, check
from tests.support import GPU_DEVICE
from tests.testing.support import (
    INPUT_WRITTEN,
    OUT_OF_BOUNDS,
    RAISES,
    SECOND_PASS,
    WRONG,
    assert_clean,
    caught,
    slow_but,
)

quickly = partial(check, dtypes="float32", skip="compile")


def formula(x, weight):
    return x.sin() * weight


def rows(dims, dtype):
    return torch.randn(dims, dtype=dtype), torch.randn(dims[-1:], dtype=dtype)


def right(context, x, weight, dout):
    return dout * x.cos() * weight, (dout * x.sin()).sum_to_size(weight.shape)


def with_backward(math):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, weight)
            return formula(x, weight)

        @staticmethod
        def backward(context, dout):
            return math(context, *context.saved_tensors, dout)

    return Scaled


def has_the_wrong_sign(context, x, weight, dout):
    return right(context, x, weight, -dout)


def forgets_the_weight(context, x, weight, dout):
    return right(context, x, weight, dout)[0], None


def overwrites_its_upstream(context, x, weight, dout):
    dx, dweight = right(context, x, weight, dout)
    return dout.contiguous().copy_(dx), dweight


def overwrites_its_input(context, x, weight, dout):
    gradients = right(context, x, weight, dout)
    x.detach().numpy()[...] = 0
    return gradients


def writes_past_its_upstream(context, x, weight, dout):
    if dout.is_contiguous() and dout.numel():
        ctypes.memset(dout.data_ptr() + dout.nbytes, 0, 4)
    return right(context, x, weight, dout)


def accumulates_over_passes(context, x, weight, dout):
    dx, dweight = right(context, x, weight, dout)
    context.total = getattr(context, "total", 0) + dweight
    return dx, context.total


def frees_its_state(context, x, weight, dout):
    context.passes = getattr(context, "passes", 0) + 1
    return right(context, x, [weight][context.passes - 1], dout)


def views_its_upstream(context, x, weight, dout):
    return right(context, x, weight, dout.view(-1).view(x.shape))


def asks_the_wrong_input(context, x, weight, dout):
    return right(context, x, weight, dout) if context.needs_input_grad[0] else (None, None)


BROKEN = {
    has_the_wrong_sign: (WRONG, "float32 ()"),
    forgets_the_weight: (WRONG, "float32 ()"),
    overwrites_its_upstream: (INPUT_WRITTEN, "float32 ()"),
    overwrites_its_input: (INPUT_WRITTEN, "float32 ()"),
    writes_past_its_upstream: (OUT_OF_BOUNDS, "float32 ()"),
    accumulates_over_passes: (SECOND_PASS, "float32 ()"),
    frees_its_state: (SECOND_PASS, "float32 "),
    views_its_upstream: (RAISES, "(2, 2)"),
    asks_the_wrong_input: (WRONG, "only the gradient of weight"),
}


@pytest.mark.slow
@pytest.mark.parametrize("backward", slow_but(BROKEN, overwrites_its_upstream, accumulates_over_passes))
def test_a_wrong_backward_is_caught_and_its_code_passes_on_the_right_twin(backward):
    wrong = with_backward(backward)
    fault = caught(quickly(wrong, formula, arguments=rows).failures, *BROKEN[backward], function=wrong)
    exec(fault.code, {"function": with_backward(right)})


def drops_the_last(x, weight):
    out = formula(x, weight).contiguous()
    out.view(-1)[1024:] = 0
    return out


def returns_a_half(x, weight):
    return formula(x, weight).half()


def works_in_its_input(x, weight):
    return x.contiguous().sin_() * weight


def is_wrong_when_compiled(x, weight):
    return formula(x, weight) * (2 if torch.compiler.is_compiling() else 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "kind", "case"),
    [
        (drops_the_last, WRONG, "(1025,)"),
        (returns_a_half, WRONG, "float32"),
        (works_in_its_input, INPUT_WRITTEN, "float32"),
        (is_wrong_when_compiled, WRONG, "under torch.compile"),
    ],
)
def test_a_wrong_forward_is_caught_and_its_code_finds_the_function(function, kind, case):
    caught(check(function, formula, arguments=rows, dtypes="float32").failures, kind, case)


@pytest.mark.parametrize("told", [torch.float32, torch.float64])
def test_a_custom_op_whose_fake_kernel_lies_is_caught(told):
    @torch.library.custom_op(f"checked::sine_as_{told.itemsize}", mutates_args=())
    def sine(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    sine.register_fake(lambda x: torch.empty_like(x, dtype=told))
    report = check(lambda x: sine(x), torch.sin, dtypes="float32", skip="gradients")
    assert ["the graph was told" in each.message for each in report.failures] == [True] * (told is torch.float64)


@pytest.mark.slow
def test_the_right_twin_passes_in_every_default_dtype():
    report = check(with_backward(right), formula, extremes=True)
    assert_clean(report)
    assert (report.kernel, report.gradient_reference, report.not_covered) == ("Scaled", "autograd of formula", [])
    assert {each.dtype for each in report.accuracy} == {"float32", "float16", "bfloat16"}


def by_name(dims, dtype):
    return {"weight": torch.randn(dims[-1:], dtype=dtype), "x": Sample(dims, dtype)}


@pytest.mark.slow
@pytest.mark.parametrize("backward", [right, asks_the_wrong_input])
@pytest.mark.parametrize(
    ("spelling", "reference", "arguments"),
    [
        (lambda each: each.apply, formula, by_name),
        (lambda each: each, lambda a, b: formula(a, b), rows),
        (lambda each: each, None, lambda dims, dtype: list(rows(dims, dtype))),
        (lambda each: partial(each.apply), formula, None),
        (lambda each: lambda x, weight, fast: each.apply(x, weight), formula, lambda *key: (*rows(*key), True)),
        (lambda each: each, formula, lambda *key: [by_name(*key), by_name(*key)]),
        (
            lambda each: lambda x, weight: (None, each.apply(x, weight), x > 0),
            lambda x, weight: (None, formula(x, weight)),
            None,
        ),
    ],
)
def test_the_usual_spellings(backward, spelling, reference, arguments):
    report = quickly(spelling(with_backward(backward)), reference, arguments=arguments)
    assert {each.kind for each in report.failures} == (set() if backward is right else {WRONG}), report


def test_only_the_tensors_that_require_grad_are_differentiated():
    def arguments(dims, dtype):
        x, weight = rows(dims, dtype)
        return x.requires_grad_(), weight

    report = quickly(with_backward(forgets_the_weight), formula, arguments=arguments)
    assert_clean(report)
    assert {each.output for each in report.accuracy} == {"out", "x.grad"}


@pytest.mark.slow
@pytest.mark.parametrize("backward", [right, forgets_the_weight])
def test_a_modules_parameters_are_checked_and_left_as_they_are(backward):
    class Layer(torch.nn.Module):
        def __init__(self, math):
            super().__init__()
            self.weight, self.math = torch.nn.Parameter(torch.randn(12)), math

        def forward(self, x):
            return self.math(x, self.weight)

    layer = Layer(with_backward(backward).apply)
    before = copy.deepcopy(layer.state_dict())
    for reference in (Layer(formula), formula, None):
        assert check(layer, reference, dtypes="float32").ok == (backward is right)
    report = quickly(layer, lambda x: formula(x, layer.weight))
    assert (report.ok, "gradients: those of weight, which the reference lacks" in report.not_covered) == (True, True)
    assert (layer.weight.grad, torch.equal(layer.weight, before["weight"])) == (None, True)


@pytest.mark.slow
def test_refusals_are_listed_and_hide_nothing():
    def picky(x, weight, wrong):
        _, width = x.shape
        if width > 4096:
            raise ValueError("too wide")
        x.max()
        return with_backward(has_the_wrong_sign if wrong else right).apply(x, weight)

    for wrong in (False, True):
        report = quickly(partial(picky, wrong=wrong), formula, arguments=rows)
        assert [each.kind for each in report.failures] == [WRONG] * wrong
        for gap in ("empties: the function refuses", "rank 1, 3, 4: the function refuses", "ValueError: too wide"):
            assert gap in "\n".join(report.not_covered)


@pytest.mark.slow
def test_a_function_without_a_backward_passes_and_one_that_never_runs_does_not():
    report = quickly(lambda x: x.detach().sin(), torch.sin)
    assert (report.ok, report.gradient_reference) == (True, None)
    assert "no output has a gradient" in " ".join(report.not_covered)
    (failure,) = quickly(lambda x: x.no_such_method(), torch.sin).failures
    assert (failure.kind, "no_such_method" in failure.message) == ("not checked", True)
    assert "it gives no out1" in str(quickly(torch.sin, lambda x: (x.sin(), x.cos())))


@pytest.mark.slow
def test_many_checks_leave_compiled_code_alone_and_each_still_compiles():
    graphs = []

    def counting(graph, _):
        graphs.append(graph)
        return graph

    own = torch.compile(formula, backend=counting)
    own(*rows((3, 4), torch.float32))
    for _ in range(9):
        assert not check(
            lambda x, weight: is_wrong_when_compiled(x, weight), formula, dtypes="float32", skip="gradients"
        ).ok
    assert check(formula, formula, dtypes="float32").ok
    own(*rows((3, 4), torch.float32))
    assert len(graphs) == 1


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("backward", [right, overwrites_its_upstream])
def test_it_runs_where_the_arguments_are_or_on_the_device_given(gpu, backward):
    devices = set()

    def function(x, weight):
        devices.add(x.device.type)
        return with_backward(backward).apply(x, weight)

    for options in ({"device": "cuda"}, {"arguments": lambda *key: tuple(each.to(GPU_DEVICE) for each in rows(*key))}):
        assert quickly(function, formula, **options).ok == (backward is right)
    assert devices == {torch.device(GPU_DEVICE).type}


def test_bad_input_is_refused():
    with pytest.raises(phi.InvalidArgumentError, match="the reference is 3, which is not callable"):
        check(formula, 3)
    with pytest.raises(phi.InvalidArgumentError, match="pass an instance"):
        check(torch.nn.ReLU)
    with pytest.raises(phi.InvalidArgumentError, match="arguments returned 3; expected a dict or a tuple"):
        check(formula, arguments=lambda dims, dtype: 3)
    with pytest.raises(phi.InvalidArgumentError, match="unknown dtype"):
        check(formula, dtypes="flaot32")
