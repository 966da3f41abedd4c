"""Keep count of what a check has run, and say what it has not."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from phi.core.dtype import DataType
from phi.core.support.grouping import grouped
from phi.debug.text import counted
from phi.testing.checker.cases.case import MIXED, TAILS, Case
from phi.testing.checker.trial import Verdict


@dataclass
class Coverage:
    dtypes: Sequence[DataType]
    ran: list[Case] = field(default_factory=list)
    compared: int = 0  # with a reference other than the kernel itself
    _refusals: dict[str, str] = field(default_factory=dict)  # for each family, why its first case was not run
    _refused_ranks: dict[int, str] = field(default_factory=dict)
    _refused: list[tuple[Case, str]] = field(default_factory=list)
    _gaps: dict[str, tuple[str, list[Case]]] = field(default_factory=dict)  # by kind: the first reason, and the cases

    def refused(self, case: Case, reason: str) -> None:
        """By the op, or by the reference."""
        self._refusals.setdefault(case.family, reason)
        self._refused_ranks.setdefault(len(case.dims), reason)
        self._refused.append((case, reason))

    def declined(self, case: Case, objection: str) -> None:
        if case.family == MIXED:  # the call is promoted to a dtype that the kernel does not serve
            return
        self._refusals.setdefault(case.family, f"the kernel declines them ({objection})")
        self.left_out(case, "the kernel declined", objection)

    def left_out(self, case: Case, kind: str, reason: str = "") -> None:
        self._gaps.setdefault(kind, (reason, []))[1].append(case)

    def add(self, case: Case, verdict: Verdict) -> None:
        if verdict.ran:
            self.ran.append(case)
        self.compared += verdict.compared
        for kind, reason in verdict.gaps.items():
            self.left_out(case, kind, reason)

    def why_nothing_ran(self) -> str:
        return self._refusals.get(TAILS) or self.why_nothing_was_compared()

    def why_nothing_was_compared(self) -> str:
        return "; ".join(kind + f" ({reason})" * bool(reason) for kind, (reason, _) in self._gaps.items())

    def notes(self, lists_refusals: bool) -> Iterator[str]:
        """It `lists_refusals` of single cases where no shape inference says that they are meaningless."""
        if missing := [dtype for dtype in self.dtypes if all(case.dtype is not dtype for case in self.ran)]:
            why = next((f"; {reason}" for case, reason in self._refused if case.dtype is missing[0]), "")
            yield f"{', '.join(missing)}: no call with such a key was accepted" + why * lists_refusals
        families, ranks = {case.family for case in self.ran}, {0, *(len(case.dims) for case in self.ran)}
        yield from (f"{family}: {reason}" for family, reason in self._refusals.items() if family not in families)
        if refused := sorted(self._refused_ranks.keys() - ranks):
            yield f"rank {', '.join(map(str, refused))}: {self._refused_ranks[refused[0]]}"
        odd = [
            (case, reason)
            for case, reason in self._refused * lists_refusals
            if case.family in families and len(case.dims) in ranks and case.dtype not in missing
        ]
        for (case, reason), *others in grouped(odd, lambda each: re.sub(r"[\d, ]+", "", each[1])).values():
            yield f"{counted(1 + len(others), 'case')}, such as {case}: {reason}"
        for kind, (reason, cases) in self._gaps.items():
            yield f"{counted(len(cases), 'case')}, such as {cases[0]}: {kind}" + f" ({reason})" * bool(reason)
