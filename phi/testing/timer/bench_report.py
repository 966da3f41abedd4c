"""What a benchmark found."""

from collections.abc import Mapping

from pydantic import BaseModel

from phi.core.support.grouping import grouped
from phi.debug.text import GainsFields, Printable, columns, duration, size
from phi.testing.timer.timing import Timing

INTERPRETED = "these are the times of Triton's interpreter, and say nothing of a GPU's"


class KernelTiming(Timing):
    share_of_copy: float
    copied_bytes: int = 0  # by its transforms, which are timed with it


class Benchmark(GainsFields, Printable, BaseModel):
    """What `bench` measured. It prints as a table.

    - `timings`: each kernel's `name`, `median` in microseconds and `share_of_copy`, the fastest first.
    - `copy_limit`, `reference`, `compiled`: the timings of the plain copy, the reference and `torch.compile`. The last
      two are None if they were not timed.
    - `not_timed`, `not_compiled`: why a kernel or the reference has no timing, and why `torch.compile` has none.
    - `gradients`, `gradient_kernel`: the inputs that got a gradient, and the kernel that computed it.
    """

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
    compiled: Timing | None = None
    not_compiled: str | None = None  # why torch.compile has no row, though it was to have one
    gradients: list[str] = []  # the inputs that got one, if the times include a backward pass
    gradient_kernel: str | None = None  # the one that the registry chose for that pass

    def title(self) -> str:
        return f"{self.op} {self.key}" + ", forward and backward" * bool(self.gradients)

    def contestants(self) -> list[Timing]:
        """The copy, the kernels, the reference and the compiled one."""
        return [self.copy_limit, *self.timings, *filter(None, [self.reference, self.compiled])]

    def notes(self) -> list[str]:
        lines = [f"the gradients of {', '.join(self.gradients)} come from {self.gradient_kernel}"] * bool(
            self.gradients
        )
        lines += [f"not timed: {line}" for line in by_reason(self.not_timed)]
        lines += [f"not timed: torch.compile: {self.not_compiled}"] * bool(self.not_compiled)
        return lines + [INTERPRETED] * self.emulated

    def text(self) -> str:
        rows = [["", "median", "10th to 90th", "GB/s", "of copy", ""]]
        for each in self.contestants():
            copies = getattr(each, "copied_bytes", 0)
            remarks = ["<-"] * (each.name == self.kernel) + [f"with {size(copies)} of copies"] * bool(copies)
            speed = f"{self.bytes_moved / each.median / 1e3:,.1f}", f"{self.copy_limit.median / each.median:.0%}"
            spread = f"{duration(each.low)} to {duration(each.high)}"
            rows.append([each.name, duration(each.median), spread, *speed, " ".join(remarks)])
        inputs = ", ".join(f"{name} {meta}" for name, meta in self.inputs.items())
        lines = [f"{self.title()}: {size(self.bytes_moved)} read and written", f"  {inputs}", ""]
        return "\n".join([*lines, *columns(rows, right=(1, 2, 3, 4)), *(f"  {note}" for note in self.notes())])


def by_reason(reasons: Mapping[str, str]) -> list[str]:
    """A line for each reason, with all the names that have it."""
    return [f"{', '.join(names)}: {reason}" for reason, names in grouped(reasons, reasons.get).items()]
