"""The many-tensor loops: any functor over the members of a table of addresses. See `gpu/lists/spec.py`."""

from typing import Any

import triton
import triton.language as tl

from phi.kernels.gpu import loop_spec
from phi.kernels.gpu.lists import spec as list_spec
from phi.kernels.gpu.loops.blocks import BLOCK, lanes_in, padded_rows
from phi.kernels.gpu.loops.columns import DRAWN, LANES, count_of, has_scales, load_column, number_of, store_column
from phi.kernels.gpu.loops.conversions import load, load_scalars, store
from phi.kernels.gpu.loops.draws import draw_run
from phi.kernels.gpu.loops.overlap import await_turn

_SIZES, _FIRST_BLOCKS = tl.constexpr(list_spec.SIZES), tl.constexpr(list_spec.FIRST_BLOCKS)
_WIDTHS, _GUIDES, _SEEDS = map(tl.constexpr, (list_spec.WIDTHS, list_spec.GUIDES, list_spec.SEEDS))
_PARTS = tl.constexpr(4)
_VECTOR_BYTES = tl.constexpr(loop_spec.VECTOR_BYTES)


@triton.constexpr_function
def _neutral(shape: list_spec.Members, index: int) -> float:
    return float("-inf") if shape.maxima[index] else 0.0


@triton.constexpr_function
def _pointer_type(shape: list_spec.Members, field: str, index: int) -> Any:
    return tl.pointer_type(getattr(tl, getattr(shape, field)[index].dtype))


