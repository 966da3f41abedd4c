"""What a benchmark found."""

from collections.abc import Mapping

from pydantic import BaseModel

from phi.core.support.grouping import grouped
from phi.debug.text import Printable, columns, duration, size
from phi.testing.timer.timing import Timing


class KernelTiming(Timing):
    share_of_copy: float
    copied_bytes: int = 0  # by its transforms, which are timed with it


class Benchmark(Printable, BaseModel):
    """Microseconds, the fastest kernel first."""

    op: str
    kernel: str | None  # the one that was asked about
    key: str
    inputs: dict[str, str]
    bytes_moved: int
    copy_limit: Timing
    timings: list[KernelTiming]
    not_timed: dict[str, str]
    reference: Timing | None = None
    emulated: bool = False

    def text(self) -> str:
        rows = [["", "median", "10th to 90th", "GB/s", "of copy", ""]]
        for each in (self.copy_limit, *self.timings, *filter(None, [self.reference])):
            copies = getattr(each, "copied_bytes", 0)
            remarks = ["<-"] * (each.name == self.kernel) + [f"with {size(copies)} of copies"] * bool(copies)
            speed = f"{self.bytes_moved / each.median / 1e3:,.1f}", f"{self.copy_limit.median / each.median:.0%}"
            spread = f"{duration(each.low)} to {duration(each.high)}"
            rows.append([each.name, duration(each.median), spread, *speed, " ".join(remarks)])
        inputs = ", ".join(f"{name} {meta}" for name, meta in self.inputs.items())
        lines = [f"{self.op} {self.key}: {size(self.bytes_moved)} read and written", f"  {inputs}", ""]
        lines += columns(rows, right=(1, 2, 3, 4))
        lines += [f"  not timed: {line}" for line in by_reason(self.not_timed)]
        lines += ["  these are the times of Triton's interpreter, and say nothing of a GPU's"] * self.emulated
        return "\n".join(lines)


def by_reason(reasons: Mapping[str, str]) -> list[str]:
    """A line for each reason, with all the names that have it."""
    return [f"{', '.join(names)}: {reason}" for reason, names in grouped(reasons, reasons.get).items()]
