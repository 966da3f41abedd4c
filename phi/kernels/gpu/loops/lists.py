"""The many-tensor loops: any functor over the members of a table of addresses. See `gpu/lists/spec.py`."""

from typing import Any

import triton
import triton.language as tl

from phi.kernels.gpu import loop_spec
from phi.kernels.gpu.lists import spec as list_spec
from phi.kernels.gpu.loops.conversions import load, load_scalars, store
from phi.kernels.gpu.loops.draws import draw_run
from phi.kernels.gpu.loops.overlap import await_turn

_SIZES, _FIRST_BLOCKS = tl.constexpr(list_spec.SIZES), tl.constexpr(list_spec.FIRST_BLOCKS)
_SEEDS, _DRAWN = tl.constexpr(list_spec.SEEDS), tl.constexpr(list_spec.DRAWN)
_VECTOR_BYTES = tl.constexpr(loop_spec.VECTOR_BYTES)


@triton.constexpr_function
def _count(shape: list_spec.Members, field: str) -> int:
    return len(getattr(shape, field))


@triton.constexpr_function
def _number(shape: list_spec.Members, field: str, index: int) -> Any:
    """Of a column or a slot."""
    found = getattr(shape, field)[index]
    return getattr(found, "number", found)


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
    for i in tl.static_range(_count(shape, "reads")):
        address = tl.load(entry + _number(shape, "reads", i) * members, mask=exists, other=0)
        if _number(shape, "reads", i) < shape.addresses:
            inputs += (load(address.to(_pointer_type(shape, "reads", i)), exists),)
        else:
            inputs += (address.to(tl.float64, bitcast=True),)
    for i in tl.static_range(_count(shape, "slot_reads")):
        inputs += (tl.load(slots + _number(shape, "slot_reads", i), mask=exists),)
    if _count(shape, "writes") + _count(shape, "slot_writes") > 0:
        _, results = functor(inputs + scalars)
    for i in tl.static_range(_count(shape, "writes")):
        address = tl.load(entry + _number(shape, "writes", i) * members, mask=exists, other=0)
        store(address.to(_pointer_type(shape, "writes", i)), results[i], exists)
    for i in tl.static_range(_count(shape, "slot_writes")):
        value = results[_count(shape, "writes") + i].to(tl.float64)
        if shape.drawn and _number(shape, "slot_writes", i) == 1:
            value = value.to(tl.int64).to(tl.float64, bitcast=True)
            seed = tl.load(entry + (shape.columns + _SEEDS) * members, mask=exists)
            tl.store(slots, seed.to(tl.float64, bitcast=True), mask=exists)
        tl.store(slots + _number(shape, "slot_writes", i), value, mask=exists)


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
    members: tl.int32,
    functor: tl.constexpr,
    shape: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """A block finds its member by bisection, which needs no memory for each block, and so no set-up on the GPU."""
    await_turn(overlap)
    block, first_blocks = tl.program_id(0), elements[0] + (shape.columns + _FIRST_BLOCKS) * members
    member, candidates = members * 0, members
    while candidates > 1:
        half = candidates >> 1
        member += tl.where(tl.load(first_blocks + member + half).to(tl.int32) <= block, half, 0)
        candidates -= half
    entry = elements[0] + member
    start = (block - tl.load(first_blocks + member)) * shape.block
    left = tl.load(entry + (shape.columns + _SIZES) * members) - start

    all_bits = start * 0
    for i in tl.static_range(_count(shape, "reads")):
        if _number(shape, "reads", i) != _DRAWN:
            all_bits |= tl.load(entry + _number(shape, "reads", i) * members)
    for i in tl.static_range(_count(shape, "writes")):
        all_bits |= tl.load(entry + _number(shape, "writes", i) * members)
    slots = outputs[0] + member * shape.slots
    partials = outputs[0] + members * shape.slots + block.to(tl.int64) * _count(shape, "maxima")
    if tl.load(entry + (shape.addresses - 1) * members) == 0:  # the member is left out
        for i in tl.static_range(_count(shape, "maxima")):
            tl.store(partials + i, 0.0)
    elif (left >= shape.block) & (all_bits & (_VECTOR_BYTES - 1) == 0):
        # A mask of unknown length would split every 16-byte access, as an unknown alignment does.
        _run_block(entry, members, slots, partials, start, None, functor, shape)
    else:
        mask = tl.arange(0, shape.block) < tl.minimum(left, shape.block).to(tl.int32)
        _run_block(entry, members, slots, partials, start, mask, functor, shape)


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
    for i in tl.static_range(_count(shape, "maxima")):
        start, totals = tl.load(first_block), tl.full((shape.block,), _neutral(shape, i), tl.float64)
        while start < stop:
            at = partials + (start + lanes) * _count(shape, "maxima") + i
            terms = tl.load(at, mask=start + lanes < stop, other=_neutral(shape, i))
            if _number(shape, "maxima", i):
                totals = tl.where((totals > terms) | (totals != totals), totals, terms)
            else:
                totals += terms
            start += shape.block
        slot = outputs[0] + member * shape.slots + _number(shape, "slot_writes", i)
        tl.store(slot, _reduced(totals, _number(shape, "maxima", i)))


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
def _run_block(
    entry: tl.tensor,
    members: tl.tensor,
    slots: tl.tensor,
    partials: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor,
    functor: tl.constexpr,
    shape: tl.constexpr,
) -> None:
    inputs: tl.tuple = ()
    for i in tl.static_range(_count(shape, "reads")):
        if _number(shape, "reads", i) == _DRAWN:
            seed, offset = tl.load(slots).to(tl.int64, bitcast=True), tl.load(slots + 1).to(tl.int64, bitcast=True)
            inputs += (draw_run(seed, offset, start, shape.block),)
        else:
            inputs += (load(_pointers(entry, members, start, mask is None, shape, "reads", i), mask),)
    for i in tl.static_range(_count(shape, "slot_reads")):
        inputs += (tl.load(slots + _number(shape, "slot_reads", i)),)
    targets: tl.tuple = ()  # before any store, after which the table would be read again
    for i in tl.static_range(_count(shape, "writes")):
        targets += (_pointers(entry, members, start, mask is None, shape, "writes", i),)
    skip, results = functor(inputs)
    for i in tl.static_range(_count(shape, "maxima")):
        neutral = tl.full((shape.block,), _neutral(shape, i), results[i].dtype)
        terms = tl.where(True if mask is None else mask, results[i], neutral)
        tl.store(partials + i, _reduced(terms, _number(shape, "maxima", i)).to(tl.float64))
    if not skip:
        for i in tl.static_range(_count(shape, "writes")):
            store(targets[i], results[i], mask)


@triton.jit
def _pointers(
    entry: tl.tensor,
    members: tl.tensor,
    start: tl.tensor,
    aligned: tl.constexpr,
    shape: tl.constexpr,
    field: tl.constexpr,
    index: tl.constexpr,
) -> tl.tensor:
    first = tl.load(entry + _number(shape, field, index) * members).to(_pointer_type(shape, field, index))
    if aligned:
        first = tl.multiple_of(first, _VECTOR_BYTES)
    return first + start + tl.arange(0, shape.block)
