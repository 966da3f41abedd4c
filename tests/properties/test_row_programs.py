"""Seeded random functions over rows, and the layers, on random views, against autograd in float64.

With FUZZ_SEED they take other seeds.
"""

import os
import random
from contextlib import nullcontext

import pytest
import torch

import phi
from phi import functor as fn
from tests.layer_support import LAYERS, as_tuple, assert_matches
from tests.view_support import GUARD, as_if_large, broadcastable, guards_are_intact, random_view

FIRST = int(os.environ.get("FUZZ_SEED") or 0)


def _swapped(x, distance):
    partners = torch.arange(x.shape[-1])
    partners = torch.where(partners // distance % 2 == 0, partners + distance, partners - distance)
    return torch.where(partners < x.shape[-1], x[..., partners.clamp(max=x.shape[-1] - 1)], 0)


def _along(name):
    return lambda x, y, full, _: getattr(x + full, name)(-1, keepdim=True) * y


STEPS = [
    (lambda x, y, _: x * y, lambda x, y, *_: x * y),
    (lambda x, y, _: x - fn.tanh(y), lambda x, y, *_: x - y.tanh()),
    (lambda x, y, _: x / (2 + y * y), lambda x, y, *_: x / (2 + y * y)),
    (lambda x, y, _: fn.where(y > 0.1, x, fn.sigmoid(x)), lambda x, y, *_: torch.where(y > 0.1, x, x.sigmoid())),
    (lambda x, y, _: fn.exp(x - fn.logsumexp(x)) + y, lambda x, y, full, _: (x + full).softmax(-1) + y),
    (lambda x, y, _: fn.sum(x) / fn.width() + y, lambda x, y, full, _: (x + full).mean(-1, keepdim=True) + y),
    (lambda x, y, distance: fn.swap(x, distance) - y, lambda x, y, full, distance: _swapped(x + full, distance) - y),
    (
        lambda x, y, _: fn.where(fn.column() < 3, x, y / (1 + fn.column())),
        lambda x, y, full, _: torch.where((at := torch.arange(len(full))) < 3, x, y / (1 + at)),
    ),
    *[(lambda x, y, _, name=name: getattr(fn, name)(x) * y, _along(name)) for name in ("mean", "amax", "amin")],
]


def program(seed, which, known, *more):
    rng, known = random.Random(seed), list(known)
    distance = rng.choice((1, 2, 5, 16))
    for _ in range(rng.randint(2, 6)):
        known.append(rng.choice(STEPS)[which](known[-1], rng.choice(known), *more, distance))
    return known[-1] * known[0] + known[1] * known[2] + known[3]


def run(seed, device, opaque=False):
    rng = random.Random(seed)
    dims = (*(rng.choice((1, 2, 3, 5)) for _ in range(rng.randint(0, 3))), rng.choice((1, 2, 7, 8, 16, 33, 70, 144)))
    shorter = rng.randint(0, dims[-1])

    @phi.rowwise(grad=True)
    def drawn(x, y, scale: phi.PerRow, start: phi.Prefix):
        out = program(seed, 0, (y, scale, start, x))
        return {"out": out, "total": fn.sum(out * y)}

    def expected(x, y, scale, start):
        padded, full = torch.nn.functional.pad(start, (0, dims[-1] - shorter)), torch.zeros(dims[-1]).double()
        out = program(seed, 1, (y, scale[..., None], padded, x), full)
        return out, (out * y).sum(-1)

    shapes = dims, broadcastable(rng, dims), broadcastable(rng, dims[:-1]), (*broadcastable(rng, dims[:-1]), shorter)
    # An expanded row would have ties, which the last bits of two libraries' functions could break differently.
    views = [random_view(rng, each, torch.float64, device, expanded=bool(at)) for at, each in enumerate(shapes)]
    upstream = [random_view(rng, each, torch.float64, device)[0] for each in (dims, dims[:-1])]
    before, found = [storage.clone() for _, storage in views], []
    with as_if_large() if seed % 2 else nullcontext(), phi.flags(forbid_copies=True):
        for function, place in ((drawn, device), (expected, "cpu")):
            tensors, given = ([each.to(place) for each in group] for group in ([x for x, _ in views], upstream))
            if opaque:
                results, pull = torch.func.vjp(lambda *each, f=function: as_tuple(f(*each)), *tensors)
                found.append([each.cpu() for each in (*results, *pull(tuple(given)))])
            else:
                results = function(*(leaves := [each.detach().requires_grad_() for each in tensors]))
                found.append([each.cpu() for each in (*results, *torch.autograd.grad(results, leaves, given))])
        torch.testing.assert_close(*found, atol=1e-9, rtol=1e-9)
    assert all(torch.equal(storage, copy) for (_, storage), copy in zip(views, before, strict=True))


@pytest.mark.usefixtures("restored_registry")
@pytest.mark.parametrize("seed", [pytest.param(x, marks=[pytest.mark.slow] * (x > 1)) for x in range(14)])
def test_on_every_kernel(seed, device):
    run(FIRST + seed + 100 * len(phi.get_flags()["cpu_isa"]), device)


@pytest.mark.usefixtures("restored_registry")
@pytest.mark.parametrize("seed", [pytest.param(x, marks=[pytest.mark.slow] * (x > 1)) for x in range(14)])
def test_in_torchs_ops(seed):
    run(FIRST + seed, "cpu", opaque=True)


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
    rng, layer = random.Random(f"{FIRST} {name}"), LAYERS[name]
    rows, width = rng.choice((1, 3, 20)), rng.choice((6, 16, 70, 144))
    dims = [(rows, width) if kind == "x" else (width,) for kind in layer.inputs]
    with as_if_large() if rng.random() < 0.5 else nullcontext(), phi.flags(forbid_copies=True):
        assert_matches(layer.ours, layer.theirs, [random_view(rng, x, device=place, expanded=False)[0] for x in dims])
