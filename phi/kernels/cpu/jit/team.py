"""Share a range of elements or tasks among OpenMP's threads."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from phi.kernels.cpu.jit.arithmetic.expression import (
    I32,
    I64,
    VOID,
    Expr,
    Term,
    call,
    constant,
    counting,
    define,
    select,
    stack_memory,
)

CHUNK = 1 << 16
# A thread that is done takes chunks of others' shares, unless each is so small that it stays in its own core's cache.
HELP_FROM = 1 << 18
_CURSOR_BYTES = 128  # a pair of cache lines
_OWN_VALUES = 5  # that `chunks` carries


class Grain(NamedTuple):
    share_multiple: int
    smallest_share: int
    chunk: Term
    help_from: int


# Shares start at multiples of 64 elements, so that no two threads write one cache line of an aligned tensor.
ELEMENTS = Grain(64, 1 << 10, CHUNK, HELP_FROM)


class Chunk(NamedTuple):
    start: Expr
    stop: Expr
    end_of_share: Expr


class Team:
    """Writes a second function, which every thread runs, and carries values from the caller's function into it.

    Each thread starts on an equal share, in order, as in torch's own loops: so it works on the memory that is near it.
    """

    def __init__(self, header: Mapping[str, Expr], capacity: int) -> None:
        """`capacity` bounds the number of values that will be carried."""
        self._header = header
        self._caller = header["threads"].builder
        size = 8 * (capacity + _OWN_VALUES)
        self._offsets = list(range(0, size, 8))
        self._outside = stack_memory(self._caller, size)
        self._inside = define(self._caller.module, "thread")
        self.builder = self._inside.builder
        self.builder.function.linkage = "internal"

    def carry(self, scalar: Expr) -> Expr:
        """The caller's value, as a thread sees it."""
        offset = self._offsets.pop(0)
        self._outside.at(offset).store(scalar)
        return self._inside.at(offset).load(scalar.type)

    @contextmanager
    def chunks(self, grain: Grain) -> Iterator[Chunk]:
        """Generate a loop over the chunks that fall to a thread."""
        builder, header = self.builder, self._header
        helping = header["units"] >= header["threads"] * grain.help_from
        shared_cursors = self.carry(_zeroed_cursors(select(helping, header["threads"], 0)))
        helping, units = self.carry(helping), self.carry(header["units"])
        own_cursor = _zeroed_cursors(units.like(1))
        me, size = self._ask_openmp("omp_get_thread_num", 0), self._ask_openmp("omp_get_num_threads", 1)
        share = ((units + size - 1) // size + (grain.share_multiple - 1)) & -grain.share_multiple
        share, chunk = share.intrinsic("smax", grain.smallest_share), units.like(grain.chunk)

        with counting(units.like(0), select(helping, size, 1)) as turn:
            owner = (me + turn) % size
            cursor = select(helping, shared_cursors.at(owner * _CURSOR_BYTES), own_cursor)
            first = owner * share
            end = (first + share).intrinsic("smin", units)
            claim, run, done = (builder.append_basic_block() for _ in range(3))
            builder.branch(claim)
            builder.position_at_end(claim)
            start = first + Expr(builder, builder.atomic_rmw("add", cursor.value, chunk.value, "monotonic"))
            builder.cbranch((start < end).value, run, done)
            builder.position_at_end(run)
            yield Chunk(start, (start + chunk).intrinsic("smin", end), end)
            builder.branch(claim)
            builder.position_at_end(done)

    def run(self) -> None:
        """End the threads' function, and have the caller run it."""
        self.builder.ret_void()
        caller, function, threads = self._caller, self.builder.function, self._header["threads"]
        with caller.if_else((threads == 1).value) as (alone, together):
            with alone:
                caller.call(function, [self._outside.value])
            with together:
                arguments = Expr(caller, function), self._outside, threads.to("trunc", I32), constant(caller, I32, 0)
                call(caller, self._header["GOMP_parallel"], VOID, *arguments)

    def _ask_openmp(self, function: str, if_alone: int) -> Expr:
        """The runtime may grant fewer threads than the caller wants, so a thread asks it."""
        address = self.carry(select(self._header["threads"] == 1, 0, self._header[function]))
        answer = stack_memory(self.builder, 4)
        answer.store(constant(self.builder, I32, if_alone))
        with self.builder.if_then((address != 0).value):
            answer.store(call(self.builder, address, I32))
        return answer.load(I32).to("sext", I64)


def _zeroed_cursors(count: Expr) -> Expr:
    """A cursor counts the units of one share that have been claimed."""
    cursors = stack_memory(count.builder, count * _CURSOR_BYTES)
    with counting(count.like(0), count) as index:
        cursors.at(index * _CURSOR_BYTES).store(count.like(0))
    return cursors
