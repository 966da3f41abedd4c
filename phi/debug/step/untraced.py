"""A step as it would have gone without the trace, which slows the host and so makes the GPU wait."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import NamedTuple

from phi.debug.step.gpu_profile import Kernel, Wait
from phi.debug.step.window import Window, Work

_BETWEEN_KERNELS, _LAUNCH_LATENCY = 1_000, 5_000  # nanoseconds
_CLOCKS_DIFFER_BY = _LONGEST_OWN = 100_000
# Fitted to untraced steps of Llama and Qwen3: the unmarked time as a multiple of the marked, and how much of it an op
# takes beside the span that follows. On a GPU the profiler adds its own, within the launches.
_ON_A_CPU, _ON_A_GPU = (0.7, 0.3), (0.88, 1.0)
_NEAR_A_MARK, _MOST_CUT = 3, 0.9  # in typical spans of the trace's own; and a share


class HostClock:
    """It stands still while the trace is at work, and runs slow through the short spans in between.

    A trace also costs time that it cannot mark: each op's way into Python and back, and the caches that it empties. On
    models of many shapes that is a steady multiple of the time that it does mark, and it falls near the marks.
    """

    def __init__(self, window: Window) -> None:
        marks = sorted(zip(window.marks[::2], window.marks[1::2], strict=True), key=itemgetter(0))
        self._starts: list[int] = [start for start, _ in marks]
        self._works: list[Work | None] = [work for _, work in marks]
        spans = list(zip(self._works, (end - start for start, end in pairwise(self._starts)), strict=False))
        own = [min(length, _LONGEST_OWN) for work, length in spans if work is None]
        self._near = _NEAR_A_MARK * sum(own) / max(len(own), 1)
        multiple, self._of_an_op = _ON_A_GPU if window.uses_the_gpu else _ON_A_CPU
        exposed = sum(self._exposed(work, length) for work, length in spans if work)
        self._cut = min(multiple * sum(own) / (exposed or 1), _MOST_CUT)
        self._lengths = [self._untraced(work, length) if work else 0 for work, length in spans]
        self._elapsed = list(accumulate(self._lengths, initial=0))
        self.start, self.end, self.total = self._starts[0], self._starts[-1], self._elapsed[-1]

    def spans(self) -> Iterator[tuple[Work, int]]:
        return ((work, length) for work, length in zip(self._works, self._lengths, strict=False) if work)

    def at(self, moment: int) -> tuple[Work | None, int]:
        """What the host was doing then, and the time on this clock."""
        index = bisect_right(self._starts, moment) - 1
        start, work = self._starts[index], self._works[index]
        if work is not None:
            return work, self._elapsed[index] + self._untraced(work, moment - start)
        # The profiler's clock may be a little off, and the trace itself launches nothing.
        is_late = index + 1 < len(self._starts) and self._starts[index + 1] - moment < moment - start
        return self._works[index + 1 if is_late else index - 1], self._elapsed[index]

    def _exposed(self, work: Work, length: int) -> float:
        return min(length, self._near * (self._of_an_op if work.part else 1))

    def _untraced(self, work: Work, length: int) -> int:
        return length - int(self._cut * self._exposed(work, length))


class Busy(NamedTuple):
    work: Work | None
    kernel: str
    nanoseconds: int  # without those in which an earlier kernel ran too


class Stall(NamedTuple):
    work: Work | None
    waited: int  # by the host
    idle: int  # of the GPU, until its next kernel


class Replayed(NamedTuple):
    nanoseconds: int
    busy: list[Busy]
    stalls: list[Stall]


_Event = tuple[int, Kernel | Wait, int, int]
"""When the host began it; and of a kernel its own length, and the GPU's gap before it."""


def replay(clock: HostClock, kernels: Sequence[Kernel], waits: Sequence[Wait], repeats: bool) -> Replayed:
    """Each kernel takes as long as it did. It starts once the GPU is free and the untraced host has launched it.

    A step that `repeats` begins while the GPU still has work from the step before.
    """
    events: list[_Event] = [(each.start, each, 0, 0) for each in waits]
    reached = 0
    for kernel in sorted(kernels, key=lambda each: each.start):
        gap = max(kernel.start - reached, 0)
        was_queued = kernel.launched + _LAUNCH_LATENCY < reached
        length = max(kernel.end - max(kernel.start, reached), 0)
        events.append((kernel.launched, kernel, length, gap if was_queued else min(gap, _BETWEEN_KERNELS)))
        reached = max(reached, kernel.end)
    events = sorted((each for each in events if clock.start <= each[0] < clock.end), key=itemgetter(0))
    replayed, backlog = _run(clock, events, 0)
    return _run(clock, events, backlog)[0] if repeats else replayed


def _run(clock: HostClock, events: Sequence[_Event], backlog: int) -> tuple[Replayed, int]:
    """Also how long the GPU goes on once the host is done."""
    busy, stalls = list[Busy](), list[Stall]()
    gpu_is_free, has_just_waited = backlog, False
    delay = really_free = 0  # `delay` is what the waits add to the host's clock
    for moment, event, length, gap in events:
        work, host = clock.at(moment)
        if isinstance(event, Kernel):
            start = max(gpu_is_free + gap, host + delay + _LAUNCH_LATENCY)
            if has_just_waited:
                stalls[-1] = stalls[-1]._replace(idle=start - gpu_is_free)
            gpu_is_free, really_free, has_just_waited = start + length, max(really_free, event.end), False
            busy.append(Busy(work, event.name, length))
        elif really_free <= event.end + _CLOCKS_DIFFER_BY:  # or it waited for only a part of the queue
            waited = max(gpu_is_free - host - delay, 0) + min(event.end - event.start, _LAUNCH_LATENCY)
            delay += waited - (clock.at(min(event.end, clock.end))[1] - host)
            stalls.append(Stall(work, waited, 0))
            has_just_waited = True
    end = max(gpu_is_free, host_is_done := clock.total + delay)
    return Replayed(end - backlog, busy, stalls), end - host_is_done
