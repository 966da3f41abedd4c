"""What a check found."""

import textwrap
from collections.abc import Iterable, Sequence

from pydantic import BaseModel, ConfigDict, computed_field

from phi.core.support.grouping import grouped
from phi.debug.text import GainsFields, Printable, columns, counted
from phi.testing.checker.guarded import Kind

NEVER_COVERED = "second derivatives, and tensors of more than about 100,000 elements"
_LONGEST_CODE = 4000


class Failure(Printable, BaseModel):
    """One kind of fault, with its smallest `case`. Its `code` repeats that call, and raises until the fault is gone."""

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
        which = "One" if self.kind == Kind.UNREPEATABLE else "The smallest"
        heading = f"{self.kernel}: {self.kind} ({extent}). {which} is {self.case}:\n  {self.message}"
        cut = " ...\n(the failure's `code` has the rest)" * (len(self.code) > _LONGEST_CODE)
        return f"{heading}\n\n{self.code[:_LONGEST_CODE]}{cut}"


class Accuracy(BaseModel):
    """The largest `error` of a result in a dtype, as a share of the result's largest element.

    `reference_error` is the same for the reference, when that runs in the same dtype.
    """

    model_config = ConfigDict(ser_json_inf_nan="strings")

    output: str
    dtype: str
    error: float
    reference_error: float | None = None  # when the reference is run in that dtype too


def worst_of(measured: Iterable[Accuracy]) -> list[Accuracy]:
    return [
        Accuracy(
            output=output,
            dtype=dtype,
            error=max(each.error for each in group),
            reference_error=max((x.reference_error for x in group if x.reference_error is not None), default=None),
        )
        for (output, dtype), group in grouped(measured, lambda each: (each.output, each.dtype)).items()
    ]


class Report(GainsFields, Printable, BaseModel):
    """What `check` found. It prints as text, and is true if there is no failure.

    - `failures`: one `Failure` for each kind of fault.
    - `warnings`: the same for faults that only extreme values show.
    - `not_covered`: a sentence for each gap, such as the cases that `when` declined.
    - `cases`: how many ran.
    - `reference`, `gradient_reference`: what the values and the gradients were compared with.
    - `accuracy`: an `Accuracy` for each result and dtype, from the long cases that passed.
    """

    kernel: str
    reference: str | None = None  # what the values were compared with
    cases: int = 0  # that ran
    failures: list[Failure] = []
    not_covered: list[str] = []
    warnings: list[Failure] = []  # faults that only extreme values show
    gradient_reference: str | None = None  # what the gradients were compared with
    accuracy: list[Accuracy] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return not self.failures

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> str:
        """One of "passed", "failed" and "skipped". A kernel is skipped if this machine or a flag rules it out."""
        return "failed" if self.failures else "passed" if self.cases else "skipped"

    def __bool__(self) -> bool:
        return self.ok

    def text(self, whole: bool = True) -> str:
        """Unless `whole`, without what no check covers."""
        gaps = self.not_covered + [NEVER_COVERED] * (whole and self.cases > 0)
        references = " and ".join(filter(None, (self.reference, self.gradient_reference)))
        against = f" against {references}" if references and self.cases else ""
        sections = [f"{self.kernel}: {self.status}, {counted(self.cases, 'case')}{against}"]
        sections += [f"\n{failure}" for failure in self.failures]
        sections += [f"\nwarning, at extreme values only: {warning}" for warning in self.warnings]
        sections += [""] * (len(sections) > 1)
        sections += self._accuracy_table()
        if gaps:
            notes = (textwrap.fill(note, 110, initial_indent="  - ", subsequent_indent="    ") for note in gaps)
            sections.append("\n".join(("not covered:", *notes)))
        return "\n".join(sections).rstrip()

    def _accuracy_table(self) -> list[str]:
        by_output = grouped((x for x in self.accuracy if x.reference_error is not None), lambda each: each.output)
        rows = [
            [output, *(f"{each.dtype} {each.error:.1e} ({each.reference_error:.1e})" for each in measured)]
            for output, measured in by_output.items()
        ]
        return (
            ["largest error, and in brackets that of the reference in the same dtype:", *columns(rows)] if rows else []
        )

    @classmethod
    def merged(cls, name: str, reports: Sequence["Report"]) -> "Report":
        if len(reports) == 1:
            return reports[0]
        several = len({each.kernel for each in reports}) > 1
        kernels_by_note: dict[str, dict[str, None]] = {}
        for report in reports:
            for note in report.not_covered:
                kernels_by_note.setdefault(note, {})[report.kernel] = None
        return cls(
            kernel=name,
            reference=_joined(each.reference for each in reports if each.cases),
            gradient_reference=_joined(each.gradient_reference for each in reports if each.cases),
            warnings=[warning for each in reports for warning in each.warnings],
            accuracy=worst_of(measured for each in reports for measured in each.accuracy),
            cases=sum(each.cases for each in reports),
            failures=[failure for each in reports for failure in each.failures],
            not_covered=[f"{', '.join(kernels)}: " * several + note for note, kernels in kernels_by_note.items()],
        )


def _joined(names: Iterable[str | None]) -> str | None:
    return ", ".join(dict.fromkeys(filter(None, names))) or None
