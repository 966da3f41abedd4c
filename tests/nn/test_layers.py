"""The layers against torch in float64: on each kernel, in each dtype, at any width, and on hard values."""

import math

import pytest
import torch
from torch.nn import functional

import phi
from phi import nn
from tests.layer_support import (
    BARE_OPS,
    LAYERS,
    OVER_ANY_WIDTH,
    assert_matches,
    both_ways,
    error_of,
    labels_for,
    rotated,
)
from tests.support import EMULATED, same_bits, threads
from tests.view_support import as_if_large

HALVES = [torch.bfloat16, torch.float16]
slow = pytest.mark.slow


@pytest.mark.parametrize("name", LAYERS)
def test_float32(name, place):
    layer = LAYERS[name]
    assert_matches(layer.ours, layer.theirs, layer.tensors(5, 70, device=place))


@slow
@pytest.mark.parametrize("name", LAYERS)
def test_float64_on_every_kernel(name, device):
    layer = LAYERS[name]
    assert_matches(layer.ours, layer.theirs, layer.tensors(5, 70, torch.float64, device), 1e-14)


@slow
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_half_types_are_as_exact_as_torchs(name, dtype, place):
    layer = LAYERS[name]
    tensors = layer.tensors(24, 768, dtype, place)
    found = (
        both_ways(layer.ours, tensors),
        both_ways(layer.theirs, tensors),
        both_ways(layer.theirs, tensors, torch.double),
    )
    for at, (ours, theirs, exact) in enumerate(zip(*found, strict=True)):
        assert ours.dtype == (torch.float32 if "entropy" in name and not at else dtype)
        assert error_of(ours, exact) <= 1.05 * error_of(theirs, exact)


@pytest.mark.parametrize("width", [1, *(pytest.param(each, marks=slow) for each in (127, 4097, 50_257, 262_145))])
@pytest.mark.parametrize("name", OVER_ANY_WIDTH)
def test_widths(name, width, place):
    if EMULATED and width > 5000 and name not in ("rms_norm", "cross_entropy"):
        pytest.skip("the interpreter takes long; narrower rows are taken in parts elsewhere")
    layer = LAYERS[name]
    # A row of one is nearly its own sign, and so its gradient is what is left of a difference.
    assert_matches(layer.ours, layer.theirs, layer.tensors(3, width, device=place), 2e-6 if width > 1 else 0.05)


