"""Put a kernel or a function through one call."""

import traceback
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from phi.core.dtype import DataType, dtype_of
from phi.core.errors import UnmetRequirementError
from phi.core.place import HOST, Place
from phi.registry.define.source import is_library_code
from phi.testing.calls.samples import Arguments, Sample, map_tensors, materialised, meta_of, tensors_in
from phi.testing.checker.cases.case import MIXED, Case
from phi.testing.checker.gradients.names import COMPILE, WANTED
from phi.testing.checker.guarded import Fault, Kind, Outputs
from phi.testing.checker.references import NoAnswer, Reference, TorchReference, first_line
from phi.testing.checker.report import Accuracy
from phi.testing.checker.subjects.subject import Call, Refused, Subject
from phi.testing.checker.values.comparison import Comparison, Difference
from phi.testing.checker.values.tolerances import are_equal, tolerance_of

NO_ANSWER = "the reference gave no answer"
_HINT = "; if the op is not meant for such arguments, raise in its shape inference"
_FUNCTIONS_HINT = "; if the function is not meant for such arguments, raise in it, or pass arguments="
_SPOILS_THE_OUTPUTS = Kind.OUT_OF_BOUNDS, Kind.UNWRITTEN, Kind.RAISES
_TOO_MANY_TO_BE_EQUAL_BY_CHANCE = 32

Kept = dict[Hashable, Any]


@dataclass
class Verdict:
    ran: bool = True
    faults: list[Fault] = field(default_factory=list)
    outputs: Outputs = field(default_factory=dict)
    compared: bool = False  # with the trial's reference
    difference: Difference | None = None
    gaps: dict[str, str] = field(default_factory=dict)  # what could not be seen, and why
    accuracy: list[Accuracy] = field(default_factory=list)

    def fault_of(self, kind: Kind) -> Fault | None:
        return next((each for each in self.faults if each.kind is kind), None)


