"""Take one kernel through all of its cases, and shrink those that fail."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from phi.core.dtype import DataType
from phi.core.meta import TensorMeta
from phi.registry.define.kernel import Unavailable
from phi.testing.calls.guessing import Guesser
from phi.testing.calls.pinned import Pinned
from phi.testing.calls.recipes import Recipe, recipe_of
from phi.testing.calls.samples import Arguments, materialised
from phi.testing.checker import cases
from phi.testing.checker.cases import Case
from phi.testing.checker.coverage import HOW_TO_SUPPLY, Coverage
from phi.testing.checker.guarded import Kind
from phi.testing.checker.references import FunctionReference, NoAnswer, first_line
from phi.testing.checker.report import Failure, Report
from phi.testing.checker.snippet import snippet, with_stand_ins
from phi.testing.checker.trial import Trial, Verdict, gpu_is_lost

_CASES_TO_SHRINK, _SHRINKING_TRIES = 4, 60
_REFERENCE_FAILS = "the reference fails on them"

Finding = tuple[Case, Verdict]


class _RuledOut(Exception):
    """By the machine or a flag."""


class Survey:
    def __init__(self, trial: Trial, recipe: Recipe | None, thorough: bool, kept: dict[Hashable, Any]) -> None:
        """Unless it is `thorough`, each dtype takes the core cases and a share of the others.

        `kept` holds the reference's answers for the op's other kernels.
        """
        self._trial, self._kernel, self._thorough = trial, trial.kernel, thorough
        known = recipe or recipe_of(trial.kernel.schema)
        self._guesser = Guesser(trial.kernel, self._objection_to_a_guess, varies_values=trial.reference is not None)
        self._recipe: Recipe = known or self._guesser
        self._guesses = known is None
        self._kept = kept if known and not recipe else None
        self._coverage = Coverage(trial.kernel)
        self._tried: set[Case] = set()
        self._findings: dict[Kind, list[Finding]] = {}

    def report(self) -> Report:
        name, reference, coverage = self._kernel.name, self._trial.reference, self._coverage
        if gpu_is_lost(self._trial.place):
            message = "an earlier fault has broken the GPU's context; `phi check` gives each kernel a new one"
            return Report(kernel=name, failures=[Failure(kernel=name, kind=Kind.UNCHECKED, message=message)])
        try:
            for case in self._cases():
                self._take(case)
                if Kind.RAISES in self._findings and gpu_is_lost(self._trial.place):
                    coverage.left_out(case, "it broke the GPU's context, which ended the check")
                    break
        except _RuledOut as reason:
            return Report(kernel=name, not_covered=[f"everything: {reason}"])
        return Report(
            kernel=name,
            reference=None if reference is None else reference.name,
            cases=len(coverage.ran),
            failures=[self._failure(*each) for each in self._findings.items()] or list(self._if_unchecked()),
            not_covered=list(self._notes()) if coverage.ran else [],
        )

    def _cases(self) -> Iterator[Case]:
        dtypes = self._kernel.dtypes
        for turn, dtype in enumerate(dtypes):
            more = list(cases.more_cases(self._kernel.schema, self._recipe, dtype))
            share = more if self._thorough else cases.share_of(more, turn, len(dtypes))
            yield from (replace(case, dtype=dtype) for case in (*cases.core_cases(), *share))

    def _take(self, case: Case) -> None:
        """Or the nearest case that the op and the kernel accept."""
        pinned = self._planned(case)
        if isinstance(pinned, str):
            self._coverage.refused(case, pinned)
            found = self._first_accepted(() if case.shrunk_to else cases.at_other_ranks(case), by_the_kernel=False)
            if found is None:
                return
            case, pinned = found
        if pinned.objection:
            self._coverage.declined(case, pinned.objection)
            variants = () if case.variant else list(self._recipe(case.dims, case.dtype))[1:]
            others = (
                *cases.made_easier(case),
                *cases.at_other_ranks(case),
                *(replace(case, variant=x) for x in variants),
            )
            if (found := self._first_accepted(others, by_the_kernel=True)) is None:
                return
            case, pinned = found
        if case not in self._tried:
            self._tried.add(case)
            verdict = self._judge(case, pinned)
            self._coverage.add(case, verdict)
            if verdict.fault is not None:
                self._findings.setdefault(verdict.fault.kind, []).append((case, verdict))

    def _first_accepted(self, candidates: Iterable[Case], by_the_kernel: bool) -> tuple[Case, Pinned] | None:
        for case in candidates:
            pinned = self._planned(case)
            if not isinstance(pinned, str) and not (by_the_kernel and pinned.objection):
                return case, pinned
        return None

    def _planned(self, case: Case) -> Pinned | str:
        """The call, or why there can be none."""
        arguments = case.arguments(self._recipe)
        if not arguments:
            return self._guesser.objections.get(len(case.dims), "there are no such arguments")
        try:
            pinned = self._trial.pin(arguments, case.inplace)
            if case.shrunk_to and pinned.plan.kernel and not self._broadcasts(case, pinned):
                return "the op's outputs shrink with the input"
        except Exception as error:  # shape inference may refuse in any way, as by unpacking the dims
            return self._refusal(error)
        if isinstance(pinned.objection, Unavailable):
            raise _RuledOut(pinned.objection)
        return pinned

    def _broadcasts(self, case: Case, pinned: Pinned) -> bool:
        whole = self._trial.pin(replace(case, shrunk_to="", subject="").arguments(self._recipe) or {}).plan.outputs
        metas = ((meta, whole.get(name)) for name, meta in pinned.plan.outputs.items())
        return not whole or any(isinstance(a, TensorMeta) and b and a.dims == b.dims for a, b in metas)

    def _objection_to_a_guess(self, arguments: Arguments, dtype: DataType) -> str | None:
        reference = self._trial.reference
        try:
            key = self._trial.pin(arguments).plan.key
            if isinstance(reference, FunctionReference):
                next(reference.answers(materialised(arguments), self._trial.place))
        except NoAnswer as reason:
            return f"{_REFERENCE_FAILS} ({reason})" if reason.raised else None
        except Exception as error:
            return self._refusal(error)
        return None if key.dtype is dtype else f"their key's dtype is {key.dtype}"

    def _refusal(self, error: Exception) -> str:
        op = self._kernel.op
        return f"the op refuses them ({first_line(error).removeprefix(f'{op}: ').removeprefix(f'{op}_: ')})"

    def _judge(self, case: Case, pinned: Pinned) -> Verdict:
        key = replace(case, family="", inplace=False, outputs=()), getattr(self._trial.reference, "name", None)
        return self._trial.judge(pinned, self._guesses and case.may_be_meaningless, self._kept, key)

    def _failure(self, kind: Kind, findings: list[Finding]) -> Failure:
        by_size = sorted(findings, key=lambda each: each[0].size)
        styles = {(case.view, case.shrunk_to, case.variant): (case, verdict) for case, verdict in reversed(by_size)}
        starts = sorted(styles.values(), key=lambda each: each[0].size)[:_CASES_TO_SHRINK]
        case, verdict = min((self._shrunk(kind, *each) for each in starts), key=lambda each: each[0].size)

        arguments = case.arguments(self._recipe) or {}
        if (shorter := with_stand_ins(arguments)) and not gpu_is_lost(self._trial.place):
            again = self._trial.judge(self._trial.pin(shorter, case.inplace))
            if again.fault is not None and again.fault.kind is kind:
                arguments, verdict = shorter, again
        assert verdict.fault is not None
        return Failure(
            kernel=self._kernel.name,
            kind=kind,
            message=verdict.fault.message,
            case=str(case),
            count=len(findings),
            dtypes=list(dict.fromkeys(each.dtype for each, _ in findings)),
            code=snippet(self._trial, case.inplace, arguments, verdict),
        )

    def _shrunk(self, kind: Kind, case: Case, verdict: Verdict) -> Finding:
        candidates = cases.smaller(case)
        for _ in range(0 if gpu_is_lost(self._trial.place) else _SHRINKING_TRIES):
            if (found := self._first_accepted(candidates, by_the_kernel=True)) is None:
                break
            smaller = self._judge(*found)
            if smaller.fault is not None and smaller.fault.kind is kind:
                case, verdict, candidates = found[0], smaller, cases.smaller(found[0])
        return case, verdict

    def _if_unchecked(self) -> Iterator[Failure]:
        """A check that saw nothing must not pass."""
        coverage, message = self._coverage, None
        if not coverage.ran:
            reason = coverage.why_nothing_ran()
            if reason.startswith(_REFERENCE_FAILS):
                message = f"no case could run: {reason}. Mend it; or if it needs other arguments, {HOW_TO_SUPPLY}"
            else:
                message = f"no case could run: {reason}; to supply them, {HOW_TO_SUPPLY}"
        elif isinstance(self._trial.reference, FunctionReference) and not coverage.compared:
            message = f"nothing was compared with the reference: {coverage.why_nothing_was_compared()}"
        if message:
            yield Failure(kernel=self._kernel.name, kind=Kind.UNCHECKED, message=message)

    def _notes(self) -> Iterator[str]:
        if self._trial.reference is None:
            yield "its values: with no other reference, it was compared only with itself on plain copies"
        yield from self._coverage.notes()
        if self._guesses and (fixed := self._guesser.unvaried(case.variant for case in self._coverage.ran)):
            yield f"other values of {', '.join(fixed)}; to supply them, {HOW_TO_SUPPLY}"
