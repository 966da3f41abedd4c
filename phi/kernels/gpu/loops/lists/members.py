"""The loop that works out each member's scalars."""

import triton
import triton.language as tl

from phi.kernels.gpu.loops.conversions import load, load_scalars, store
from phi.kernels.gpu.loops.lists.columns import (
    SEEDS,
    count_of,
    number_of,
    pointer_type,
)
from phi.kernels.gpu.loops.overlap import await_turn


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
            inputs += (load(address.to(pointer_type(shape, "reads", i)), exists),)
        else:
            inputs += (address.to(tl.float64, bitcast=True),)
    for i in tl.static_range(count_of(shape, "slot_reads")):
        inputs += (tl.load(slots + number_of(shape, "slot_reads", i), mask=exists),)
    if count_of(shape, "writes") + count_of(shape, "slot_writes") > 0:
        _, results = functor(inputs + scalars)
    for i in tl.static_range(count_of(shape, "writes")):
        address = tl.load(entry + number_of(shape, "writes", i) * members, mask=exists, other=0)
        store(address.to(pointer_type(shape, "writes", i)), results[i], exists)
    for i in tl.static_range(count_of(shape, "slot_writes")):
        value = results[count_of(shape, "writes") + i].to(tl.float64)
        if shape.drawn and number_of(shape, "slot_writes", i) == 1:
            value = value.to(tl.int64).to(tl.float64, bitcast=True)
            seed = tl.load(entry + (shape.columns + SEEDS) * members, mask=exists)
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
