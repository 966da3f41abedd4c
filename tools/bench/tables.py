"""Races as Markdown tables: in full, or condensed to phi's speed against each peer."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from tools.bench.results import Race, Results
from tools.markdown import table

COPY = "plain cop"
_UNITS = {"µs": (1, 1), "ms": (1e-3, 1), "s": (1e-6, 1), "GiB": (1, 2), "bytes": (1, 3)}  # a factor, and the decimals


class Row(NamedTuple):
    """Patterns for the full names of races, and for phi's contestants in them."""

    races: str
    ours: str = "phi"

    def speeds(self, results: Results, peer: str) -> list[float]:
        """In each race, against the fastest contestant that matches."""
        found = []
        for race in results.matching(self.races):
            if times := [each.median for each in race.timings if re.match(peer, each.name)]:
                found += [min(times) / each.median for each in race.timings if re.match(self.ours, each.name)]
        return found


def against_peers(results: Results, corner: str, peers: Mapping[str, str], rows: Mapping[str, Row]) -> str:
    """`peers` has a pattern for each column. A cell is the range over the row's races."""
    lines = [[label, *(_speed(row.speeds(results, x), x) for x in peers.values())] for label, row in rows.items()]
    if missing := [label for label, *cells in lines if not any(cells)]:
        raise LookupError(f"the run on {results.machine} has no race for {missing}")
    return table((corner, *peers), lines)


def _speed(speeds: Sequence[float], peer: str) -> str:
    if not speeds:
        return ""
    spelled = (f"{x:.0%}" if peer == COPY else f"{x:.{1 if x >= 2 else 2}f}x" for x in (min(speeds), max(speeds)))
    text = " to ".join(dict.fromkeys(spelled))
    return f"**{text}**" if peer != COPY and min(speeds) < 0.995 else text


def side_by_side(results: Results, corner: str, *patterns: str) -> str:
    """Each contestant's own figures. Races of one title share a row, as a step's time and its memory do."""
    cells: dict[str, dict[str, list[str]]] = {}
    for race in (race for pattern in patterns for race in results.matching(pattern)):
        scale, digits = _UNITS[unit := race.unit or "µs"]
        for each in race.timings:
            figure = f"{scale * each.median:,.{0 if unit == 'ms' else min(digits, 1)}f} {unit}"
            cells.setdefault(race.title, {}).setdefault(each.name, []).append(figure)
    names = list(dict.fromkeys(name for row in cells.values() for name in row))
    return table(
        (corner, *names), ([title, *(", ".join(row.get(x, ())) for x in names)] for title, row in cells.items())
    )


def in_full(results: Results) -> str:
    sections = [f"## {results.machine}\n\n{results.software}."]
    for name, races in groupby(results.races, lambda race: race.table):
        if name is None:
            sections += [f"### {race.title}\n\n{_race_table(race)}" for race in races]
        else:
            sections.append(f"### {name}\n\n{_row_for_each(list(races))}")
    if results.facts:
        rows = [(fact.name, fact.value) for fact in results.facts]
        sections.append(f"### Other measurements\n\n{table(('what', 'measured'), rows)}")
    return "\n\n".join(sections)


def _race_table(race: Race) -> str:
    yardstick = race.timings[0].median
    rows = [[each.name, f"{each.median:,.1f}", f"{each.low:,.1f} to {each.high:,.1f}"] for each in race.timings]
    header = ["", "median µs", "10th to 90th percentile"]
    header += ["time against the first"] if race.bytes_moved is None else ["GB/s", "share of copy"]
    for row, each in zip(rows, race.timings, strict=True):
        if race.bytes_moved is None:
            row.append(f"{each.median / yardstick:.2f}x")
        else:
            row += [f"{race.bytes_moved / each.median / 1e3:,.0f}", f"{yardstick / each.median:.1%}"]
    return table(header, rows)


def _row_for_each(races: Sequence[Race]) -> str:
    """Medians, and how many times each is less than the first."""
    (scale, digits), rows = _UNITS[unit := races[0].unit or "µs"], []
    for race in races:
        first, *others = (scale * each.median for each in race.timings)
        cells = (f"{each:,.{digits}f} ({first / each:.2f}x)" for each in others)
        rows.append([race.title, f"{first:,.{digits}f}", *cells])
    return table(["", *(f"{each.name}, {unit}" for each in races[0].timings)], rows)
