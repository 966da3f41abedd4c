"""The loops over the rows of a sparse grad. See `gpu/lists/lazy_rows.py`."""

import triton
import triton.language as tl

from phi.kernels.gpu.loops.conversions import load, load_scalars
from phi.kernels.gpu.loops.draws import draw_run
from phi.kernels.gpu.loops.lists.blocks import BLOCK, lanes_in
from phi.kernels.gpu.loops.lists.columns import DRAWN, LANES, count_of, has_scales, load_column, number_of, store_column
from phi.kernels.gpu.loops.overlap import await_turn
from phi.kernels.lowering.lazy_rows import ROW_SEED_SHIFT

_ROW_SEED_SHIFT = tl.constexpr(ROW_SEED_SHIFT)
_OTHERS = tl.constexpr(512)  # ids that a block compares its own with at a time


@triton.jit
def rank_loop(
    elements: tl.tuple,
    cells: tl.tuple,
    outputs: tl.tuple,
    cell_outputs: tl.tuple,
    numbers: tl.tuple,
    geometry: tl.tuple,
    functor: tl.constexpr,
    shape: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """From the ids to the sorted ids and their order. Equal ones keep theirs. The table's height fits 30 bits."""
    await_turn(overlap)
    count, height = geometry[0].to(tl.int32), geometry[1]
    places = tl.program_id(0) * shape.block + tl.arange(0, shape.block)
    own = _ids_at(elements[0], places, count, height)
    before, start = tl.zeros((places.shape[0], _OTHERS), tl.int32), count * 0
    while start < count:
        others = start + tl.arange(0, _OTHERS)
        theirs = _ids_at(elements[0], others, count, height)
        before += (theirs[None, :] < own[:, None] + (others[None, :] < places[:, None]).to(tl.int32)).to(tl.int32)
        start += _OTHERS
    ranks = tl.sum(before, 1)
    tl.store(outputs[0] + ranks, own, mask=places < count)
    tl.store(outputs[1] + ranks, places, mask=places < count)


@triton.jit
def _ids_at(ids: tl.tensor, places: tl.tensor, count: tl.tensor, height: tl.tensor) -> tl.tensor:
    """`height` for any that is outside the table, or past the last."""
    found = tl.load(ids + places, mask=places < count, other=-1)
    return tl.where((found >= 0) & (found < height), found, height).to(tl.int32)


@triton.jit
def lazy_row_loop(
    elements: tl.tuple,
    cells: tl.tuple,
    outputs: tl.tuple,
    cell_outputs: tl.tuple,
    numbers: tl.tuple,
    geometry: tl.tuple,
    functor: tl.constexpr,
    shape: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """`cell_outputs` is the sorted ids, their order, and any seed. An id's first place sums its rows, and steps."""
    await_turn(overlap)
    count, height, width, row_stride, column_stride = geometry
    ids, order = cell_outputs[0], cell_outputs[1]
    parts, block = (width + (shape.block - 1)) // shape.block, tl.program_id(0).to(tl.int64)
    place, start = block // parts, block % parts * shape.block
    row = tl.load(ids + place)
    if (row >= 0) & (row < height) & (tl.load(ids + place - 1, mask=place > 0, other=-1) != row):
        columns = start + tl.arange(0, shape.block)
        mask, values, offsets = columns < width, elements[0] + columns * column_stride, row * width + columns
        blocks, in_a_row = start // BLOCK + tl.arange(0, shape.block // BLOCK), (width + (BLOCK - 1)) // BLOCK
        scale_mask, scale_offsets = blocks < in_a_row, row * in_a_row + blocks
        inputs: tl.tuple = ()
        for i in tl.static_range(count_of(shape, "reads")):
            if number_of(shape, "reads", i) == DRAWN:
                seed = tl.load(cell_outputs[2]) + ((row + 1) << _ROW_SEED_SHIFT)
                inputs += (draw_run(seed, tl.load(cell_outputs[2] + 1), start, shape.block),)
            elif number_of(shape, "reads", i) == LANES:
                inputs += (lanes_in(mask, shape.block),)
            else:
                own = scale_offsets if has_scales(shape, "reads", i) else offsets
                inputs += (load_column(elements[i + 1] + own, mask, scale_mask, has_scales(shape, "reads", i)),)
        total = _wide(load(values + tl.load(order + place) * row_stride, mask))
        place += 1
        while tl.load(ids + place, mask=place < count, other=-1) == row:
            total += _wide(load(values + tl.load(order + place) * row_stride, mask))
            place += 1
        skip, results = functor((total,) + inputs + load_scalars(cells, numbers))  # noqa: RUF005  (Triton has no *)
        if not skip:
            for i in tl.static_range(len(outputs)):
                pointers = outputs[i] + (scale_offsets if has_scales(shape, "writes", i) else offsets)
                store_column(pointers, results[i], mask, scale_mask, has_scales(shape, "writes", i))


@triton.jit
def _wide(values: tl.tensor) -> tl.tensor:
    return values if values.dtype == tl.float64 else values.to(tl.float32)
