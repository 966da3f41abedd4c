"""Which of many views may share bytes, without trying every pair."""

from collections.abc import Container, Iterator, Mapping, Sequence

from phi.core.memory.footprint import Footprint

Views = Mapping[int, tuple[int, Footprint]]
"""Each one's address and footprint, by any number. None is empty."""


def suspects(views: Views, written: Container[int]) -> Iterator[tuple[int, int]]:
    """Each written view, with each other one that it cannot be shown to miss."""
    groups = [list(views)]
    while groups:
        group = groups.pop()
        if len(group) < 2 or not any(at in written for at in group):
            continue
        # Columns of one buffer interleave, but are apart once addresses are taken modulo the length of a row.
        periods = (0, *sorted(set(filter(None, views[group[0]][1].byte_strides)), reverse=True))
        if parts := next(filter(None, (_split(views, group, period) for period in periods)), None):
            groups += reversed(parts)
        else:
            yield from _pairs_that_meet(views, group, written)


def _split(views: Views, group: Sequence[int], period: int) -> list[list[int]] | None:
    """Into several parts whose ranges of addresses, modulo `period` unless that is 0, do not meet."""
    lowest = min(views[at][0] for at in group)
    ranges = []
    for at in group:
        start, footprint = views[at][0] - lowest, views[at][1]
        if period:
            start %= period
            footprint = footprint._replace(byte_strides=tuple(step % period for step in footprint.byte_strides))
        ranges.append((start, start + footprint.span, at))
    parts: list[list[int]] = []
    reach = 0
    for start, end, at in sorted(ranges):
        if start >= reach:
            parts.append([])
        parts[-1].append(at)
        reach = max(reach, end)
    wraps = 0 < period < reach
    return parts if len(parts) > 1 and not wraps else None


def _pairs_that_meet(views: Views, group: Sequence[int], written: Container[int]) -> Iterator[tuple[int, int]]:
    ends = {at: views[at][0] + views[at][1].span for at in group}
    open_ranges: dict[bool, list[int]] = {True: [], False: []}  # of the written views, and of the rest
    for start, position in sorted((views[at][0], at) for at in group):
        is_written = position in written
        for kind in (True, False) if is_written else (True,):
            open_ranges[kind] = [at for at in open_ranges[kind] if ends[at] > start]
            yield from ((at, position) if kind else (position, at) for at in open_ranges[kind])
        open_ranges[is_written].append(position)
