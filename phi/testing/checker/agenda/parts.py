"""Put the reports of a check's parts together."""

from collections.abc import Iterable

from phi.core.dtype import DataType
from phi.testing.checker.gradients.names import GRAD
from phi.testing.checker.guarded import Kind
from phi.testing.checker.report import Failure, Report
from phi.testing.checker.survey import NOTHING_RAN, ONLY_ITSELF


def as_gradients(backward: Report, known: Iterable[str] = ()) -> Report:
    """A gradient that could not be checked is a gap, and no failure. The `known` notes need no repeating."""
    unchecked = [each for each in backward.failures if each.kind == Kind.UNCHECKED]
    notes = [*map(_reason, unchecked), *(x for x in backward.not_covered if x not in set(known))]
    return backward.model_copy(
        update={
            "reference": None,
            "gradient_reference": None if unchecked else backward.reference,
            "failures": [each for each in backward.failures if each not in unchecked],
            "not_covered": [each if each.startswith("everything: ") else f"gradients: {each}" for each in notes],
            "accuracy": [each for each in backward.accuracy if each.output.endswith(GRAD)],
        }
    )


def as_an_extra(label: str, extra: Report) -> Report:
    """For a case or two beside a whole survey, of which only the faults matter, and whether they ran."""
    unchecked = [each for each in extra.failures if each.kind == Kind.UNCHECKED]
    notes = [f"{label}: {_reason(each)}" for each in unchecked]
    failures = [each for each in extra.failures if each not in unchecked]
    return Report(kernel=extra.kernel, cases=extra.cases, failures=failures, not_covered=notes)


def _reason(unchecked: Failure) -> str:
    """Without the advice, which is for a check in which nothing ran at all."""
    return unchecked.message.removeprefix(NOTHING_RAN).partition("; to supply")[0]


def complex_gap(dtypes: Iterable[DataType]) -> list[str]:
    listed = ", ".join(each for each in dtypes if each.is_complex)
    return [f"gradients: those in {listed}"] if listed else []


def joined(name: str, parts: Iterable[Report]) -> Report:
    """Of one kernel or function."""
    return Report.merged(name, [each.model_copy(update={"kernel": name}) for each in parts])


def without_doubts(own: Report) -> Report:
    """For a gradient kernel's own calls, once its backward passes have been compared with something."""
    failures = [each for each in own.failures if not each.message.startswith(NOTHING_RAN)]
    return own.model_copy(
        update={"failures": failures, "not_covered": [x for x in own.not_covered if x != ONLY_ITSELF]}
    )