@pytest.mark.cuda
@pytest.mark.parametrize("width", [128, 768, 2560, 3584, 4096, 5120, 8192, 12288, 16384, 32768])
@pytest.mark.parametrize("name", ["rms_norm", "add_layer_norm", "softmax"])
def test_each_tile_with_many_rows_for_a_block(name, width):
    layer = LAYERS[name]
    tensors = layer.tensors(max(601, (1 << 22) // width + 1), width, torch.bfloat16, "cuda")
    assert_matches(layer.ours, layer.theirs, tensors, 5e-3)
    assert all(map(same_bits, both_ways(layer.ours, tensors), both_ways(layer.ours, tensors)))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_widest_layer_norm_that_is_held_in_halves(dtype):
    layer = LAYERS["layer_norm"]
    assert_matches(layer.ours, layer.theirs, layer.tensors(601, 16384, dtype, "cuda"), 5e-3)


@pytest.mark.parametrize("dims", [(0, 4), (3, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "softmax"])
def test_empty_tensors(name, dims, place):
    layer = LAYERS[name]
    tensors = layer.tensors(*dims, device=place)
    out, *gradients = both_ways(layer.ours, tensors)
    assert [each.shape for each in (out, *gradients)] == [dims, *(each.shape for each in tensors)]
    assert not any(each.any() for each in gradients)


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("name", [OVER_ANY_WIDTH[1], *(pytest.param(x, marks=slow) for x in OVER_ANY_WIDTH[2:])])
@pytest.mark.parametrize("in_parts", [False, True])
def test_a_row_far_from_zero_keeps_its_digits(name, in_parts, place):
    layer = LAYERS[name]
    x, *rest = layer.tensors(3, 150, device=place)
    with as_if_large() if in_parts else torch.enable_grad():
        assert_matches(layer.ours, layer.theirs, [x + 1e4, *rest])


def test_the_weights_gradient_alone_keeps_its_digits_too(device):
    x, weight = (torch.randn(3, 150) + 1e4).to(device), torch.randn(150, device=device)
    ours, theirs = (lambda w, ops=ops: ops.layer_norm(x.to(w), (150,), w) for ops in (nn, functional))
    assert_matches(ours, theirs, [weight])


@pytest.mark.parametrize("value", [0.0, 0.1, 12345.678])
def test_the_layer_norm_of_a_constant_row_is_its_bias(value, place):
    bias = torch.randn(777, device=place)
    out = nn.layer_norm(torch.full((2, 777), value, device=place), 777, torch.ones_like(bias), bias)
    torch.testing.assert_close(out, bias.expand(2, -1), atol=1e-6, rtol=0)


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("name", ["softmax", pytest.param("log_softmax", marks=slow), "cross_entropy"])
@pytest.mark.parametrize("in_parts", [False, True])
def test_infinities_and_nan_give_what_torch_gives(name, in_parts, place):
    x = torch.randn(6, 150, device=place)
    x[0, :140], x[2], x[3, 5], x[4, 149] = -math.inf, -math.inf, math.inf, math.nan
    with as_if_large() if in_parts else torch.enable_grad():
        assert_matches(LAYERS[name].ours, LAYERS[name].theirs, [x])


@slow
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "softmax", "cross_entropy"])
def test_float16_near_its_largest_value(name, place):
    layer = LAYERS[name]
    x, *rest = layer.tensors(4, 300, torch.float16, place)
    (ours, *gradients), exact = (
        both_ways(layer.ours, [x * 1e3 + 6e4, *rest]),
        both_ways(layer.theirs, [x * 1e3 + 6e4, *rest], torch.double),
    )
    assert error_of(ours, exact[0]) < 1e-3
    assert all(each.isfinite().all() for each in gradients)


@pytest.mark.parametrize("name", ["rms_norm", pytest.param("add_layer_norm", marks=slow)])
def test_a_float32_weight_beside_half_inputs(name, place):
    layer = LAYERS[name]
    tensors = [each.bfloat16() if each.ndim == 2 else each for each in layer.tensors(40, 64, device=place)]
    with phi.flags(forbid_copies=True):
        found = both_ways(layer.ours, tensors)
    assert [each.dtype for each in found] == [torch.bfloat16 if each.ndim == 2 else torch.float32 for each in found]
    assert_matches(layer.ours, layer.theirs, tensors, 4e-3)


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", [name for name in LAYERS if name not in ("rope", *BARE_OPS)])
@slow
def test_autocast_gives_torchs_dtypes(name, device_type):
    layer = LAYERS[name]
    tensors = layer.tensors(4, 16, torch.bfloat16, device_type)
    with torch.autocast(device_type, torch.bfloat16):
        ours, theirs = both_ways(layer.ours, tensors), both_ways(layer.theirs, tensors)
    torch.testing.assert_close(ours, theirs, atol=0.07, rtol=0.03)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_the_default_epsilon_is_torchs(dtype):
    x = torch.full((1, 4), 1e-4 if dtype != torch.float64 else 1e-8, dtype=dtype)
    expected = functional.rms_norm(x, (4,))
    torch.testing.assert_close(nn.rms_norm(x, (4,)), expected)
    torch.testing.assert_close(nn.add_rms_norm(x, 0 * x, None)[0], expected)


def test_several_normalised_dimensions_and_a_copy_that_the_trace_shows():
    x, weight, bias = torch.randn(2, 4, 3).transpose(1, 2), torch.randn(3, 4), torch.randn(3, 4)
    for given, copies in ((x.contiguous(), []), (x, ["contiguous"])):
        with phi.trace() as trace:
            nn.layer_norm(given, [3, 4], weight, bias)
        assert [event.op for event in trace.events] == [*copies, "layer_norm"]
        ours, theirs = (lambda *each, f=f: f.layer_norm(each[0], (3, 4), *each[1:]) for f in (nn, functional))
        assert_matches(ours, theirs, [given, weight, bias])


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_softmax_along_any_dimension_of_a_view_is_contiguous(dim, place):
    x = torch.randn(5, 3, 8, device=place).permute(2, 0, 1)[::2]
    with phi.flags(forbid_copies=True):
        assert nn.softmax(x, dim).is_contiguous()
        assert_matches(lambda x: nn.softmax(x, dim), lambda x: x.softmax(dim), [x])


def test_the_norm_of_a_view_is_contiguous():
    x = torch.randn(2, 6, 5).transpose(1, 2)
    assert nn.layer_norm(x, 6).is_contiguous()
    torch.testing.assert_close(nn.layer_norm(x, 6), functional.layer_norm(x, (6,)))


@slow
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_softmax_takes_a_dtype_and_a_tensor_without_dimensions(source, dtype):
    for x in ((3 * torch.randn(3, 5)).to(source), torch.tensor(2, dtype=source)):
        torch.testing.assert_close(nn.log_softmax(x, 0, dtype=dtype), functional.log_softmax(x, 0, dtype=dtype))


@pytest.mark.parametrize(
    ("dim", "turned", "interleaved"),
    [
        (16, 4, False),
        (8, 8, True),
        *(pytest.param(*x, marks=slow) for x in ((128, 128, False), (80, 20, False), (9, 6, True))),
    ],
)
def test_rope(dim, turned, interleaved, device):
    q, k = torch.randn(2, 3, 4, dim, device=device).transpose(1, 2), torch.randn(2, 2, 3, dim, device=device)
    tables = [torch.randn(1, 3, turned, device=device) for _ in range(2)]

    def theirs(q, k, cos, sin):
        return rotated(q, cos, sin, interleaved), rotated(k, cos, sin, interleaved)

    assert_matches(lambda *each: nn.rope(*each, interleaved), theirs, [q, k, *tables])
    assert nn.rope(q, k, *tables, interleaved)[0].stride() == q.stride()


def test_rope_gives_each_sample_its_own_angles(place):
    angles = torch.tensor([1.0, 5.0], device=place).view(2, 1, 1).expand(2, 1, 2)
    head = torch.tensor([1.0, 0.0], device=place)
    q, k = nn.rope(head.expand(2, 4, 1, 2), head.expand(2, 2, 1, 2), angles.cos(), angles.sin())
    expected = torch.tensor([[0.5403, 0.8415], [0.2837, -0.9589]], device=place).view(2, 1, 1, 2)
    torch.testing.assert_close((q, k), (expected.expand_as(q), expected.expand_as(k)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("width", [64, pytest.param(37, marks=slow)])
def test_the_dropout_has_the_mask_of_phis_stream_both_ways(width, device):
    tensors = LAYERS["add_layer_norm"].tensors(9, width, device=device)
    torch.manual_seed(3)
    factors = nn.fused_dropout_act_bias(torch.ones_like(tensors[0]), activation="identity", p=0.25).cpu()
    torch.manual_seed(3)
    assert 0.15 < (factors == 0).float().mean() < 0.35
    with as_if_large() if width == 37 else torch.enable_grad():
        assert_matches(
            lambda *each: nn.dropout_add_layer_norm(*each, p=0.25),
            lambda x, *rest: LAYERS["add_layer_norm"].theirs(x * factors, *rest),
            tensors,
        )


def test_a_rate_of_one_drops_all_and_one_of_zero_draws_nothing():
    x, residual = torch.randn(2, 3, 8)
    assert torch.equal(nn.dropout_add_layer_norm(x, residual, None, None, p=1)[1], residual)
    state = torch.get_rng_state()
    assert torch.equal(nn.dropout_add_layer_norm(x, residual, None, None, p=0)[1], x + residual)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_float32_residual_stays_float32():
    x, residual, weight = torch.randn(3, 8).bfloat16(), torch.randn(3, 8), torch.randn(8)
    torch.testing.assert_close(*(both_ways(way, [x, residual, weight]) for way in LAYERS["add_rms_norm"][:2]))


def test_nothing_is_overwritten_and_the_backward_pass_can_repeat(place):
    x = torch.randn(4, 6, device=place, requires_grad=True)
    upstream, labels = torch.randn_like(x), labels_for(x)

    def loss(ops, x, upstream):
        logits = x.tanh()
        twice = x + ops.rms_norm(ops.rms_norm(x, (6,), None, 1e-5), (6,), None, 1e-5)
        return logits, twice, ops.cross_entropy(logits, labels.to(x.device)) + logits.square().sum() + twice.sum()

    (logits, twice, total), exact = loss(nn, x, upstream), loss(functional, wide := x.double(), upstream)
    before = logits.clone(), upstream.clone()
    expected = torch.autograd.grad(exact[1:], wide, (upstream.double(), None))[0].float()
    for _ in range(2):
        found = torch.autograd.grad((twice, total), x, (upstream, None), retain_graph=True)[0]
        torch.testing.assert_close((found, logits, upstream), (expected, *before))


def test_no_lane_past_a_rows_end_counts(place):
    out = nn.layer_norm(torch.tensor([10.0, 11, 12], device=place), 3)
    assert out.tolist() == pytest.approx([-1.2247, 0, 1.2247], abs=1e-4)
    for width in (1, 3, 17, 1023, 1025):
        zeros = torch.zeros(1, width, device=place)
        assert nn.cross_entropy(zeros, zeros[:, 0].long()).item() == pytest.approx(math.log(width))


def test_results_do_not_depend_on_the_threads():
    layer = LAYERS["layer_norm"]
    tensors, found = layer.tensors(300, 200), []
    for count in (1, 3):
        with threads(count):
            found.append(both_ways(layer.ours, tensors))
    assert all(map(same_bits, *found))


def _saved(function, tensors):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(tuple(x.shape)) or x, lambda x: x):
        function(*(each.requires_grad_() for each in tensors))
    return sizes


def test_only_one_tensor_of_full_size_is_saved():
    for name in OVER_ANY_WIDTH:
        *small, largest = sorted(map(math.prod, _saved(LAYERS[name].ours, LAYERS[name].tensors(5, 70))))
        assert largest == 5 * 70, name
        assert max(small, default=0) <= 70, name


def test_both_terms_of_the_sum_get_one_gradient_but_each_leaf_its_own():
    x, residual, weight = (each.requires_grad_() for each in LAYERS["add_rms_norm"].tensors(5, 70))
    with phi.trace() as trace:
        nn.add_rms_norm(x, residual, weight)[0].square().sum().backward()
    assert [name for name, meta in trace.events[1].plan.outputs.items() if meta] == ["dx", "dweight"]
    assert torch.equal(x.grad, residual.grad)
    assert x.grad.data_ptr() != residual.grad.data_ptr()


@pytest.mark.cuda
@pytest.mark.no_sanitizer("it is too large")
@pytest.mark.parametrize("name", ["cross_entropy", "rms_norm", "softmax"])
@pytest.mark.parametrize("view", ["many elements", "far rows"])
def test_offsets_past_2_to_the_31(name, view):
    layer, is_dense = LAYERS[name], view == "many elements"
    dims = ((16385, 131072) if name == "cross_entropy" else (524289, 4096)) if is_dense else (3, 64)
    storage = torch.empty(max(math.prod(dims), 2**31 + 64), dtype=torch.bfloat16, device="cuda")
    x = storage.as_strided(dims, (dims[1] if is_dense else 2**30, 1)).normal_().requires_grad_()
    rest, ends = layer.tensors(1, dims[1], torch.bfloat16, "cuda")[1:], [0, dims[0] - 1]
    labels = labels_for(x)

    def run(ops, x, rest, labels):
        if name == "cross_entropy":
            return ops.cross_entropy(x, labels, reduction="none")
        return layer[ops is functional](x, *rest)

    wide = x.detach()[ends].double().requires_grad_()
    out, exact = run(nn, x, rest, labels), run(functional, wide, [each.double() for each in rest], labels[ends])
    upstream = torch.randn(exact.shape[1:], device="cuda").to(out.dtype)
    (gradient,), (expected,) = (
        torch.autograd.grad(y, z, upstream.to(y).expand_as(y)) for y, z in ((out, x), (exact, wide))
    )
    assert error_of(out.detach()[ends], exact.detach().cpu()) < 4e-3
    assert error_of(gradient[ends], expected.cpu()) < 4e-3


def test_a_rotation_keeps_its_input_only_for_the_tables_gradient(place):
    leaf, table = torch.randn(1, 2, 3, 8, device=place, requires_grad=True), torch.randn(1, 3, 8, device=place)
    for is_trained in (False, True):
        q, saved = leaf * 2, []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):  # noqa: B023
            nn.rope(q, q, table.requires_grad_(is_trained), table)
        assert (q.data_ptr() in saved) == is_trained


@pytest.mark.parametrize(("rotated_columns", "interleaved"), [(64, False), (16, False), (64, True)])
@pytest.mark.parametrize("zero_centered", [False, True])
def test_a_norm_and_a_rotation_in_one(place, rotated_columns, interleaved, zero_centered):
    def ours(x, weight, cos, sin):
        options = {"interleaved": interleaved, "zero_centered": zero_centered}
        return phi.run("rms_norm_rope", x.transpose(1, 2), cos[:, None], sin[:, None], weight, **options)

    def theirs(x, weight, cos, sin):
        normed = functional.rms_norm(x, (64,), weight + zero_centered, 1e-6)
        return rotated(normed.transpose(1, 2), cos, sin, interleaved)

    shapes = (2, 5, 3, 64), (64,), (1, 5, rotated_columns), (1, 5, rotated_columns)
    assert_matches(ours, theirs, [torch.randn(dims, device=place) for dims in shapes])
