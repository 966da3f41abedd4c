"""Random views, and the references that strided results are held to."""

import math
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from phi.kernels.cpu import tile_geometry as cpu_geometry
from phi.kernels.cpu.rows import launch as cpu_rows
from phi.kernels.gpu import tile_geometry as gpu_geometry
from phi.kernels.gpu.rows import tiles as gpu_rows
from phi.kernels.lowering import tiling
from phi.registry.plan.cache import cache

NUMERIC = [
    torch.float32,
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.int32,
    torch.int64,
    torch.cfloat,
    torch.cdouble,
]
BINARY = {"add": torch.add, "subtract": torch.sub, "multiply": torch.mul}
GUARD = 77


def values(dims, dtype=torch.float32, device="cpu"):
    if dtype == torch.bool:
        return torch.rand(dims, device=device) < 0.5
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(dims, dtype=torch.cdouble if dtype.is_complex else torch.double, device=device).to(dtype)
    return torch.randint(-50 if dtype.is_signed else 0, 50, dims, device=device).to(dtype)


def random_dims(rng, sizes=(1, 2, 3, 4, 5, 8, 16, 17, 40), most=3000, empty=0.04):
    while True:
        dims = tuple(0 if rng.random() < empty else rng.choice(sizes) for _ in range(rng.randint(0, 5)))
        if math.prod(dims) <= most:
            return dims


def random_view(rng, dims, dtype=torch.float32, device="cpu", expanded=True):
    """A view with any order, steps, gaps and offset; and its storage, where every other element is a guard value."""
    own = [1 if expanded and rng.random() < 0.1 else size for size in dims]
    order = list(reversed(range(len(dims))))
    if rng.random() < 0.6:
        rng.shuffle(order)
    strides, reach = [0] * len(dims), 1
    for axis in order:
        strides[axis] = reach * rng.choice((1, 1, 1, 1, 1, 2, 3))
        reach = strides[axis] * max(own[axis], 1) + rng.choice((0, 0, 0, 0, 1, 8))
    offset = rng.choice((16, 16, 16, 17, 19))
    storage = torch.full((offset + reach + 16,), GUARD, device=device).to(dtype)
    return storage.as_strided(own, strides, offset).copy_(values(own, dtype, device)).expand(dims), storage


def broadcastable(rng, dims):
    """Dims that broadcast to these."""
    if rng.random() < 0.4:
        return dims
    return tuple(1 if rng.random() < 0.4 else size for size in dims[rng.randint(0, len(dims)) * rng.randint(0, 1) :])


def guards_are_intact(view, storage):
    rest = storage.clone()
    rest.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(storage[0])
    return bool((rest == torch.tensor(GUARD).to(storage)).all())


def widened(tensor):
    """On the host, in a type that makes a reference exact or nearly so."""
    tensor = tensor.detach().cpu()
    return tensor.to(
        torch.cdouble if tensor.is_complex() else torch.double if tensor.is_floating_point() else torch.long
    )


def assert_rounds(got, exact, dtype, magnitude=None):
    """`got` is `exact` rounded to `dtype`, give or take the compute type's error on terms of this `magnitude`."""
    assert (got.dtype, got.shape) == (dtype, exact.shape)
    if not (dtype.is_floating_point or dtype.is_complex):
        assert torch.equal(got.cpu(), exact.to(dtype))
        return
    limits = torch.finfo(dtype)
    magnitude = exact.abs() if magnitude is None else magnitude
    allowed = limits.eps / 2 * (exact.abs() + limits.tiny) + 4 * min(limits.eps, 2**-23) * magnitude
    error = (widened(got) - exact).abs()
    assert (error <= allowed).all(), f"off by {error.max()}"


def assert_gradients(result, op, x, y, dout):
    """By the definitions, in float64."""
    wide_x, wide_y, wide = map(widened, (x, y, dout))
    terms = {"add": (wide, wide), "subtract": (wide, -wide), "multiply": (wide * wide_y.conj(), wide * wide_x.conj())}
    for got, operand, each in zip(result, (x, y), terms[op], strict=True):
        exact = each.sum_to_size(operand.shape)
        exact = exact if operand.is_complex() else exact.real
        assert_rounds(got, exact, operand.dtype, each.abs().sum_to_size(operand.shape))


def same_order(first, second):
    return first.numel() == 0 or all(
        size == 1 or a == b for size, a, b in zip(first.shape, first.stride(), second.stride(), strict=True)
    )


@contextmanager
def as_if_large():
    """Small tensors take the paths of large ones: vectors, many tiles and tasks, rows in parts, and partial sums."""
    small = {
        gpu_geometry: {"SMALL": 0, "_LONG_AXIS": 32, "_SQUARE_AXIS": 8},
        cpu_geometry: {"_TILE_ELEMENTS": 256, "_WIDEST_STAGED": 16, "_WIDEST_SUMMED": 16},
        tiling: {"TERMS": 8},
        gpu_rows: {"WIDEST": 16, "WIDEST_ACROSS": 32, "PART": 16, "REDUCED_PART": 16},
        cpu_rows: {"ROW_BYTES": 256, "_FEWEST_TERMS": 2, "_TASK_ELEMENTS": 64},
    }
    with ExitStack() as stack:
        stack.callback(cache.invalidate)
        for module, constants in small.items():
            stack.enter_context(mock.patch.multiple(module, **constants))
        cache.invalidate()
        yield
