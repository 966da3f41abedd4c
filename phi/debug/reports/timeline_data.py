"""A trace's events, packed for the page's timeline."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from phi.debug.text import duration, short_path, size, visible
from phi.debug.torch_copies import TorchCopy
from phi.registry.observe.event import Event, Times

MAX_LANES = 32
# Calls of ever new shapes share no text. Past this many bytes of it, a call keeps only its name and its line.
MAX_DETAIL_BYTES = 1_000_000
_COPIES_PER_CALL = 6
_PARTS = (*Times._fields, "torch", None)  # None is a pause, in which another call runs

Fact = tuple[str, str]


class TimelineData:
    """Calls that differ only in their times share a kind, and kinds share their strings.

    A kind is its parts in order, and then the labels and values of its facts, as indices into `strings`.
    In a lane each call is its kind, the nanoseconds since the previous one began, and those of each part.
    """

    def __init__(self, start_ns: int, events: Sequence[Event], torch_copies: Sequence[TorchCopy]) -> None:
        self._strings: dict[str, int] = {}
        self._kinds: dict[tuple[tuple[int, ...], tuple[int, ...]], int] = {}
        self._facts: dict[Hashable, tuple[int, ...]] = {}
        self._lanes: dict[tuple[str, bool], list[int]] = {}
        self._latest_starts: dict[tuple[str, bool], int] = {}
        self._detail_bytes = 0
        self._origin = min((start_ns, *(event.laps[1] for event in events)))  # a call may begin before its trace
        for event in events:
            key = id(event.plan), event.caller, event.compiles, *event.aliases.items()
            if key not in self._facts:
                self._describe(key, event.op + "_" * event.inplace, event.caller, _call_facts(event))
            laps = list(event.laps)  # another thread may still add to them
            self._add((event.thread, False), key, laps[:-2:2], laps[1::2])
        for copy in torch_copies:
            copy_key = copy.op, copy.caller, copy.source, copy.target, copy.node, copy.site, copy.within
            if copy_key not in self._facts:
                self._describe(copy_key, f"torch's {copy.op}", copy.caller, _torch_copy_facts(copy))
            self._add((copy.thread, True), copy_key, ["torch"], [copy.start_ns, copy.end_ns])

    def fields(self) -> dict[str, Any]:
        threads = list(dict.fromkeys(thread for thread, _ in self._lanes))
        lanes = [
            {"name": visible(thread) + ": torch's copies" * by_torch, "calls": calls}
            for (thread, by_torch), calls in sorted(self._lanes.items(), key=lambda item: threads.index(item[0][0]))
        ]
        strings = list(map(visible, self._strings))
        return {"parts": _PARTS, "strings": strings, "kinds": list(self._kinds), "lanes": lanes}

    def _describe(self, key: Hashable, name: str, caller: str, details: Iterable[Fact]) -> None:
        if self._detail_bytes > MAX_DETAIL_BYTES:
            details = [("details", "left out, to keep the page small")]
        facts = [("name", name), ("called at", short_path(caller)), *details]
        texts = [text for fact in facts for text in fact]
        self._detail_bytes += sum(5 + len(text) * (text not in self._strings) for text in texts)
        self._facts[key] = tuple(self._strings.setdefault(text, len(self._strings)) for text in texts)

    def _add(self, lane: tuple[str, bool], key: Hashable, parts: Sequence[str | None], times: Sequence[int]) -> None:
        if lane not in self._lanes and len(self._lanes) >= MAX_LANES:
            lane = "(other threads)", lane[1]
        kind = self._kinds.setdefault((tuple(map(_PARTS.index, parts)), self._facts[key]), len(self._kinds))
        calls = self._lanes.setdefault(lane, [])
        calls += kind, times[0] - self._latest_starts.get(lane, self._origin)
        calls += (end - start for start, end in pairwise(times))
        self._latest_starts[lane] = times[0]


def _call_facts(event: Event) -> Iterator[Fact]:
    yield "kernel", event.kernel.name
    if event.fallback:
        yield "fallback", "a CPU kernel ran for a GPU call"
    transforms = event.plan.transforms
    for each in transforms[:_COPIES_PER_CALL]:
        yield "copied", f"{each.argument} ({each.kind}, {size(each.nbytes)}): {each.reason}"
    if len(transforms) > _COPIES_PER_CALL:
        yield "copied", f"and {len(transforms) - _COPIES_PER_CALL:,} more"
    if event.aliases:
        yield "aliases", "; ".join(f"{output} is a view of {source}" for output, source in event.aliases.items())
    for built in event.compiles:
        yield "compiled", f"{built.what}, in {duration(built.microseconds)}: {built.cause}"


def _torch_copy_facts(copy: TorchCopy) -> Iterator[Fact]:
    yield "copied", f"{copy.source.dtype} {copy.source.dims}, {size(copy.nbytes)}: {copy.reason}"
    if copy.module:
        yield "module", copy.module
