"""`phi.nn.linear_cross_entropy`, against torch's unchunked loss in float64."""

import math
import random

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import phi
from phi.nn import linear_cross_entropy

REDUCTIONS = "mean", "sum", "none"


def reference(x, matrix, target, linear_bias=None, weight=None, softcap=None, z_loss=0.0, reduction="mean", **options):
    logits = functional.linear(x.double(), matrix.double(), None if linear_bias is None else linear_bias.double())
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    logits, labels = logits.reshape(-1, len(matrix)), target.reshape(-1)
    weight, counts = None if weight is None else weight.double(), labels != options.get("ignore_index", -100)
    losses = functional.cross_entropy(logits, labels, weight, reduction="none", **options)
    losses = losses + z_loss * counts * logits.logsumexp(-1) ** 2
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() / (
        1 if reduction == "sum" else counts.sum() if weight is None else weight[labels[counts]].sum()
    )


def head(place, tokens=(21,), features=8, classes=37, dtype=torch.float32):
    x, matrix = (torch.randn(*dims, features).to(place, dtype).requires_grad_() for dims in (tokens, (classes,)))
    labels = torch.randint(classes, tokens).masked_fill(torch.rand(tokens) < 0.2, -100)
    return x, matrix, labels.to(place)


def assert_same(found, expected, leaves, tolerance=2e-5, upstream=None):
    upstream = torch.randn_like(expected) if upstream is None else upstream
    ours = found, *torch.autograd.grad(found, leaves, upstream.to(found.dtype))
    for got, wanted in zip(ours, (expected, *torch.autograd.grad(expected, leaves, upstream)), strict=True):
        assert got.shape == wanted.shape
        assert (got.double() - wanted).norm() <= tolerance * wanted.double().norm()


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("seed", range(12))
def test_random_calls(place, seed):
    draw = random.Random(seed)
    tokens, classes = draw.choice([(19,), (3, 7), (2, 3, 4)]), draw.choice([5, 64, 130])
    x, matrix, labels = head(place, tokens, draw.choice([1, 8, 13]), classes)
    bias, weight = torch.randn(classes, device=place, requires_grad=True), torch.rand(classes, device=place) + 0.1
    choices = {"linear_bias": bias, "weight": weight, "label_smoothing": 0.1, "softcap": 2.0, "z_loss": 0.01}
    options = {name: value for name, value in choices.items() if draw.random() < 0.4}
    options["reduction"] = REDUCTIONS[seed % 3]
    if draw.random() < 0.3:
        labels, options["ignore_index"] = labels.clamp(0), 0
    found = linear_cross_entropy(x, matrix, labels, chunk_size=draw.choice([4, 7, 30]), **options)
    assert_same(found, reference(x, matrix, labels, **options), [x, matrix, *[bias] * ("linear_bias" in options)])


@pytest.mark.parametrize("chunk_size", [None, 8])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)], ids=str
)
def test_dtypes(place, dtype, tolerance, chunk_size):
    x, matrix, labels = head(place, dtype=dtype)
    found = linear_cross_entropy(x, matrix, labels, chunk_size=chunk_size)
    assert found.dtype is torch.promote_types(dtype, torch.float32)
    assert_same(found, reference(x, matrix, labels), [x, matrix], tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "softcap": 5.0}], ids=["plain", "smoothed"])
def test_rows_that_are_cut_into_parts(place, options):
    x, matrix, labels = head(place, (3,), 4, 33_001)
    found = linear_cross_entropy(x, matrix, labels, chunk_size=2, **options)
    assert_same(found, reference(x, matrix, labels, **options), [x, matrix])


