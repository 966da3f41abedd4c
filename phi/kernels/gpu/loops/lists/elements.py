"""The loop that runs any functor over the elements of all members.

The table grows with the members, and not with their elements. Each block tests its own member's alignment, so one
binary serves any mix of tensors.
"""

import triton
import triton.language as tl

from phi.kernels.gpu import loop_spec
from phi.kernels.gpu.loops.draws import draw_run
from phi.kernels.gpu.loops.lists.blocks import BLOCK, lanes_in, padded_rows
from phi.kernels.gpu.loops.lists.columns import (
    DRAWN,
    FIRST_BLOCKS,
    GUIDES,
    LANES,
    SIZES,
    WIDTHS,
    count_of,
    has_scales,
    load_column,
    number_of,
    pointer_type,
    store_column,
)
from phi.kernels.gpu.loops.lists.totals import joined, neutral_of, reduced
from phi.kernels.gpu.loops.overlap import await_turn

_PARTS = tl.constexpr(4)
_VECTOR_BYTES = tl.constexpr(loop_spec.VECTOR_BYTES)


@triton.jit
def element_loop(
    elements: tl.tuple,
    cells: tl.tuple,
    outputs: tl.tuple,
    cell_outputs: tl.tuple,
    numbers: tl.tuple,
    counts: tl.tuple,
    functor: tl.constexpr,
    shape: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """A block finds its member by a guide and a short bisection, which need no memory for each block."""
    await_turn(overlap)
    members, run_bits = counts
    block, first_blocks = tl.program_id(0), elements[0] + (shape.columns + FIRST_BLOCKS) * members
    guide = tl.load(elements[0] + (shape.columns + GUIDES) * members + (block >> run_bits))
    member, candidates = guide.to(tl.int32), (guide >> 32).to(tl.int32)
    while candidates > 1:
        half = candidates >> 1
        member += tl.where(tl.load(first_blocks + member + half).to(tl.int32) <= block, half, 0)
        candidates -= half
    entry = elements[0] + member
    start = (block - tl.load(first_blocks + member)) * shape.block
    left = tl.load(entry + (shape.columns + SIZES) * members) - start
    in_a_run = left
    if shape.has_scales:
        width = tl.load(entry + (shape.columns + WIDTHS) * members)
        in_a_run = tl.where(start + left < width + BLOCK, width - start, 0)

    all_bits = start * 0
    for i in tl.static_range(count_of(shape, "reads")):
        if number_of(shape, "reads", i) >= 0:
            all_bits |= tl.load(entry + number_of(shape, "reads", i) * members)
    for i in tl.static_range(count_of(shape, "writes")):
        all_bits |= tl.load(entry + number_of(shape, "writes", i) * members)
    slots, offsets = outputs[0] + member * shape.slots, tl.arange(0, shape.block)
    partials = outputs[0] + members * shape.slots + block.to(tl.int64) * count_of(shape, "maxima")
    if tl.load(entry + (shape.addresses - 1) * members) == 0:  # the member is left out
        for i in tl.static_range(count_of(shape, "maxima")):
            tl.store(partials + i, 0.0)
    elif (in_a_run >= shape.block) & (all_bits & (_VECTOR_BYTES - 1) == 0):
        # A mask of unknown length would split every 16-byte access, as an unknown alignment does.
        _keep(partials, _run_block(entry, members, slots, start, (start, offsets), None, None, functor, shape))
    elif shape.has_scales:
        _keep(partials, _run_padded_rows(entry, members, slots, start, left, width, functor, shape))
    else:
        mask = offsets < tl.minimum(left, shape.block).to(tl.int32)
        _keep(partials, _run_block(entry, members, slots, start, (start, offsets), mask, None, functor, shape))


@triton.jit
def _keep(partials: tl.tensor, totals: tl.tuple) -> None:
    for i in tl.static_range(1, len(totals)):
        tl.store(partials + (i - 1), totals[i])


@triton.jit
def _run_padded_rows(
    entry: tl.tensor,
    members: tl.tensor,
    slots: tl.tensor,
    start: tl.tensor,
    left: tl.tensor,
    width: tl.tensor,
    functor: tl.constexpr,
    shape: tl.constexpr,
) -> tl.tuple:
    """In parts, since an address for each element of a whole block would take the registers of the usual case."""
    totals: tl.tuple = (start,)
    stop = start + tl.minimum(left, shape.block)
    for i in tl.static_range(count_of(shape, "maxima")):
        totals += (tl.full((), neutral_of(shape, i), tl.float64),)
    while start < stop:
        places, mask, scale_mask = padded_rows(start, stop - start, width, shape.block // _PARTS)
        terms = _run_block(entry, members, slots, start, places, mask, scale_mask, functor, shape)
        new: tl.tuple = (start,)
        for i in tl.static_range(count_of(shape, "maxima")):
            new += (joined(totals[i + 1], terms[i + 1], number_of(shape, "maxima", i)),)
        start, totals = start + shape.block // _PARTS, new
    return totals


@triton.jit
def _run_block(
    entry: tl.tensor,
    members: tl.tensor,
    slots: tl.tensor,
    start: tl.tensor,
    places: tl.tuple,
    mask: tl.tensor,
    scale_mask: tl.tensor,
    functor: tl.constexpr,
    shape: tl.constexpr,
) -> tl.tuple:
    """`places` has the first element's offset, and each one's from there. Returns the reductions, from index 1 on."""
    count: tl.constexpr = places[1].shape[0]
    inputs: tl.tuple = ()
    for i in tl.static_range(count_of(shape, "reads")):
        if number_of(shape, "reads", i) == DRAWN:
            seed, offset = tl.load(slots).to(tl.int64, bitcast=True), tl.load(slots + 1).to(tl.int64, bitcast=True)
            inputs += (draw_run(seed, offset, start, count),)
        elif number_of(shape, "reads", i) == LANES:
            inputs += (lanes_in(mask, count),)
        else:
            pointers = _pointers(entry, members, start, places, mask is None, shape, "reads", i)
            inputs += (load_column(pointers, mask, scale_mask, has_scales(shape, "reads", i)),)
    for i in tl.static_range(count_of(shape, "slot_reads")):
        inputs += (tl.load(slots + number_of(shape, "slot_reads", i)),)
    targets: tl.tuple = ()  # before any store, after which the table would be read again
    for i in tl.static_range(count_of(shape, "writes")):
        targets += (_pointers(entry, members, start, places, mask is None, shape, "writes", i),)
    skip, results = functor(inputs)
    totals: tl.tuple = (start,)  # Triton cannot return an empty tuple
    for i in tl.static_range(count_of(shape, "maxima")):
        neutral = tl.full((count,), neutral_of(shape, i), results[i].dtype)
        terms = tl.where(True if mask is None else mask, results[i], neutral)
        totals += (reduced(terms, number_of(shape, "maxima", i)).to(tl.float64),)
    if not skip:
        for i in tl.static_range(count_of(shape, "writes")):
            store_column(targets[i], results[i], mask, scale_mask, has_scales(shape, "writes", i))
    return totals


@triton.jit
def _pointers(
    entry: tl.tensor,
    members: tl.tensor,
    start: tl.tensor,
    places: tl.tuple,
    aligned: tl.constexpr,
    shape: tl.constexpr,
    field: tl.constexpr,
    index: tl.constexpr,
) -> tl.tensor:
    first = tl.load(entry + number_of(shape, field, index) * members).to(pointer_type(shape, field, index))
    if has_scales(shape, field, index):
        pointers = first + start // BLOCK + tl.arange(0, places[1].shape[0] // BLOCK)
    else:
        if aligned:
            first = tl.multiple_of(first, _VECTOR_BYTES)
        pointers = first + places[0] + places[1]
    return pointers
