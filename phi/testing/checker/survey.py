"""Take a kernel or a function through all of its cases, and shrink those that fail."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from phi.core.flags import EMULATE_GPU
from phi.core.meta import TensorMeta
from phi.core.place import HOST
from phi.registry.define.kernel import Unavailable
from phi.testing.calls.samples import meta_of, tensors_in
from phi.testing.checker.cases import lists
from phi.testing.checker.cases.case import COMPILED, LONG_SUMS, MIXED, TAILS, Case, at_other_ranks, made_easier, smaller
from phi.testing.checker.coverage import Coverage
from phi.testing.checker.gradients.names import WANTED
from phi.testing.checker.guarded import Kind
from phi.testing.checker.references import KernelReference
from phi.testing.checker.report import Accuracy, Failure, Report, worst_of
from phi.testing.checker.settings import Settings
from phi.testing.checker.snippet import snippet, with_stand_ins
from phi.testing.checker.subjects.kernels import REFERENCE_FAILS
from phi.testing.checker.subjects.subject import HOW_TO_SUPPLY, Call, Refused
from phi.testing.checker.trial import Trial, Verdict, gpu_is_lost

ONLY_ITSELF = "its values: with no other reference, it was compared only with itself on plain copies"
NOTHING_RAN = "no case could run: "
_CASES_TO_SHRINK, _SHRINKING_TRIES = 4, 60
_LONG = 1000  # elements, from which errors are measured and any kernel is run twice
_MANY_ROWS = 100


class Finding(NamedTuple):
    case: Case
    verdict: Verdict


class _RuledOut(Exception):
    """By the machine or a flag."""


class Survey:
    def __init__(self, trial: Trial, settings: Settings, thorough: bool) -> None:
        """Unless it is `thorough`, each dtype takes the core cases and a share of the others."""
        self._trial, self._subject, self._settings, self._thorough = trial, trial.subject, settings, thorough
        self._dtypes = settings.among(trial.subject.dtypes)
        self._coverage = Coverage(self._dtypes)
        self._tried: set[Case] = set()
        self._findings: dict[Kind, list[Finding]] = {}
        self._at_extremes: dict[Kind, list[Finding]] = {}
        self._accuracy: list[Accuracy] = []

    def report(self, cases: Iterable[Case] | None = None) -> Report:
        """On all the cases that there are, unless some are given."""
        name, reference, coverage = self._subject.name, self._trial.reference, self._coverage
        if gpu_is_lost(self._subject.place):
            message = "an earlier fault has broken the GPU's context; `phi check` gives each kernel a new one"
            return Report(kernel=name, failures=[Failure(kernel=name, kind=Kind.UNCHECKED, message=message)])
        try:
            for case in self._cases() if cases is None else cases:
                self._take(case)
                if Kind.RAISES in self._findings | self._at_extremes and gpu_is_lost(self._subject.place):
                    coverage.left_out(case, "it broke the GPU's context, which ended the check")
                    break
        except _RuledOut as reason:
            return Report(kernel=name, not_covered=[f"everything: {reason}"])
        failures = [self._failure(*each) for each in self._findings.items()] or list(self._if_unchecked())
        extreme = [self._failure(*each) for each in self._at_extremes.items() if each[0] not in self._findings]
        return Report(
            kernel=name,
            reference=None if reference is None else reference.name,
            cases=len(coverage.ran),
            failures=failures + extreme * self._settings.extremes,
            warnings=[] if self._settings.extremes else extreme,
            not_covered=list(self._notes()) if coverage.ran else [],
            accuracy=worst_of(self._accuracy),
        )

    def _cases(self) -> Iterator[Case]:
        """The extreme ones come last, since one may break the GPU's context."""
        dtypes, subject = self._dtypes, self._subject
        for turn, dtype in enumerate(dtypes):
            share = self._share_of(subject.cases(dtype), turn)
            yield from (replace(case, dtype=dtype) for case in (*lists.core_cases(), *share))
        for turn, dtype in enumerate(dtypes if self._trial.reference is not None else ()):
            yield from (replace(case, dtype=dtype) for case in self._share_of(subject.extreme_cases(dtype), turn))

    def _share_of(self, cases: Iterable[Case], turn: int) -> list[Case]:
        return list(cases) if self._thorough else lists.share_of(list(cases), turn, len(self._dtypes))

    def _take(self, case: Case) -> None:
        """Or the nearest case that the op and the kernel accept."""
        call = self._planned(case)
        if isinstance(call, str):
            self._coverage.refused(case, call)
            found = self._first_accepted(() if case.shrunk_to else at_other_ranks(case), by_the_kernel=False)
            if found is None:
                self._note_why_not(case)
                return
            case, call = found
        if call.objection:
            self._coverage.declined(case, call.objection)
            variants = () if case.variant else list(self._subject.recipe(case.dims, case.dtype))[1:]
            others = (*made_easier(case), *at_other_ranks(case), *(replace(case, variant=x) for x in variants))
            if (found := self._first_accepted(others, by_the_kernel=True)) is None:
                return
            case, call = found
        if case not in self._tried and not self._is_slow_for_nothing(case, call):
            self._tried.add(case)
            verdict = self._judge(case, call)
            self._coverage.add(case, verdict)
            self._accuracy += verdict.accuracy
            for fault in verdict.faults:
                findings = self._at_extremes if case.values or fault.is_slight else self._findings
                findings.setdefault(fault.kind, []).append(Finding(case, verdict))

    def _note_why_not(self, case: Case) -> None:
        """A function may refuse the case's rank for one reason, and its size for another."""
        for other in () if self._subject.declares_outputs or case.shrunk_to else at_other_ranks(case):
            self._coverage.refused(other, str(self._planned(other)))

    def _first_accepted(self, candidates: Iterable[Case], by_the_kernel: bool) -> tuple[Case, Call] | None:
        for case in candidates:
            call = self._planned(case)
            if not isinstance(call, str) and not (by_the_kernel and call.objection):
                return case, call
        return None

    def _planned(self, case: Case) -> Call | str:
        """The call, or why there can be none."""
        try:
            call = self._subject.planned(case)
        except Refused as reason:
            return str(reason)
        if isinstance(call.objection, Unavailable):
            raise _RuledOut(call.objection)
        return call

    def _takes_long(self, case: Case) -> bool:
        """Triton's interpreter takes milliseconds for each row."""
        return EMULATE_GPU and self._subject.place != HOST and math.prod(case.dims[:-1]) >= _MANY_ROWS

    def _is_slow_for_nothing(self, case: Case, call: Call) -> bool:
        """A long column, where no result is a sum over the rows."""
        if case.family != LONG_SUMS or not self._takes_long(case):
            return False
        gradients = [meta_of(each, HOST) for each in tensors_in(call.arguments)] if WANTED in call.arguments else []
        results = [each for each in (*call.outputs.values(), *gradients) if isinstance(each, TensorMeta)]
        return bool(results) and all(each.dims[:1] == case.dims[:1] for each in results)

    def _judge(self, case: Case, call: Call) -> Verdict:
        is_plain, is_long = case.family in (TAILS, LONG_SUMS), math.prod(case.dims) >= _LONG
        repeats = is_plain and (is_long or self._thorough) and "repeats" not in self._settings.skip
        repeats = repeats and not self._takes_long(case)
        measures = is_plain and is_long and not isinstance(self._trial.reference, KernelReference)
        return self._trial.judge(call, case, repeats, measures)

    def _failure(self, kind: Kind, findings: list[Finding]) -> Failure:
        case, verdict = self._clearest(kind, findings)
        call = None if gpu_is_lost(self._subject.place) else self._planned(case)
        arguments = call.arguments if isinstance(call, Call) else self._subject.arguments_of(case)
        may_vary = isinstance(call, Call) and not case.values and case.family != COMPILED
        if may_vary and (shorter := with_stand_ins(arguments)):
            again = self._judge(case, self._subject.prepare(shorter, case.inplace))
            if again.fault_of(kind):
                arguments, verdict = shorter, again
        fault = verdict.fault_of(kind)
        assert fault is not None
        return Failure(
            kernel=self._subject.name,
            kind=kind,
            message=fault.message,
            case=str(case),
            count=len(findings),
            dtypes=list(dict.fromkeys(each.case.dtype for each in findings)),
            code=snippet(self._trial, case, arguments, fault, verdict.difference),
        )

    def _clearest(self, kind: Kind, findings: list[Finding]) -> Finding:
        """The smallest, and in plain dtypes if it shows there. But only many rows are sure to differ each time."""
        by_size = sorted([x for x in findings if x.case.family != MIXED] or findings, key=lambda each: each.case.size)
        if kind is Kind.UNREPEATABLE:
            return max(reversed(by_size), key=lambda each: math.prod(each.case.dims[:-1]))
        styles = {(each.case.view, each.case.shrunk_to, each.case.variant): each for each in reversed(by_size)}
        starts = sorted(styles.values(), key=lambda each: each.case.size)[:_CASES_TO_SHRINK]
        return min((self._shrunk(kind, *each) for each in starts), key=lambda each: each.case.size)

    def _shrunk(self, kind: Kind, case: Case, verdict: Verdict) -> Finding:
        candidates = smaller(case)
        for _ in range(0 if gpu_is_lost(self._subject.place) else _SHRINKING_TRIES):
            if (found := self._first_accepted(candidates, by_the_kernel=True)) is None:
                break
            if (again := self._judge(*found)).fault_of(kind):
                case, verdict, candidates = found[0], again, smaller(found[0])
        return Finding(case, verdict)

    def _if_unchecked(self) -> Iterator[Failure]:
        """A check that saw nothing must not pass."""
        coverage, message = self._coverage, None
        if not coverage.ran:
            reason = coverage.why_nothing_ran()
            if reason.startswith(REFERENCE_FAILS):
                message = f"{NOTHING_RAN}{reason}. Mend it; or if it needs other arguments, {HOW_TO_SUPPLY}"
            else:
                message = f"{NOTHING_RAN}{reason}; to supply them, {HOW_TO_SUPPLY}"
        elif not isinstance(self._trial.reference, KernelReference | None) and not coverage.compared:
            message = f"nothing was compared with the reference: {coverage.why_nothing_was_compared()}"
        if message:
            yield Failure(kernel=self._subject.name, kind=Kind.UNCHECKED, message=message)

    def _notes(self) -> Iterator[str]:
        if self._trial.reference is None:
            yield ONLY_ITSELF
        yield from self._coverage.notes(lists_refusals=not self._subject.declares_outputs)
        yield from self._subject.notes(self._coverage.ran)
