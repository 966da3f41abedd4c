"""The flat loop: any functor over tensors that lie in memory in the same order, with no gaps."""

from phi.kernels.cpu.jit.arithmetic.expression import Expr, counting, select
from phi.kernels.cpu.jit.team import ELEMENTS, Team
from phi.kernels.cpu.jit.vector_step import VectorStep, prefetch_distance
from phi.kernels.cpu.loop_spec import LoopSpec, Memory

_SKEW = 512  # elements, which keep two interleaved runs out of each other's cache sets


def flat_loop(spec: LoopSpec, bases: dict[Memory, Expr], step: VectorStep, team: Team) -> None:
    with team.chunks(ELEMENTS) as (start, stop, end_of_share):
        walk(spec, bases, step, start, stop, end_of_share)  # what lies past its share is another thread's


def walk(spec: LoopSpec, bases: dict[Memory, Expr], step: VectorStep, start: Expr, stop: Expr, horizon: Expr) -> None:
    """Nothing past `horizon` is prefetched."""
    ahead = prefetch_distance(bases)
    tail = stop - ((stop - start) & (step.lanes - 1))
    last_vector = horizon - step.lanes
    with counting(start, tail, step.lanes) as index:
        if spec.interleave:
            index = _interleaved(index, start, tail, step.lanes)
        if spec.prefetch:
            step.prefetch(bases, (index + ahead).intrinsic("smin", last_vector))
        step.emit(bases, index)
    with start.builder.if_then((tail < stop).value, likely=False):
        step.emit(bases, tail, step.first_lanes(stop - tail))


def _interleaved(index: Expr, start: Expr, stop: Expr, lanes: int) -> Expr:
    """Reorder the vectors from `start` to `stop`: those of two equal runs in turns, and then the few that are left.

    On a Xeon a plain loop is up to three times slower on 4 MiB tensors that lie 64 or 128 bytes apart. Most likely a
    load waits for a store whose address agrees in its low bits. A Zen 3 has no such stall, and loses about 5% by taking
    turns.
    """
    run = (((((stop - start) >> 1) + _SKEW) & (-2 * _SKEW)) - _SKEW).intrinsic("smax", 0)
    done = index - start
    in_turns = start + select((done & lanes) == 0, 0, run) + ((done >> 1) & -lanes)
    return select(done < run + run, in_turns, index)
