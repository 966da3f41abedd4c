"""`@phi.rowwise`: its shapes and dtypes, its language, and its errors."""

import math

import pytest
import torch

import phi
from phi import functor as fn
from phi.ops.layers.softmax import softmax
from tests.layer_support import assert_matches, both_ways
from tests.support import GPU_DEVICE, HOST_ISAS
from tests.view_support import as_if_large

pytestmark = pytest.mark.usefixtures("restored_registry")


def my_norm(x, weight, *, epsilon: float = 1e-6):
    return x * fn.rsqrt(fn.mean(x * x) + epsilon) * weight


def my_loss(logits, label: phi.PerRow):
    return fn.logsumexp(logits) - fn.sum(fn.where(fn.column() == label, logits, 0))


def test_a_per_row_result_lacks_the_last_dimension_and_has_the_compute_type(device):
    op, labels = phi.rowwise(grad=True)(my_loss), torch.tensor([[0, 4, 2], [1, 1, 3]], device=device)
    logits = torch.randn(2, 3, 5, device=device).bfloat16()
    loss, gradient = both_ways(lambda x: op(x, labels), [logits])
    assert (loss.dtype, gradient.dtype) == (torch.float32, torch.bfloat16)
    torch.testing.assert_close(loss, -logits.float().log_softmax(-1).gather(-1, labels[..., None])[..., 0])


def test_dtypes_promote_but_a_per_row_input_has_no_say():
    @phi.rowwise
    def scaled(x, scale: "phi.PerRow", weight=None):
        return {"out": x * scale * (1 if weight is None else weight), "any": fn.amax(x) > 0, "width": fn.width()}

    x, scale = torch.tensor([[1.0, 2], [-3, -4]]).half(), torch.tensor([2.0, 3]).double()
    result = scaled(x, scale)
    assert [each.dtype for each in result] == [torch.float16, torch.bool, torch.float32]
    assert [each.tolist() for each in result] == [[[2, 4], [-9, -12]], [True, False], [2, 2]]
    assert phi.run("scaled", x, 2, torch.ones(2)).out.dtype == torch.float32


def test_functions_call_elementwise_ops_and_each_other():
    squared, norm = phi.elementwise("squared")(lambda x: x * x), phi.rowwise(my_norm)
    op = phi.rowwise("twice", grad=True)(lambda x, w: norm(squared(x), w, epsilon=0.5))
    assert_matches(op, lambda x, w: torch.rms_norm(x * x, (4,), w, 0.5), [torch.randn(3, 4), torch.randn(4)])


def test_ties_share_the_gradient_of_amax_and_amin(place):
    op = phi.rowwise("spread", grad=True)(lambda x: fn.amax(x) - 2 * fn.amin(x))
    assert_matches(
        op, lambda x: x.amax(-1) - 2 * x.amin(-1), [torch.tensor([[1.0, 3, 3, 0], [2, 2, 2, 2]], device=place)]
    )


def test_reductions_of_an_empty_row(device):
    op = phi.rowwise("each")(
        lambda x: {"sum": fn.sum(x), "mean": fn.mean(x), "top": fn.amax(x), "log": fn.logsumexp(x)}
    )
    expected = [torch.full((2,), each, device=device) for each in (0.0, math.nan, -math.inf, -math.inf)]
    torch.testing.assert_close(list(op(torch.ones(2, 0, device=device))), expected, equal_nan=True)


def test_the_side_that_where_does_not_take_stays_out_of_the_gradient():
    op = phi.rowwise("entropy", grad=True)(lambda p: fn.sum(fn.where(p > 0, p * fn.log(p / fn.sum(p)), 0)))
    _, gradient = both_ways(op, [torch.tensor([[0.0, 0.5, 0.5]])])
    assert gradient.isfinite().all()


def masked_softmax(x, mask, scale):
    z = fn.where(mask, x * scale, -math.inf)
    powers = fn.exp(z - fn.stop_gradient(fn.amax(z)))
    return fn.where(mask, powers / fn.sum(powers), 0)


MASKED = {
    "softmax": masked_softmax,
    "mean": lambda x, mask, scale: fn.sum(fn.where(mask, x * scale, 0)) / fn.sum(mask),
    "logsumexp": lambda x, mask, scale: fn.logsumexp(fn.where(mask, x * scale, -math.inf)),
    "length": lambda x, mask, scale: fn.sqrt(fn.sum(fn.maximum(x * scale - 9 * ~mask, 0) ** 2)),
    "unit": lambda x, mask, scale: fn.where(fn.sum(mask) > 0, x * scale / fn.sqrt(fn.sum(x * x * mask)), 0),
}