def test_each_tokens_upstream_gradient_enters_before_the_sum(place):
    matrix = torch.zeros(2, 1, device=place, requires_grad=True)
    x, labels, upstream = (torch.tensor(each, device=place) for each in ([[1.0]] * 3, [0, 0, 1], [0.0, 1, 3]))
    linear_cross_entropy(x, matrix, labels, reduction="none", chunk_size=2).backward(upstream)
    assert matrix.grad.flatten().tolist() == [1, -1]


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
class TestAtSize:
    def test_the_weights_gradient_does_not_stall(self, where):
        x = torch.ones(8192, 1, device=where, dtype=torch.bfloat16)
        matrix = x.new_zeros(2, 1).requires_grad_()
        linear_cross_entropy(x, matrix, x.new_zeros(8192, dtype=torch.int64), reduction="sum", chunk_size=8).backward()
        assert matrix.grad.flatten().tolist() == [-4096, 4096]

    def test_the_weights_gradient_is_as_accurate_in_any_number_of_chunks(self, where):
        x, matrix, labels = head(where, (1024,), 16, 64, torch.bfloat16)
        (exact,) = torch.autograd.grad(reference(x, wide := matrix.double(), labels), wide)

        def error(loss):
            return (torch.autograd.grad(loss, matrix)[0] - exact).norm()

        unchunked = error(functional.cross_entropy((x @ matrix.T).float(), labels))
        for chunk_size in (4, 256):
            assert error(linear_cross_entropy(x, matrix, labels, chunk_size=chunk_size)) <= 1.02 * unchunked

    @pytest.mark.slow
    def test_a_loss_scale_reaches_float16_gradients(self, where):
        x = torch.ones(4096, 1, device=where, dtype=torch.float16)
        matrix = x.new_zeros(32768, 1).requires_grad_()
        (linear_cross_entropy(x, matrix, x.new_zeros(4096, dtype=torch.int64)) * 1024).backward()
        assert matrix.grad[1:].unique().tolist() == [2**-5]

    @pytest.mark.parametrize("chunk_size", [None, 8])
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
    def test_autocast_with_float32_weights(self, where, dtype, chunk_size):
        x, matrix, labels = head(where)
        bias = torch.randn(37, device=where, requires_grad=True)
        with torch.autocast(where, dtype):
            found = linear_cross_entropy(x, matrix, labels, linear_bias=bias, chunk_size=chunk_size)
            expected = functional.cross_entropy(functional.linear(x, matrix, bias).float(), labels)
        torch.testing.assert_close(found, expected)
        assert_same(found, expected, [x, matrix, bias], 1e-2)

    @pytest.mark.slow
    @pytest.mark.parametrize("reduction", ["mean", "none"])
    def test_compiled(self, where, reduction):
        def loss(x, matrix, labels):
            return 3 * linear_cross_entropy(2 * x, matrix, labels, reduction=reduction, softcap=4.0, chunk_size=8)

        torch.compiler.reset()
        compiled = torch.compile(loss, fullgraph=True, backend="aot_eager" if where == "cpu" else "inductor")
        for tokens in (21, 30, 41):
            x, matrix, labels = head(where, (2, tokens))
            expected = 3 * reference(2 * x, matrix, labels, reduction=reduction, softcap=4.0)
            assert_same(compiled(x, matrix, labels), expected, [x, matrix])


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("tokens", [0, 12])
def test_all_labels_ignored(place, reduction, tokens):
    x, matrix, labels = head(place, (tokens,))
    found = linear_cross_entropy(x, matrix, labels.fill_(-100), reduction=reduction, chunk_size=4)
    expected = functional.cross_entropy(x @ matrix.T, labels, reduction=reduction)
    torch.testing.assert_close(found, expected, equal_nan=True)
    found.sum().backward()
    assert not x.grad.any()
    assert not matrix.grad.any()


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_one_chunks_labels_ignored(place, reduction):
    x, matrix, labels = head(place, (12,))
    labels[:4] = -100
    found = linear_cross_entropy(x, matrix, labels, reduction=reduction, chunk_size=4)
    assert not torch.autograd.grad(found.sum(), x, retain_graph=True)[0][:4].any()
    assert_same(found, reference(x, matrix, labels, reduction=reduction), [x, matrix])


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_backward_three_times(place, reduction):
    x, matrix, labels = head(place)
    loss = linear_cross_entropy(x, matrix, labels, reduction=reduction, chunk_size=8).sum()
    for factor, retains in ((2, True), (3, True), (5, False)):
        (factor * loss).backward(retain_graph=retains)
    expected = torch.autograd.grad(10 * reference(x, matrix, labels, reduction=reduction).sum(), (x, matrix))
    torch.testing.assert_close((x.grad, matrix.grad), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_in_a_checkpoint(reentrant):
    x, matrix, labels = head("cpu")
    loss = checkpoint(
        lambda *given: linear_cross_entropy(*given, labels, chunk_size=8), x, matrix, use_reentrant=reentrant
    )
    (2 * loss).backward()
    expected = torch.autograd.grad(2 * reference(x, matrix, labels), (x, matrix))
    torch.testing.assert_close((x.grad, matrix.grad), expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivatives_with_a_tied_weight(reduction):
    _, matrix, labels = head("cpu", (6,), 3, 5, torch.float64)

    def loss(matrix):
        return linear_cross_entropy(matrix[labels.clamp(0)].sin(), matrix, labels, reduction=reduction, chunk_size=2)

    first = (torch.autograd.grad(loss(matrix).sum(), matrix, create_graph=keeps) for keeps in (False, True))
    torch.testing.assert_close(*first)
    assert torch.autograd.gradgradcheck(loss, matrix)


def test_calls_that_hold_all_logits():
    x, matrix, labels = head("cpu")
    found = torch.func.grad(lambda x: linear_cross_entropy(x, matrix, labels, chunk_size=4))(x)
    torch.testing.assert_close(found, torch.autograd.grad(reference(x, matrix, labels), x)[0])

    weight = torch.rand(37, requires_grad=True)
    found = linear_cross_entropy(x, matrix, labels.clamp(0), weight=weight, reduction="none", chunk_size=4)
    expected = reference(x, matrix, labels.clamp(0), reduction="none") * weight[labels.clamp(0)]
    assert_same(found, expected, [x, weight])

    soft = torch.rand(21, 37).softmax(-1)
    found = linear_cross_entropy(x, matrix, soft, chunk_size=4)
    assert_same(found, functional.cross_entropy(x @ matrix.T, soft), [x, matrix])


def test_one_token():
    x, matrix, labels = head("cpu", ())
    assert_same(linear_cross_entropy(x, matrix, labels.clamp(0)), reference(x, matrix, labels.clamp(0)), [x, matrix])


def test_a_copy_of_the_input_shows_in_a_trace():
    x, matrix, labels = head("cpu", (2, 9))
    with phi.trace() as trace:
        found = linear_cross_entropy(x[:, :-1], matrix, labels[:, 1:], chunk_size=4)
    assert [event.op for event in trace.events].count("contiguous") == 2
    assert_same(found, reference(x[:, :-1], matrix, labels[:, 1:]), [x, matrix])


@pytest.mark.parametrize(("frozen", "products"), [("nothing", 3), ("head", 2), ("input", 2), ("all", 1)])
def test_no_product_is_made_for_a_gradient_that_nobody_wants(frozen, products):
    x, matrix, labels = head("cpu")
    matrix.requires_grad_(frozen != "head"), x.requires_grad_(frozen != "input")
    with torch.profiler.profile(with_flops=True) as profile, torch.set_grad_enabled(frozen != "all"):
        loss = linear_cross_entropy(x, matrix, labels, chunk_size=7)
        if loss.requires_grad:
            loss.backward()
    assert sum(each.name in ("aten::mm", "aten::addmm", "aten::addmm_") for each in profile.events()) == 3 * products


@pytest.mark.parametrize("label", [37, -1, 2**32 + 1])
def test_a_label_out_of_range(place, label):
    x, matrix, labels = head(place)
    labels[-1] = label
    try:
        loss = linear_cross_entropy(x, matrix, labels, weight=torch.ones(37, device=place), chunk_size=8)
    except IndexError:
        assert place == "cpu"
    else:
        assert math.isnan(loss.item())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"linear_weight": torch.ones(8, 37)}, r"expected \(..., features\) and \(classes, features\)"),
        ({"linear_weight": torch.ones(37, 8).half()}, "linear_weight is torch.float16, but input is torch.float32"),
        ({"linear_weight": torch.nn.Linear(8, 37)}, "linear_weight is <class"),
        ({"linear_bias": torch.ones(8)}, r"linear_bias has dims \(8,\); expected \(37,\)"),
        ({"weight": torch.ones(8)}, r"weight has dims \(8,\)"),
        ({"target": torch.zeros(20, dtype=torch.int64)}, r"target has dims \(20,\); expected \(21,\)"),
        ({"target": torch.zeros(21)}, "a target of probabilities has dims"),
        ({"reduction": "avg"}, "reduction is 'avg'"),
        ({"softcap": 0}, "softcap is 0"),
        ({"chunk_size": 0}, "chunk_size is 0"),
    ],
)
def test_bad_input(change, message):
    arguments = dict(zip(("input", "linear_weight", "target"), head("cpu"), strict=True))
    with pytest.raises(phi.InvalidArgumentError, match=f"^linear_cross_entropy: .*{message}"):
        linear_cross_entropy(**arguments | change)


@pytest.mark.cuda
@pytest.mark.no_sanitizer("it measures torch's allocator")
def test_more_tokens_cost_only_the_inputs_gradient_and_never_a_wait():
    def extra_bytes(tokens):
        x, matrix, labels = head("cuda", (tokens,), 512, 32_000, torch.bfloat16)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_sync_debug_mode("error")
        try:
            linear_cross_entropy(x, matrix, labels).backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return torch.cuda.max_memory_allocated() - before - x.nbytes

    extra_bytes(8192)  # cuBLAS takes its workspace
    assert extra_bytes(81_920) - extra_bytes(8192) < 4 << 20


def test_in_inference_mode():
    with torch.inference_mode():
        x, matrix, labels = head("cpu")
        found = linear_cross_entropy(x, matrix, labels, chunk_size=4)
        assert found.item() == pytest.approx(reference(x, matrix, labels).item())