class Trial:
    def __init__(self, subject: Subject, reference: Reference | None, rtol: float | None, kept: Kept) -> None:
        """`kept` holds the reference's answers, for the op's other kernels."""
        self.subject, self.reference, self.rtol, self._kept = subject, reference, rtol, kept
        self._is_random = False  # once seen, since a small call may repeat itself by chance

    def judge(self, call: Call, case: Case | None = None, repeats: bool = False, measures: bool = False) -> Verdict:
        """It `repeats` the call to compare the bits, and `measures` the errors of a call that passes.

        A case that may be meaningless counts only if the reference, or else the subject, can take it.
        """
        is_mixed, is_extreme = case is not None and case.family == MIXED, bool(case and case.values)
        doubtful = is_mixed or is_extreme or bool(case and case.may_be_meaningless and self.subject.guesses)
        dtype = case.dtype if case and is_mixed else call.dtype
        arguments = materialised(call.arguments)
        seen = _as_seen(arguments, call)
        answer = self._answer(call, case, seen)

        verdict, refused = Verdict(), isinstance(answer, NoAnswer) and answer.raised
        if isinstance(answer, NoAnswer):
            verdict.gaps[NO_ANSWER] = str(answer)
        elif doubtful and answer is not None and not answer.fits_dims_of(call.outputs):
            return Verdict(False, gaps={NO_ANSWER: "its results have other dims than the op's"})
        if doubtful and refused:
            return Verdict(False, gaps=verdict.gaps)
        try:
            verdict.outputs, faults = call.run(arguments, 0)
            verdict.faults += faults
        except UnmetRequirementError as error:
            return Verdict(False, gaps={"the op's own requirement refuses the values": first_line(error)})
        except Refused as reason:
            return Verdict(False, gaps={"it could not run": str(reason)})
        except Exception as error:
            if is_mixed and not gpu_is_lost(self.subject.place):
                return Verdict(False, gaps={"it raises for mixed dtypes": first_line(error)})
            if answer is None and not self.subject.declares_outputs:  # a function that fails on plain copies too
                refused = isinstance(self._compared_with(self.subject.itself(), call, seen), NoAnswer)
            if refused or (doubtful and not isinstance(answer, Comparison)):
                why = "the kernel raised, and no reference says that it should not"
                return Verdict(False, gaps={why: first_line(error)})
            verdict.faults.append(Fault(Kind.RAISES, _described(error)))

        if not any(each.kind in _SPOILS_THE_OUTPUTS for each in verdict.faults):
            if isinstance(answer, Comparison):
                self._compare(verdict, answer, dtype, measures)
            if not verdict.faults and (not isinstance(answer, Comparison) or answer.is_partial) and not is_extreme:
                self._compare_with_itself(verdict, call, arguments, seen, dtype)
        if repeats and not (verdict.faults or self._is_random):
            self._repeat(verdict, call, arguments)
        if case and is_mixed and not verdict.faults and case.subject not in call.conversions:
            self._look_for_narrowing(verdict, call, arguments, case)
        if doubtful and not is_extreme and len({tensor.shape for tensor in tensors_in(arguments)}) > 1:
            hint = _HINT if self.subject.declares_outputs else _FUNCTIONS_HINT
            if case and (case.shrunk_to or is_mixed or WANTED not in arguments):
                verdict.faults = [each._replace(message=each.message + hint) for each in verdict.faults]
        return verdict

    def _answer(self, call: Call, case: Case | None, seen: Arguments) -> Comparison | NoAnswer | None:
        if self.reference is None:
            return None
        if case is None:
            return self._compared_with(self.reference, call, seen)
        # A case and the tensors' metas decide their values.
        described = map_tensors(lambda _, x: x if isinstance(x, Sample) else meta_of(x, HOST), call.arguments)
        described.pop("outputs", None)
        rounded = [each for each in call.conversions.items() if each[1] is not call.dtype]
        key = self.reference, case.dims, case.view, case.subject, case.variant, case.values, repr(described), *rounded
        if key not in self._kept:
            self._kept[key] = self._compared_with(self.reference, call, seen, bool(case.values))
        return self._kept[key]  # type: ignore[no-any-return]

    def _compare(self, verdict: Verdict, answer: Comparison, dtype: DataType, measures: bool) -> None:
        for name in verdict.outputs:
            if name in answer.names:
                verdict.compared = True
            else:
                verdict.gaps[f"the reference gave no {name.partition('[')[0]}"] = ""
        verdict.difference = answer.difference(verdict.outputs, dtype)
        if verdict.difference is not None:
            verdict.faults.append(Fault(Kind.WRONG, verdict.difference.message))
        elif not self.subject.declares_outputs and (fault := _lacking(verdict.outputs, answer, dtype)):
            verdict.faults.append(fault)
        elif measures and not answer.is_partial:
            for name, output in verdict.outputs.items():
                if name in answer.names and output.is_floating_point():
                    error, own = answer.errors(name, output)
                    verdict.accuracy.append(Accuracy(output=name, dtype=dtype, error=error, reference_error=own))

    def _compare_with_itself(
        self, verdict: Verdict, call: Call, arguments: Arguments, seen: Arguments, dtype: DataType
    ) -> None:
        """On plain copies, amid other noise, and not compiled."""
        answer = self._compared_with(self.subject.itself(), call, seen)
        if isinstance(answer, Comparison) and (difference := answer.difference(verdict.outputs, dtype)):
            self._is_random = self._is_random or not are_equal(call.run(arguments, 0).outputs, verdict.outputs)
            if self._is_random:
                verdict.gaps["its results differ from run to run, which is a race unless it is random"] = ""
            else:
                verdict.faults.append(
                    Fault(Kind.WRONG, f"{difference.message}, against its own result on plain copies")
                )

    def _repeat(self, verdict: Verdict, call: Call, arguments: Arguments) -> None:
        try:
            again = call.run(arguments, 0).outputs
        except Exception as error:
            verdict.faults.append(Fault(Kind.UNREPEATABLE, f"the second run raised {first_line(error)}"))
            return
        if changed := [name for name, first in verdict.outputs.items() if not are_equal({name: first}, again)]:
            message = f"{changed[0]} has other bits on a second run; if that is meant, as with atomics, skip 'repeats'"
            verdict.faults.append(Fault(Kind.UNREPEATABLE, message))

    def _look_for_narrowing(self, verdict: Verdict, call: Call, arguments: Arguments, case: Case) -> None:
        """Rounding a float32 weight to the half type is within that type's tolerance, but it shows in the bits."""
        if not isinstance(self.reference, TorchReference):
            return
        half = case.dtype.torch_dtype
        rounded = map_tensors(lambda name, x: x.to(half).to(x.dtype) if name == case.subject else x, arguments)
        if not are_equal(verdict.outputs, call.run(rounded, 0).outputs):
            return
        try:
            before, after = (
                list(self.reference.answers(_as_seen(x, call), self.subject.place))[-1] for x in (arguments, rounded)
            )
        except NoAnswer:
            return
        for name, output in verdict.outputs.items():
            moved = (
                name in before
                and (before[name].to(output.dtype) != after[name].to(output.dtype)) & ~before[name].isnan()
            )
            if torch.as_tensor(moved).sum() >= _TOO_MANY_TO_BE_EQUAL_BY_CHANCE:
                message = (
                    f"{name} has the same bits when {case.subject} is rounded to {case.dtype}; the reference's has not"
                )
                verdict.faults.append(Fault(Kind.NARROWED, message, is_slight=output.itemsize <= half.itemsize))
                return

    def _compared_with(
        self, reference: Reference, call: Call, arguments: Arguments, is_extreme: bool = False
    ) -> Comparison | NoAnswer:
        rtol = self.subject.rtol if self.rtol is None else self.rtol
        try:
            return Comparison(reference, arguments, self.subject.place, rtol, call.terms(arguments), is_extreme)
        except NoAnswer as reason:
            return reason


def _as_seen(arguments: Arguments, call: Call) -> Arguments:
    """A reference gets the values that the kernel gets, after any override has rounded them."""
    dtypes = call.conversions
    given = {
        name: value
        for name, value in arguments.items()
        if name != COMPILE and (name, type(value)) != ("outputs", tuple)
    }
    return map_tensors(lambda name, x: x.to(dtypes[name].torch_dtype).to(x.dtype) if name in dtypes else x, given)


def _lacking(outputs: Outputs, answer: Comparison, dtype: DataType) -> Fault | None:
    """For a function, whose outputs and their dtypes nothing declares."""
    for name in answer.names:
        if name not in outputs:
            return Fault(Kind.WRONG, f"it gives no {name}, and the reference does", expected=(name, None))
        is_coarser = tolerance_of(outputs[name].dtype) > tolerance_of(dtype.torch_dtype) > 0
        if is_coarser and answer.is_exact_in_float64(name):
            message = f"{name} is {dtype_of(outputs[name].dtype)}, though the inputs are {dtype}"
            return Fault(Kind.WRONG, message, expected=(name, dtype.torch_dtype))
    return None


def gpu_is_lost(place: Place) -> bool:
    """After an illegal access a process can use the GPU no more."""
    try:
        if place.device.type == "cuda":
            torch.cuda.synchronize(place.device)
    except RuntimeError:
        return True
    return False


def _described(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_library_code(frame.filename)]
    where = f", at {frames[0].filename}:{frames[0].lineno}" if frames else ""
    return f"{type(error).__name__}{where}: {str(error).strip():.1000}"
