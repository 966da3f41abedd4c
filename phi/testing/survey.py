"""Take one kernel through all of its cases, shrink what fails, and note what was left out."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from phi.core.dtype import DataType
from phi.core.errors import PhiError
from phi.core.meta import TensorMeta
from phi.debug.text import counted
from phi.registry.kernel import Unavailable
from phi.testing import cases
from phi.testing.cases import Case
from phi.testing.guarded import Kind
from phi.testing.guessing import Guesser
from phi.testing.pinned import Pinned
from phi.testing.recipes import Recipe, recipe_of
from phi.testing.references import FunctionReference, NoAnswer
from phi.testing.report import Failure, Report
from phi.testing.samples import Arguments, is_tensor, materialised, meta_of
from phi.testing.snippet import reference_source, snippet
from phi.testing.trial import Trial, Verdict, gpu_is_lost

_SHRINKING_TRIES = 60
_ASK_FOR_ARGUMENTS = "pass arguments=, a function from dims and a dtype to the call's arguments by name"


class _RuledOut(Exception):
    """By the machine or a flag."""


@dataclass
class _Failing:
    case: Case
    verdict: Verdict
    count: int = 0
    dtypes: dict[str, None] = field(default_factory=dict)


class Survey:
    def __init__(self, trial: Trial, recipe: Recipe | None, thorough: bool, kept: dict[Hashable, Any]) -> None:
        """Unless it is `thorough`, each dtype takes the core cases and a share of the others."""
        self._trial, self._kernel, self._thorough, self._kept = trial, trial.kernel, thorough, kept
        self._recipe: Recipe = recipe or recipe_of(trial.kernel.schema) or Guesser(trial.kernel, self._objection)
        self._tried: set[Case] = set()
        self._ran: Counter[tuple[str, DataType]] = Counter()
        self._compared = 0
        self._failing: dict[Kind, _Failing] = {}
        self._refusals: dict[str, str] = {}  # for each family, why its first case was not run
        self._gaps: dict[str, list[Case]] = {}

    def report(self, progress: Callable[[], None] = lambda: None) -> Report:
        name, reference = self._kernel.name, self._trial.reference
        try:
            for case in self._cases():
                self._take(case)
                if Kind.RAISES in self._failing and gpu_is_lost(self._trial.place):
                    self._gaps["the kernel broke the GPU's context, which ended the check"] = [case]
                    break
                progress()
        except _RuledOut as reason:
            return Report(kernel=name, not_covered=[f"everything: {reason}"])
        failures = [self._failure(kind, each) for kind, each in self._failing.items()] or list(self._if_unchecked())
        ran = sum(self._ran.values())
        notes = list(self._notes()) if ran else []
        return Report(
            kernel=name,
            reference=None if reference is None else reference.name,
            cases=ran,
            failures=failures,
            not_covered=notes,
        )

    def _cases(self) -> Iterator[Case]:
        dtypes = self._kernel.dtypes
        for turn, dtype in enumerate(dtypes):
            more = list(self._more_cases(dtype))
            share = more if self._thorough else more[turn :: len(dtypes)]
            yield from (replace(case, dtype=dtype) for case in (*cases.core_cases(), *share))

    def _more_cases(self, dtype: DataType) -> Iterator[Case]:
        plain = Case("", cases.PLAIN)
        for dims in (each.dims for each in (plain, *cases.at_other_ranks(plain))):
            if variants := self._recipe(dims, dtype):
                tensors = {
                    name: x[0] if isinstance(x, list) and x else x for name, x in next(iter(variants.values())).items()
                }
                metas = {name: meta_of(x, self._trial.place) for name, x in tensors.items() if is_tensor(x)}
                inputs = sorted(
                    (name for name in metas if metas[name].numel > 1), key=lambda name: metas[name].dims != dims
                )
                return cases.more_cases(self._kernel.schema, inputs, list(variants)[1:])
        return iter(())

    def _take(self, case: Case) -> None:
        found = self._planned(case)
        if isinstance(found, str) and not case.shrunk_to:
            others = ((each, self._planned(each)) for each in cases.at_other_ranks(case))
            case, found = next((each for each in others if not isinstance(each[1], str)), (case, found))
        if isinstance(found, str):
            self._refusals.setdefault(case.family, f"the op refuses them ({found})")
            return
        if objection := found.objection:
            self._refusals.setdefault(case.family, f"the kernel declines them ({objection})")
            self._gaps.setdefault("the kernel declined", []).append(case)
            self._refusals.setdefault("declined", objection)
            others = ((each, self._planned(each)) for each in self._alternatives(case))
            accepted = next(((each, x) for each, x in others if not isinstance(x, str) and not x.objection), None)
            if accepted is None:
                return
            case, found = accepted
        if case not in self._tried:
            self._tried.add(case)
            self._record(case, self._judge(case, found))

    def _alternatives(self, case: Case) -> Iterator[Case]:
        yield from cases.made_easier(case)
        yield from cases.at_other_ranks(case)
        if not case.variant:
            yield from (replace(case, variant=name) for name in list(self._recipe(case.dims, case.dtype))[1:])

    def _planned(self, case: Case) -> Pinned | str:
        """The call, or why the op refuses it."""
        arguments = case.arguments(self._recipe)
        if not arguments:
            return getattr(self._recipe, "last_objection", "") or "there are no such arguments"
        try:
            pinned = self._trial.pin(arguments | ({"outputs": case.outputs} if case.outputs else {}), case.inplace)
            if case.shrunk_to and pinned.plan.kernel and not self._broadcasts(case, pinned):
                return "its outputs shrink with the input"
        except Exception as error:  # shape inference may refuse in any way, as by unpacking the dims
            return _first_line(error).removeprefix(f"{self._kernel.op}{'_' * case.inplace}: ")
        if isinstance(pinned.objection, Unavailable):
            raise _RuledOut(pinned.objection)
        return pinned

    def _broadcasts(self, case: Case, pinned: Pinned) -> bool:
        whole = self._trial.pin(replace(case, shrunk_to="", subject="").arguments(self._recipe) or {}).plan.outputs
        metas = ((meta, whole.get(name)) for name, meta in pinned.plan.outputs.items())
        return not whole or any(isinstance(a, TensorMeta) and b and a.dims == b.dims for a, b in metas)

    def _objection(self, arguments: Arguments, dtype: DataType) -> str | None:
        """To a guess."""
        reference = self._trial.reference
        try:
            key = self._trial.pin(arguments).plan.key
            if isinstance(reference, FunctionReference):
                next(reference.answers(materialised(arguments), self._trial.place))
        except NoAnswer as reason:
            return f"the reference fails: {reason}" if "it raised" in str(reason) else None
        except Exception as error:
            return _first_line(error)
        return None if key.dtype is dtype else f"the key's dtype is {key.dtype}"

    def _judge(self, case: Case, pinned: Pinned) -> Verdict:
        guessed = isinstance(self._recipe, Guesser)
        key = replace(case, family="", inplace=False, outputs=()), getattr(self._trial.reference, "name", None)
        shared = self._kept if recipe_of(self._kernel.schema) is self._recipe else None
        return self._trial.judge(pinned, guessed and case.may_be_meaningless, shared, key)

    def _record(self, case: Case, verdict: Verdict) -> None:
        if verdict.no_answer:
            outcome = "compared only with the kernel itself" if verdict.ran else "left out"
            source = "" if verdict.no_answer.startswith("the kernel") else "the reference gave no answer: "
            self._gaps.setdefault(f"{outcome}, since {source}{verdict.no_answer.partition(':')[0]}", []).append(case)
            self._refusals.setdefault("reference", verdict.no_answer)
        for name in verdict.uncompared:
            self._gaps.setdefault(f"the reference gave no {name.partition('[')[0]}", []).append(case)
        self._ran[case.family, case.dtype] += verdict.ran
        self._compared += verdict.expected is not None and not set(verdict.expected).isdisjoint(
            self._output_names(verdict)
        )
        if verdict.fault is not None:
            failing = self._failing.setdefault(verdict.fault.kind, _Failing(case, verdict))
            failing.count += 1
            failing.dtypes[case.dtype] = None
            if case.size < failing.case.size:
                failing.case, failing.verdict = case, verdict

    def _output_names(self, verdict: Verdict) -> list[str]:
        return [name for name in verdict.expected or () if name.partition("[")[0] in self._kernel.schema.outputs]

    def _failure(self, kind: Kind, failing: _Failing) -> Failure:
        case, verdict = self._shrunk(kind, failing.case, failing.verdict)
        assert verdict.fault is not None
        trial, options = self._trial, {}
        if kind is Kind.WRONG and isinstance(trial.reference, FunctionReference) and verdict.expected is not None:
            options["reference"] = reference_source(trial.reference.name, verdict.expected)
        if trial.rtol is not None:
            options["rtol"] = repr(trial.rtol)
        arguments = (case.arguments(self._recipe) or {}) | ({"outputs": case.outputs} if case.outputs else {})
        return Failure(
            kernel=self._kernel.name,
            kind=kind,
            message=verdict.fault.message,
            case=str(case),
            count=failing.count,
            dtypes=list(failing.dtypes),
            code=snippet(self._kernel, case.inplace, arguments, trial.place, options),
        )

    def _shrunk(self, kind: Kind, case: Case, verdict: Verdict) -> tuple[Case, Verdict]:
        candidates = cases.smaller(case)
        for _ in range(0 if gpu_is_lost(self._trial.place) else _SHRINKING_TRIES):
            if (candidate := next(candidates, None)) is None:
                break
            pinned = self._planned(candidate)
            if not isinstance(pinned, str) and not pinned.objection:
                found = self._judge(candidate, pinned)
                if found.fault is not None and found.fault.kind is kind:
                    case, verdict, candidates = candidate, found, cases.smaller(candidate)
        return case, verdict

    def _if_unchecked(self) -> Iterator[Failure]:
        """A check that saw nothing must not pass."""
        message = None
        if not sum(self._ran.values()):
            reasons: Mapping[str, str] = self._refusals
            why = reasons.get("reference") or reasons.get(cases.TAILS) or next(iter(reasons.values()), "")
            message = f"no case could run: {why}. To supply them, {_ASK_FOR_ARGUMENTS}"
        elif isinstance(self._trial.reference, FunctionReference) and not self._compared:
            answered = any(gap.startswith("the reference gave no ") for gap in self._gaps)
            why = (
                f"it gave none of {', '.join(self._kernel.schema.outputs)}"
                if answered
                else self._refusals.get("reference", "")
            )
            message = f"nothing was compared with the reference: {why}"
        if message:
            yield Failure(kernel=self._kernel.name, kind=Kind.UNCHECKED, message=message)

    def _notes(self) -> Iterator[str]:
        ran = +self._ran
        if self._trial.reference is None:
            yield "its values: with no other reference, it was compared only with itself on plain copies"
        if missing := [dtype for dtype in self._kernel.dtypes if not any(each is dtype for _, each in ran)]:
            yield f"{', '.join(missing)}: no call with such a key was accepted"
        for family, reason in self._refusals.items():
            if family not in ("reference", "declined") and not any(each == family for each, _ in ran):
                yield f"{family}: {reason}"
        for reason, left in self._gaps.items():
            why = f" ({self._refusals['declined']})" if reason == "the kernel declined" else ""
            yield f"{counted(len(left), 'case')}, such as {left[0]}: {reason}{why}"
        if isinstance(self._recipe, Guesser):
            yield from self._unvaried()

    def _unvaried(self) -> Iterator[str]:
        op, variants = self._kernel.schema, {case.variant for case in self._tried}
        varied = {variant.removeprefix("with ").partition("=")[0] for variant in variants}
        optional = (name for name, spec in op.inputs.items() if spec.optional and name != op.key[0])
        if fixed := [name for name in (*optional, *op.attributes) if name not in varied]:
            yield f"other values of {', '.join(fixed)}; to supply them, {_ASK_FOR_ARGUMENTS}"


def _first_line(error: Exception) -> str:
    prefix = "" if isinstance(error, PhiError) else f"{type(error).__name__}: "
    return prefix + str(error).partition("\n")[0][:300]