@triton.jit
def member_loop(
    elements: tl.tuple,
    cells: tl.tuple,
    outputs: tl.tuple,
    cell_outputs: tl.tuple,
    numbers: tl.tuple,
    members: tl.int32,
    functor: tl.constexpr,
    shape: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """A thread for each member. `elements` is the table and a mailbox, and `outputs` the scratch memory.

    The last number has a bit for each column that is to be fetched from the mailbox.
    """
    await_turn(overlap)
    member = tl.program_id(0) * shape.block + tl.arange(0, shape.block)
    exists, entry, slots = member < members, elements[0] + member, outputs[0] + member * shape.slots
    scalars = load_scalars(cells, numbers)
    if shape.fetches:
        _fetch(entry, elements[1] + member, scalars[len(scalars) - 1].to(tl.int64), members, exists, shape.columns)
    exists = tl.load(entry + (shape.addresses - 1) * members, mask=exists, other=0) != 0  # or it is left out
    inputs: tl.tuple = ()
    for i in tl.static_range(count_of(shape, "reads")):
        address = tl.load(entry + number_of(shape, "reads", i) * members, mask=exists, other=0)
        if number_of(shape, "reads", i) < shape.addresses:
            inputs += (load(address.to(_pointer_type(shape, "reads", i)), exists),)
        else:
            inputs += (address.to(tl.float64, bitcast=True),)
    for i in tl.static_range(count_of(shape, "slot_reads")):
        inputs += (tl.load(slots + number_of(shape, "slot_reads", i), mask=exists),)
    if count_of(shape, "writes") + count_of(shape, "slot_writes") > 0:
        _, results = functor(inputs + scalars)
    for i in tl.static_range(count_of(shape, "writes")):
        address = tl.load(entry + number_of(shape, "writes", i) * members, mask=exists, other=0)
        store(address.to(_pointer_type(shape, "writes", i)), results[i], exists)
    for i in tl.static_range(count_of(shape, "slot_writes")):
        value = results[count_of(shape, "writes") + i].to(tl.float64)
        if shape.drawn and number_of(shape, "slot_writes", i) == 1:
            value = value.to(tl.int64).to(tl.float64, bitcast=True)
            seed = tl.load(entry + (shape.columns + _SEEDS) * members, mask=exists)
            tl.store(slots, seed.to(tl.float64, bitcast=True), mask=exists)
        tl.store(slots + number_of(shape, "slot_writes", i), value, mask=exists)


@triton.jit
def _fetch(
    entry: tl.tensor,
    mailbox: tl.tensor,
    mailed: tl.tensor,
    members: tl.tensor,
    exists: tl.tensor,
    columns: tl.constexpr,
) -> None:
    """All loads go first, since each takes microseconds."""
    masks: tl.tuple = ()
    sources: tl.tuple = ()
    values: tl.tuple = ()
    for i in tl.static_range(columns):
        bit = ((mailed >> i) & 1).to(tl.int32)
        masks += (tl.where(bit != 0, exists, False),)
        sources += (mailbox,)
        values += (tl.load(mailbox, mask=masks[i], volatile=True),)
        mailbox += bit * members
    for i in tl.static_range(columns):
        tl.store(entry + i * members, values[i], mask=masks[i])
        tl.store(sources[i], -1, mask=masks[i])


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
    block, first_blocks = tl.program_id(0), elements[0] + (shape.columns + _FIRST_BLOCKS) * members
    guide = tl.load(elements[0] + (shape.columns + _GUIDES) * members + (block >> run_bits))
    member, candidates = guide.to(tl.int32), (guide >> 32).to(tl.int32)
    while candidates > 1:
        half = candidates >> 1
        member += tl.where(tl.load(first_blocks + member + half).to(tl.int32) <= block, half, 0)
        candidates -= half
    entry = elements[0] + member
    start = (block - tl.load(first_blocks + member)) * shape.block
    left = tl.load(entry + (shape.columns + _SIZES) * members) - start
    in_a_run = left
    if shape.has_scales:
        width = tl.load(entry + (shape.columns + _WIDTHS) * members)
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
def member_total_loop(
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
    await_turn(overlap)
    member, members, blocks = tl.program_id(0), counts[0], counts[1]
    first_block = elements[0] + (shape.columns + _FIRST_BLOCKS) * members + member
    stop = tl.load(first_block + 1, mask=member + 1 < members, other=blocks)
    partials, lanes = outputs[0] + members * shape.slots, tl.arange(0, shape.block)
    for i in tl.static_range(count_of(shape, "maxima")):
        start, totals = tl.load(first_block), tl.full((shape.block,), _neutral(shape, i), tl.float64)
        while start < stop:
            at = partials + (start + lanes) * count_of(shape, "maxima") + i
            terms = tl.load(at, mask=start + lanes < stop, other=_neutral(shape, i))
            totals = _joined(totals, terms, number_of(shape, "maxima", i))
            start += shape.block
        slot = outputs[0] + member * shape.slots + number_of(shape, "slot_writes", i)
        tl.store(slot, _reduced(totals, number_of(shape, "maxima", i)))


@triton.jit
def _joined(totals: tl.tensor, terms: tl.tensor, is_maximum: tl.constexpr) -> tl.tensor:
    return tl.where((totals > terms) | (totals != totals), totals, terms) if is_maximum else totals + terms


@triton.jit
def _reduced(terms: tl.tensor, is_maximum: tl.constexpr) -> tl.tensor:
    """Triton's own maximum drops a NaN."""
    return tl.max(terms) + tl.sum(tl.where(terms != terms, terms, 0)) if is_maximum else tl.sum(terms)


@triton.jit
def total_loop(
    elements: tl.tuple,
    cells: tl.tuple,
    outputs: tl.tuple,
    cell_outputs: tl.tuple,
    numbers: tl.tuple,
    count: tl.int32,
    functor: tl.constexpr,
    shape: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    await_turn(overlap)
    start, lanes, totals = count * 0, tl.arange(0, shape.block), tl.full((shape.block,), 0, tl.float64)
    while start < count:
        totals += tl.load(elements[0] + start + lanes, mask=start + lanes < count, other=0)
        start += shape.block
    _, results = functor((tl.sum(totals),))
    store(outputs[0], results[0], None)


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
        totals += (tl.full((), _neutral(shape, i), tl.float64),)
    while start < stop:
        places, mask, scale_mask = padded_rows(start, stop - start, width, shape.block // _PARTS)
        terms = _run_block(entry, members, slots, start, places, mask, scale_mask, functor, shape)
        joined: tl.tuple = (start,)
        for i in tl.static_range(count_of(shape, "maxima")):
            joined += (_joined(totals[i + 1], terms[i + 1], number_of(shape, "maxima", i)),)
        start, totals = start + shape.block // _PARTS, joined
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
        neutral = tl.full((count,), _neutral(shape, i), results[i].dtype)
        terms = tl.where(True if mask is None else mask, results[i], neutral)
        totals += (_reduced(terms, number_of(shape, "maxima", i)).to(tl.float64),)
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
    first = tl.load(entry + number_of(shape, field, index) * members).to(_pointer_type(shape, field, index))
    if has_scales(shape, field, index):
        pointers = first + start // BLOCK + tl.arange(0, places[1].shape[0] // BLOCK)
    else:
        if aligned:
            first = tl.multiple_of(first, _VECTOR_BYTES)
        pointers = first + places[0] + places[1]
    return pointers