@pytest.mark.parametrize("name", MASKED)
def test_a_row_that_is_all_masked_has_no_gradient_and_spoils_no_other(name):
    op, mask = phi.rowwise("masked", grad=True, replace=True)(MASKED[name]), torch.tensor([[1, 1, 0], [0, 0, 0]]).bool()
    x, scale = torch.rand(2, 3) + 1, torch.tensor(0.5)
    (_, dx, dscale), alone = (both_ways(lambda x, s, n=n: op(x[:n], mask[:n], s), [x, scale]) for n in (2, 1))
    torch.testing.assert_close([dx, dscale], alone[1:])


@pytest.mark.slow
def test_a_function_with_a_mask_has_its_outputs_found_and_is_checked():
    @phi.rowwise(grad=True)
    def counted(x, mask):
        return {"total": fn.sum(fn.where(mask, x, 0)), "twice": 2 * x}

    assert counted(torch.ones(1, 3), torch.tensor([True, False, True])).total.tolist() == [2]
    for name in (counted.name, counted.grad):
        kernel = next(each for each in phi.list_kernels(name) if each.name.endswith("strided_reference"))
        assert phi.testing.check(kernel, thorough=False).cases > 20


@pytest.mark.slow
def test_a_norms_gradient_passes_its_check_where_it_cancels():
    name = f"{phi.rowwise(grad=True, dtypes='float32')(my_norm).grad}_strided_{HOST_ISAS[0]}"
    assert phi.testing.check(next(each for each in phi.list_kernels() if each.name == name)).ok


def test_a_built_in_layer_takes_a_computed_value_inside_a_function():
    op, (x, scale) = phi.rowwise("scaled_softmax")(lambda x, s: softmax(x * s)), torch.randn(2, 3, 4).half()
    torch.testing.assert_close(op(x, scale), (x.float() * scale).softmax(-1).half())


@pytest.mark.parametrize("in_parts", [False, True])
def test_in_place(in_parts, place):
    op, x, weight = phi.rowwise(my_norm), torch.randn(150, 3, device=place).T, torch.randn(150, device=place)
    expected = torch.rms_norm(x, (150,), weight, 1e-6)
    with as_if_large() if in_parts else torch.enable_grad():
        assert phi.run(f"{op.name}_", x, weight) is x
    torch.testing.assert_close(x, expected)


@pytest.mark.parametrize("recomputes", [False, True])
def test_an_op_that_recomputes_keeps_only_its_inputs(recomputes, place):
    op, saved = phi.rowwise(grad=True, recomputes=recomputes)(my_norm), []
    x, weight = (torch.randn(dims, device=place, requires_grad=True) for dims in ((3, 4), 4))
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
        out = op(x, weight)
    assert sorted(saved) == [(3, 1)] * (not recomputes) + [(3, 4), (4,)]
    expected = torch.autograd.grad(torch.rms_norm(x, (4,), weight, 1e-6).sum(), (x, weight))
    torch.testing.assert_close(torch.autograd.grad(out.sum(), (x, weight)), expected)


def test_the_gradient_op_can_be_called_without_the_row_values():
    op, (x, dout), weight = phi.rowwise(grad=True)(my_norm), torch.randn(2, 3, 4), torch.randn(4)
    expected = torch.func.vjp(lambda x, w: torch.rms_norm(x, (4,), w, 1e-6), x, weight)[1](dout)
    torch.testing.assert_close(tuple(phi.run(op.grad, x, weight, dout)), expected)
    with pytest.raises(phi.InvalidArgumentError, match=r"row_values is float32 \(3, 4\); expected .* \(3, 1\)"):
        phi.run(op.grad, x, weight, dout, x)


