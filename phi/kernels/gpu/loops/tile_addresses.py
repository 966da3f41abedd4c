"""Read and write one tile of a view. The columns, the rows and the layers may each stand for several dimensions.

`at` is a tile's index on each axis, and `stream` counts the inputs and then the outputs.
"""

import triton
import triton.language as tl

from phi.kernels.gpu import loop_spec
from phi.kernels.gpu.loops.conversions import load, store

STILL, LINEAR = tl.constexpr(loop_spec.STILL), tl.constexpr(loop_spec.LINEAR)
_LENGTH, _DIMS = tl.constexpr(0), tl.constexpr(3)  # of an axis


@triton.constexpr_function
def access_of(nest: loop_spec.Nest, stream: int) -> loop_spec.Access:
    return (nest.reads + nest.writes)[stream]


@triton.jit
def load_tile(pointer: tl.tensor, axes: tl.tuple, at: tl.tuple, stream: tl.constexpr, nest: tl.constexpr) -> tl.tensor:
    """Members by columns, with a size of 1 where the view is broadcast."""
    access: tl.constexpr = access_of(nest, stream)
    if access.columns == STILL:  # as a tile of one column, each value would be loaded once for every lane of a vector
        rows, in_rows = _axis(axes[1], at[1], nest.height, nest.row_multiple, access.rows, stream, nest, True)
        values = load(_layer(pointer, axes, at, stream, nest) + rows, in_rows)[:, None]
    else:
        pointers, mask = _addresses(pointer, axes, at, stream, nest)
        values = load(pointers, mask)
    if access.transposed:
        values = tl.trans(values)
    return values


@triton.jit
def store_tile(
    pointer: tl.tensor, values: tl.tensor, axes: tl.tuple, at: tl.tuple, stream: tl.constexpr, nest: tl.constexpr
) -> None:
    pointers, mask = _addresses(pointer, axes, at, stream, nest)
    if access_of(nest, stream).transposed:
        values = tl.trans(values)
    store(pointers, values, mask)


@triton.jit
def inside(axes: tl.tuple, at: tl.tuple, nest: tl.constexpr) -> tl.tensor:
    """Which of a tile's elements exist."""
    _, columns = _indices(axes[0], at[0], nest.width, nest.column_multiple)
    _, rows = _indices(axes[1], at[1], nest.height, nest.row_multiple)
    return rows[:, None] & columns[None, :]


@triton.jit
def group_offsets(axes: tl.tuple, at: tl.tuple, stream: tl.constexpr, nest: tl.constexpr) -> tl.tensor:
    """The offset of the first of each group of draws in a tile. Their fastest axis comes last."""
    access: tl.constexpr = access_of(nest, stream)
    if access.transposed:
        slow = _every(axes[0], at[0], nest.width, 1, stream, nest)
        fast = _every(axes[1], at[1], nest.height, access.drawn, stream, nest)
    else:
        slow = _every(axes[1], at[1], nest.height, 1, stream, nest)
        fast = _every(axes[0], at[0], nest.width, access.drawn, stream, nest)
    if len(axes[2][_DIMS]) > 0:
        slow += _offsets(at[2], axes[2][_DIMS], stream, nest.wide, 1, False)
    return slow[:, None] + fast[None, :]


@triton.jit
def _every(
    axis: tl.tuple, tile: tl.tensor, extent: tl.constexpr, step: tl.constexpr, stream: tl.constexpr, nest: tl.constexpr
) -> tl.tensor:
    offsets = tile * extent + step * tl.arange(0, extent // step)
    if len(axis[_DIMS]) > 0:  # else the one index is 0
        offsets = _offsets(offsets, axis[_DIMS], stream, nest.wide, 1, False)
    return offsets


@triton.jit
def quotient(index: tl.tensor, divisor: tl.tuple, wide: tl.constexpr) -> tl.tensor:
    size, multiplier, shift = divisor
    if wide:
        result = index // size
    else:
        unsigned = index.to(tl.uint32)
        result = ((tl.umulhi(unsigned, multiplier.to(tl.uint32)) + unsigned) >> shift.to(tl.uint32)).to(tl.int32)
    return result


@triton.jit
def _addresses(pointer: tl.tensor, axes: tl.tuple, at: tl.tuple, stream: tl.constexpr, nest: tl.constexpr) -> tl.tuple:
    """The view's fastest axis comes last, since that is the one which Triton spreads over a warp."""
    access: tl.constexpr = access_of(nest, stream)
    columns, in_columns = _axis(axes[0], at[0], nest.width, nest.column_multiple, access.columns, stream, nest, False)
    rows, in_rows = _axis(axes[1], at[1], nest.height, nest.row_multiple, access.rows, stream, nest, True)
    if access.transposed:
        slow, fast, mask = columns[:, None], rows[None, :], in_columns[:, None] & in_rows[None, :]
    else:
        slow, fast, mask = rows[:, None], columns[None, :], in_rows[:, None] & in_columns[None, :]
    pointer = _layer(pointer, axes, at, stream, nest)
    # Single elements are many. In this order those of one line share an address register.
    return (pointer + slow + fast if access.vector == 1 else pointer + (slow + fast)), mask


@triton.jit
def _layer(pointer: tl.tensor, axes: tl.tuple, at: tl.tuple, stream: tl.constexpr, nest: tl.constexpr) -> tl.tensor:
    access: tl.constexpr = access_of(nest, stream)
    if access.layers != STILL and len(axes[2][_DIMS]) > 0:
        pointer += _offsets(at[2], axes[2][_DIMS], stream, nest.wide, 1, False) // access.vector * access.vector
    return pointer


@triton.jit
def _axis(
    axis: tl.tuple,
    tile: tl.tensor,
    extent: tl.constexpr,
    multiple: tl.constexpr,
    mode: tl.constexpr,
    stream: tl.constexpr,
    nest: tl.constexpr,
    is_rows: tl.constexpr,
) -> tl.tuple:
    access: tl.constexpr = access_of(nest, stream)
    if mode == STILL or len(axis[_DIMS]) == 0:
        offsets, mask = tl.full((1,), 0, tile.dtype), tl.full((1,), 1, tl.int1)
    else:
        offsets, mask = _indices(axis, tile, extent, multiple)
        if mode != LINEAR:
            offsets = _offsets(offsets, axis[_DIMS], stream, nest.wide, access.vector, access.transposed == is_rows)
    return offsets, mask


@triton.jit
def _indices(axis: tl.tuple, tile: tl.tensor, extent: tl.constexpr, multiple: tl.constexpr) -> tl.tuple:
    indices = tile * extent + tl.arange(0, extent)
    return indices, indices < axis[_LENGTH] // multiple * multiple  # so that Triton sees a mask which splits no vector


@triton.jit
def _offsets(
    index: tl.tensor,
    dims: tl.tuple,
    stream: tl.constexpr,
    wide: tl.constexpr,
    vector: tl.constexpr,
    fastest: tl.constexpr,
) -> tl.tensor:
    offset = index * 0
    for d in tl.static_range(len(dims) - 1):
        divisor, strides = dims[d]
        rest = quotient(index, divisor, wide)
        offset += (index - rest * divisor[0]) * strides[stream]
        index = rest
    _, strides = dims[len(dims) - 1]
    offset = index * strides[stream] if len(dims) == 1 else offset + index * strides[stream]
    # Here, since a hint on the result of a call is lost when that is inlined.
    if vector > 1:
        offset = tl.multiple_of(offset, vector)
        if fastest:
            offset = tl.max_contiguous(offset, vector)
    return offset
