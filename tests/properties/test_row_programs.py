"""Random functions over rows, and the layers, on random views, against autograd in float64."""

import math
import random
from contextlib import nullcontext

import pytest
import torch

import phi
from tests.layer_support import LAYERS, as_tuple, assert_matches
from tests.properties.fuzzing import FIRST, seeds_of_its_own
from tests.properties.programs import ALONG_ROWS, InTorch, Program, assert_within, with_spread
from tests.support import EMULATED, FLOATS, same_bits
from tests.view_support import GUARD, as_if_large, broadcastable, guards_are_intact, random_view

NARROW = 1, 2, 3, 7, 8, 16, 33, 70, 144
WIDE = 255, 1000, 1024, 1025, 4099, 8192, 16384, 16385, 32768, 32776, 50257, 131072  # around what fits on a chip
SIGNATURE = "x, y, scale: phi.PerRow, label: phi.PerRow, start: phi.Prefix, bias=None, *, alpha=0.5, flip=False"


def draw_program(rng):
    """Also returns whether each result varies along the row."""
    program = Program(rng, {"scale": False, "start": True, "y": True, "x": True}, ALONG_ROWS)
    program.let("y * alpha if bias is None else y + bias", True)
    program.let("x - scale if flip else x + start * scale", True)
    program.grow(rng.randint(2, 9))
    results = {"out": program.let(f"{program.last} * x + {program.pick()}", True)}
    for name in ("second", "third")[: rng.randint(0, 2)]:
        results[name] = rng.choice((program.pick, program.reduce, program.reduce))()
    results = dict(rng.sample(list(results.items()), len(results)))
    program.returns(results)
    return program, [program.varies[value] for value in results.values()]


def draw_dims(rng, is_as_if_large):
    width = rng.choice(NARROW if is_as_if_large or rng.random() < 0.6 else WIDE)
    most = 3000 if is_as_if_large or (EMULATED and width in NARROW) else 150_000
    while True:
        rows = [0 if rng.random() < 0.01 else rng.choice((1, 2, 3, 5, 17, 300)) for _ in range(rng.randint(0, 3))]
        if math.prod(rows) * width <= most:
            return (*rows, width)


def draw_inputs(rng, dims, device):
    """Views by name, their storages, and the call's dtype."""
    dtype, rows = rng.choice((*FLOATS, torch.float32)), dims[:-1]
    shapes = {"x": dims, "y": broadcastable(rng, dims), "scale": broadcastable(rng, rows)}
    shapes["start"] = (*broadcastable(rng, rows), rng.randint(0, dims[-1]))
    shapes |= {"bias": rng.choice((dims[-1:], broadcastable(rng, dims)))} if rng.random() < 0.5 else {}
    views, storages, promoted = {}, [], dtype
    for name, shape in shapes.items():
        own = rng.choice(FLOATS[:1] + FLOATS[2:]) if name != "x" and shape and rng.random() < 0.15 else dtype
        views[name], storage = random_view(rng, shape, own, device)
        storages.append(storage)
        promoted = promoted if name == "scale" else torch.promote_types(promoted, own)
    views["label"] = torch.randint(dims[-1], broadcastable(rng, rows), dtype=rng.choice((torch.int32, torch.int64)))
    return views | {"label": views["label"].to(device)}, storages, promoted


def in_autograd(function, tensors, upstream):
    """The results, and the gradients of `tensors`. One that nothing depends on is 0."""
    results = as_tuple(function(*(leaves := [each.detach().requires_grad_() for each in tensors])))
    used = [pair for pair in zip(results, upstream, strict=True) if pair[0].requires_grad and pair[1] is not None]
    if not used:
        return [*results, *map(torch.zeros_like, leaves)]
    outputs, given = zip(*used, strict=True)
    return [*results, *torch.autograd.grad(outputs, leaves, given, materialize_grads=True)]


def in_vjp(function, tensors, upstream):
    """Under `torch.func` the function runs in torch's ops."""
    results, pull = torch.func.vjp(lambda *each: as_tuple(function(*each)), *tensors)
    given = (torch.zeros_like(x) if each is None else each for x, each in zip(results, upstream, strict=True))
    return [*results, *pull(tuple(given))]


