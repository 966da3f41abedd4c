"""Seeded random ranks, orders, steps, offsets, broadcasts and empty dimensions, against torch in float64."""

import random
from contextlib import nullcontext

import pytest
import torch

import phi
from tests.support import same_bits, traced
from tests.view_support import (
    BINARY,
    NUMERIC,
    as_if_large,
    assert_gradients,
    assert_rounds,
    broadcastable,
    guards_are_intact,
    random_dims,
    random_view,
    same_order,
    widened,
)

CASES = 10


@pytest.fixture(params=["small", "large"])
def rngs(request, device):
    """One for each case. Each backend gets cases of its own."""
    with as_if_large() if request.param == "large" else nullcontext():
        yield [random.Random(f"{request.node.name} {case}") for case in range(CASES)]


def test_binary(rngs, device):
    for rng in rngs:
        op, dtype, dims = rng.choice(list(BINARY)), rng.choice(NUMERIC), random_dims(rng)
        x, y = (random_view(rng, broadcastable(rng, dims), dtype, device)[0] for _ in "xy")
        out, copies = traced(op, x, y)
        wide_x, wide_y = widened(x), widened(y)
        assert_rounds(out, BINARY[op](wide_x, wide_y), dtype, wide_x.abs() * wide_y.abs() if op == "multiply" else None)
        assert copies == []
        assert same_order(out, BINARY[op](x, y))


def test_in_place(rngs, device):
    for rng in rngs:
        op, dtype, dims = rng.choice(list(BINARY)), rng.choice(NUMERIC), random_dims(rng)
        x, storage = random_view(rng, dims, dtype, device, expanded=False)
        y, _ = random_view(rng, broadcastable(rng, dims), dtype, device)
        expected = phi.run(op, x.contiguous(), y.contiguous())
        assert traced(f"{op}_", x, y)[1] == []
        assert same_bits(x, expected)
        assert guards_are_intact(x, storage)


def test_gradients(rngs, device):
    for rng in rngs:
        op, dtype, dims = rng.choice([*BINARY, "multiply"]), rng.choice(NUMERIC), random_dims(rng)
        x, y = (random_view(rng, broadcastable(rng, dims), dtype, device)[0] for _ in "xy")
        dout, _ = random_view(rng, torch.broadcast_shapes(x.shape, y.shape), dtype, device)
        result, copies = traced(f"{op}_grad", x, y, dout)
        assert_gradients(result, op, x, y, dout)
        assert copies == []


def test_sum(rngs, device):
    for rng in rngs:
        dtype, dims, keepdim = rng.choice([*NUMERIC, torch.bool]), random_dims(rng), rng.random() < 0.5
        x, _ = random_view(rng, dims, dtype, device)
        axis = [axis - rng.choice((0, len(dims))) for axis in range(len(dims)) if rng.random() < 0.5]
        out, copies = traced("sum", x, axis=axis, keepdim=keepdim)
        exact, magnitude = (each.sum(axis, keepdim) for each in (widened(x), widened(x).abs()))
        assert_rounds(out, exact, x.sum().dtype, magnitude)
        assert copies == []


def test_copies(rngs, device):
    for rng in rngs:
        x, _ = random_view(rng, random_dims(rng), rng.choice([*NUMERIC, torch.bool, torch.uint8]), device)
        out, copies = traced("contiguous", x)
        assert out.is_contiguous()
        assert same_bits(out, x)
        assert copies == []
        target = torch.cdouble if x.is_complex() else torch.double
        cast = phi.run("cast", x, dtype=target)
        assert torch.equal(cast, x.to(target))
        assert same_order(cast, x.to(target, copy=True))
