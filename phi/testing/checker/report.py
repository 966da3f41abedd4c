"""What a check found."""

import textwrap
from collections.abc import Sequence

from pydantic import BaseModel, computed_field

from phi.debug.text import Printable, counted

NEVER_COVERED = "NaN and inf, floats beyond 10 in size, and tensors of more than about 100,000 elements"
_LONGEST_CODE = 4000


class Failure(Printable, BaseModel):
    """One kind of fault, by its smallest case. `code` makes that call again, and raises while the fault is there."""

    kernel: str
    kind: str
    message: str
    case: str = ""
    count: int = 0  # of the cases that failed in this way
    dtypes: list[str] = []
    code: str = ""

    def text(self) -> str:
        if not self.code:
            return f"{self.kernel}: {self.kind}: {self.message}"
        extent = f"{counted(self.count, 'case')} in {', '.join(self.dtypes)}"
        heading = f"{self.kernel}: {self.kind} ({extent}). The smallest is {self.case}:\n  {self.message}"
        cut = " ...\n(the failure's `code` has the rest)" * (len(self.code) > _LONGEST_CODE)
        return f"{heading}\n\n{self.code[:_LONGEST_CODE]}{cut}"


class Report(Printable, BaseModel):
    kernel: str
    reference: str | None = None  # what the values were compared with
    cases: int = 0  # that ran
    failures: list[Failure] = []
    not_covered: list[str] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return not self.failures

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> str:
        """A kernel is skipped if this machine or a flag rules it out."""
        return "failed" if self.failures else "passed" if self.cases else "skipped"

    def __bool__(self) -> bool:
        return self.ok

    def text(self, whole: bool = True) -> str:
        """Unless `whole`, without what no check covers."""
        gaps = self.not_covered + [NEVER_COVERED] * (whole and self.cases > 0)
        against = f" against {self.reference}" if self.reference and self.cases else ""
        sections = [f"{self.kernel}: {self.status}, {counted(self.cases, 'case')}{against}"]
        sections += [f"\n{failure}" for failure in self.failures]
        if gaps:
            notes = (textwrap.fill(note, 110, initial_indent="  - ", subsequent_indent="    ") for note in gaps)
            sections.append("\n" * bool(self.failures) + "\n".join(("not covered:", *notes)))
        return "\n".join(sections)

    @classmethod
    def merged(cls, name: str, reports: Sequence["Report"]) -> "Report":
        if len(reports) == 1:
            return reports[0]
        kernels_by_note: dict[str, dict[str, None]] = {}
        for report in reports:
            for note in report.not_covered:
                kernels_by_note.setdefault(note, {})[report.kernel] = None
        return cls(
            kernel=name,
            reference=", ".join(dict.fromkeys(each.reference for each in reports if each.reference and each.cases))
            or None,
            cases=sum(each.cases for each in reports),
            failures=[failure for each in reports for failure in each.failures],
            not_covered=[f"{', '.join(kernels)}: {note}" for note, kernels in kernels_by_note.items()],
        )