def check(seed, device, differentiate=in_autograd):
    rng, is_as_if_large = random.Random(seed), seed % 3 == 1
    torch.manual_seed(seed)
    (program, varying), dims = draw_program(rng), draw_dims(rng, is_as_if_large)
    inputs, storages, dtype = draw_inputs(rng, dims, device)
    attributes, recomputes = {"alpha": rng.uniform(-2, 2), "flip": rng.random() < 0.5}, rng.random() < 0.3
    wanted = [name for name in inputs if name == "x" or (name != "label" and rng.random() < 0.75)]
    compute_type = torch.promote_types(dtype, torch.float32)
    kinds = [(dims, dtype) if varies else (dims[:-1], compute_type) for varies in varying]
    upstream = [None if at and rng.random() < 0.2 else random_view(rng, *x, device)[0] for at, x in enumerate(kinds)]
    plain = program.function("drawn", SIGNATURE, language := InTorch(dims))

    def expected(*leaves):
        given = {name: x.cpu().double() for name, x in inputs.items()} | dict(zip(wanted, leaves, strict=True))
        given["start"] = torch.nn.functional.pad(given["start"], (0, dims[-1] - given["start"].shape[-1]))
        given |= {name: given[name][..., None] for name in ("scale", "label")}
        results = zip(plain(**given, **attributes).values(), varying, strict=True)
        return tuple(x.expand(dims) if varies else x.expand(*dims[:-1], 1)[..., 0] for x, varies in results)

    def ours(*leaves):
        return op(**inputs | dict(zip(wanted, leaves, strict=True)), **attributes)

    leaves, before = [inputs[name] for name in wanted], [storage.clone() for storage in storages]
    wide = [[None if x is None else x.cpu().double() for x in group] for group in (leaves, upstream)]
    described = {name: (x.dtype, tuple(x.shape), x.stride()) for name, x in inputs.items()}
    with program.shown_on_failure(described, attributes, f"{wanted=} {recomputes=} {is_as_if_large=}"):
        op = phi.rowwise(grad=True, recomputes=recomputes)(program.function("drawn", SIGNATURE))
        try:
            with as_if_large() if is_as_if_large else nullcontext(), phi.flags(forbid_copies=True):
                found = differentiate(ours, leaves, upstream)
        finally:
            phi.unregister(op)
        assert [(x.shape, x.dtype) for x in found] == kinds + [(x.shape, x.dtype) for x in leaves]
        expected(*wide[0])
        names = [
            *range(len(kinds)),
            *([] if language.has_near_ties else wanted),
        ]  # last bits decide who gets a gradient
        references = with_spread(lambda: in_autograd(expected, *wide), compute_type)
        for name, got, (exact, spread) in zip(names, found, references, strict=False):
            assert_within(got, exact, spread, name)
        assert all(map(same_bits, storages, before))


@pytest.mark.slow
def test_on_every_kernel(device, fuzz, request):
    fuzz(lambda seed: check(seed, device), seeds_of_its_own(request.node, 5))


@pytest.mark.slow
def test_in_torchs_ops(fuzz, request):
    fuzz(lambda seed: check(seed, "cpu", in_vjp), seeds_of_its_own(request.node, 5))


@pytest.mark.usefixtures("restored_registry")
@pytest.mark.parametrize("seed", [pytest.param(x, marks=[pytest.mark.slow] * (x > 1)) for x in range(8)])
def test_in_place_nothing_beside_the_view_is_written(seed, place):
    rng = random.Random(seed)
    x, storage = random_view(rng, (rng.choice((1, 3)), 2, rng.choice((5, 16, 70))), device=place, expanded=False)
    expected = x.softmax(-1)
    with as_if_large() if seed % 2 else nullcontext():
        phi.run("softmax_", x)
    torch.testing.assert_close(x, expected)
    assert guards_are_intact(x, storage)
    assert storage[0] == GUARD


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_on_views(name, place):
    rng, layer = random.Random(f"{FIRST or 0} {name}"), LAYERS[name]
    rows, width = rng.choice((1, 3, 20)), rng.choice((6, 16, 70, 144))
    dims = [(rows, width) if kind == "x" else (width,) for kind in layer.inputs]
    with as_if_large() if rng.random() < 0.5 else nullcontext(), phi.flags(forbid_copies=True):
        assert_matches(layer.ours, layer.theirs, [random_view(rng, x, device=place, expanded=False)[0] for x in dims])