def test_explain_and_trace_know_it():
    op, x = phi.rowwise(grad=True)(my_norm), torch.randn(4, 3).T.requires_grad_()
    on_gpu = phi.TensorMeta((3, 4), "bfloat16", "gpu")
    assert phi.explain("my_norm", on_gpu, on_gpu).kernel.name == "my_norm_strided_triton"
    with phi.trace() as trace:
        op(x, torch.ones(4)).sum().backward()
    assert [(event.op, event.transforms) for event in trace.events] == [("my_norm", []), ("my_norm_grad", [])]


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_fifty_row_counts_take_few_compiles(device_type):
    op = phi.rowwise("odd_norm", grad=True)(lambda x, w: x * fn.rsqrt(fn.mean(x * x) + 0.137) * w)
    weight, counts = torch.randn(24, device=device_type), [1, 2, 3, *(int(1.2**power) + 3 for power in range(10, 57))]
    other = phi.rowwise("other", grad=True)(lambda x, w: x * w)
    for rows in (2, 100) if device_type == "cpu" else ():  # ops share the two loops that add up partial sums
        both_ways(other, [torch.ones(rows, 24), weight])
    with phi.trace() as trace:
        for rows in counts:
            both_ways(op, [torch.ones(rows, 24, device=device_type), weight])
    for name in ("odd_norm", "odd_norm_grad"):
        assert 0 < sum(len(event.compiles) for event in trace.events if event.op == name) <= 3


def test_a_generic_plan_serves_new_rows_and_widths(place):
    op = phi.rowwise(grad=True)(my_norm)
    for rows, width in ((3, 8), (5, 8), (70, 8), (4, 10), (6, 14), (2, 16), (9, 13), (1, 13), (5, 40)):
        tensors = [torch.randn(rows, width, device=place), torch.randn(width, device=place)]
        assert_matches(op, lambda x, w: torch.rms_norm(x, w.shape, w, 1e-6), tensors)


@pytest.mark.gpu
def test_a_few_wide_rows_are_shared_among_many_blocks_and_read_once(monkeypatch):
    from phi.kernels.gpu.loop_launch import LoopLaunch

    passes, own = [], LoopLaunch.__init__
    monkeypatch.setattr(
        LoopLaunch, "__init__", lambda self, given, *rest: passes.extend(given) or own(self, given, *rest)
    )
    x = torch.randn(2, 1 << 17, device=GPU_DEVICE)
    torch.testing.assert_close(phi.rowwise("total")(lambda x: fn.logsumexp(x))(x), x.logsumexp(-1))
    assert [each.blocks >= 64 for each in passes] == [True, False]


@pytest.mark.parametrize("reduction", ["sum", "mean", "amax", "amin", "logsumexp"])
def test_a_reduction_in_an_elementwise_function_is_refused_with_its_line(reduction):
    def centred(x):
        return x - getattr(fn, reduction)(x)

    with pytest.raises(
        phi.InvalidArgumentError, match=rf"rowwise.py:\d+ `return x - .*{reduction} looks.*@phi.rowwise"
    ):
        phi.elementwise(centred)


def test_bad_definitions():
    def needs_x(x, y):
        return {"total": x * y, "out": fn.sum(x * y)}

    def only_labels(label: phi.PerRow):
        return label

    for message, define in {
        "label's annotation is for a function under @phi.rowwise": lambda: phi.elementwise(my_loss),
        "real floats": lambda: phi.rowwise(dtypes="int32")(my_norm),
        "neither optional nor annotated": lambda: phi.rowwise(only_labels),
        "same distance": lambda: phi.rowwise("op")(lambda x: fn.swap(x, 1) + fn.swap(x, 2)),
        "tests only PerRow": lambda: phi.rowwise("op")(lambda x: fn.require(x, fn.sum(x) > 0, "no")),
        "goes with grad=True": lambda: phi.rowwise(saves={"total": "x"})(needs_x),
        "unknown output 'totl'": lambda: phi.rowwise(grad=True, saves={"totl": "x"})(needs_x),
        "its gradient needs x itself": lambda: both_ways(
            phi.rowwise(grad=True, saves={"total": "x"})(needs_x), list(torch.ones(2, 3))
        ),
    }.items():
        with pytest.raises(phi.InvalidArgumentError, match=message):
            define()


def test_bad_calls():
    loss = phi.rowwise(my_loss)
    for message, arguments in {
        r"logits \(3, 4\) and label \(4,\), one for each row, do not broadcast": (torch.ones(3, 4), torch.ones(4)),
        "logits has no dimensions": (torch.tensor(1.0), torch.ones(4)),
        "the most is": (torch.ones(1).expand(2**31), 0),
    }.items():
        with pytest.raises(phi.InvalidArgumentError, match=message):
            loss(*arguments)
