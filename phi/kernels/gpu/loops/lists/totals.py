"""The loops that reduce the blocks' partial results."""

import triton
import triton.language as tl

from phi.kernels.gpu.lists import spec as list_spec
from phi.kernels.gpu.loops.conversions import store
from phi.kernels.gpu.loops.lists.columns import (
    FIRST_BLOCKS,
    count_of,
    number_of,
)
from phi.kernels.gpu.loops.overlap import await_turn


@triton.constexpr_function
def neutral_of(shape: list_spec.Members, index: int) -> float:
    return float("-inf") if shape.maxima[index] else 0.0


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
    first_block = elements[0] + (shape.columns + FIRST_BLOCKS) * members + member
    stop = tl.load(first_block + 1, mask=member + 1 < members, other=blocks)
    partials, lanes = outputs[0] + members * shape.slots, tl.arange(0, shape.block)
    for i in tl.static_range(count_of(shape, "maxima")):
        start, totals = tl.load(first_block), tl.full((shape.block,), neutral_of(shape, i), tl.float64)
        while start < stop:
            at = partials + (start + lanes) * count_of(shape, "maxima") + i
            terms = tl.load(at, mask=start + lanes < stop, other=neutral_of(shape, i))
            totals = joined(totals, terms, number_of(shape, "maxima", i))
            start += shape.block
        slot = outputs[0] + member * shape.slots + number_of(shape, "slot_writes", i)
        tl.store(slot, reduced(totals, number_of(shape, "maxima", i)))


@triton.jit
def joined(totals: tl.tensor, terms: tl.tensor, is_maximum: tl.constexpr) -> tl.tensor:
    return tl.where((totals > terms) | (totals != totals), totals, terms) if is_maximum else totals + terms


@triton.jit
def reduced(terms: tl.tensor, is_maximum: tl.constexpr) -> tl.tensor:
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
