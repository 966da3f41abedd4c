"""What a sweep found."""

import os

from pydantic import BaseModel

from phi.core.support.grouping import grouped
from phi.debug.text import Printable, columns, duration
from phi.testing.timer.bench_report import Benchmark
from phi.testing.timer.timing import Timing

_SIZES_ABREAST = 5


class Sweep(Printable, BaseModel):
    """What `sweep` measured. It prints as a table.

    `results` has a `Benchmark` for each size, the smallest first. `not_timed` says why no kernel took a size.
    """

    name: str  # of what varies
    results: dict[int, Benchmark]
    not_timed: dict[int, str]  # the sizes that no kernel took, and why

    def title(self) -> str:
        return self.results[max(self.results)].title()

    def series(self) -> dict[str, dict[int, Timing]]:
        """For each contestant, its timing at each size that it took. They are in the order of the largest size."""
        found: dict[str, dict[int, Timing]] = {}
        for size in sorted(self.results, reverse=True):
            for timing in self.results[size].contestants():
                found[timing.name] = {size: timing, **found.get(timing.name, {})}
        return found

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw time and bandwidth against the size, into a .png, .svg or .pdf file. It needs matplotlib."""
        from phi.testing.timer.plot import save_plot  # which imports this module

        save_plot(self, path)

    def text(self) -> str:
        sizes, series = list(self.results), self.series()
        lines = [f"{self.title()}: the median, and its share of the copy's speed"]
        for start in range(0, len(sizes), _SIZES_ABREAST):
            some = sizes[start : start + _SIZES_ABREAST]
            rows = [[self.name, *(f"{size:,}" for size in some)]]
            rows += [[name, *(self._cell(size, each.get(size)) for size in some)] for name, each in series.items()]
            lines += ["", *columns(rows, right=range(1, len(some) + 1))]
        notes = [(size, note) for size, result in self.results.items() for note in result.notes()]
        notes += [(size, f"not timed: {why}") for size, why in self.not_timed.items()]
        for note, pairs in grouped(notes, lambda pair: pair[1]).items():
            at = [size for size, _ in pairs]
            lines.append(f"  {note}" if at == sizes else f"  at {self.name} = {', '.join(map(str, at))}, {note}")
        return "\n".join(lines)

    def _cell(self, size: int, timing: Timing | None) -> str:
        if timing is None:
            return "-"
        return f"{duration(timing.median)} {self.results[size].copy_limit.median / timing.median:4.0%}"
