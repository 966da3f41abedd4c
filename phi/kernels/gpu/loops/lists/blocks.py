"""Blocks of neighbours that share a scale. See `compiler/blocks.py`."""

import triton
import triton.language as tl

from phi.compiler import blocks

BLOCK = tl.constexpr(blocks.BLOCK)


@triton.jit
def block_max(values: tl.tensor) -> tl.tensor:
    return to_elements(to_blocks(values))


@triton.jit
def to_blocks(values: tl.tensor) -> tl.tensor:
    """The largest of each."""
    return tl.max(tl.reshape(values, (values.shape[0] // BLOCK, BLOCK)), 1)


@triton.jit
def to_elements(values: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(values[:, None], (values.shape[0], BLOCK)), (values.shape[0] * BLOCK,))


@triton.jit
def lanes_in(mask: tl.tensor, count: tl.constexpr) -> tl.tensor:
    lanes = tl.arange(0, count) % BLOCK
    return lanes if mask is None else tl.where(mask, lanes, -1)


@triton.jit
def padded_rows(start: tl.tensor, left: tl.tensor, width: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """For so many elements, counted as if rows were padded: their places, which of them exist, and which blocks do."""
    padded = (width + (BLOCK - 1)) & -BLOCK
    row, offsets = start // padded, tl.arange(0, count)
    column, padding = start - row * padded, (padded - width).to(tl.int32)
    # Within the tile, rows that are wider than it end at most once. So 32 bits will do.
    stride, rest = tl.minimum(padded, count).to(tl.int32), tl.minimum(left, count).to(tl.int32)
    shifted = offsets + (stride - tl.minimum(padded - column, count + stride).to(tl.int32))
    ended = tl.maximum(shifted, 0) // stride
    mask = (offsets < rest) & (shifted - ended * stride < stride - padding)
    return (row * width + column, offsets - ended * padding), mask, tl.arange(0, count // BLOCK) * BLOCK < rest
