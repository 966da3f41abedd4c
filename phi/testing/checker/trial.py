"""Put one kernel through one call."""

import traceback
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from phi.core.errors import UnmetRequirementError
from phi.core.place import Place
from phi.registry.define.kernel import Kernel
from phi.registry.define.source import is_library_code
from phi.testing.calls.pinned import Pinned, pin
from phi.testing.calls.samples import Arguments, map_tensors, materialised, meta_of
from phi.testing.checker.comparison import Comparison, Difference, are_equal, tolerance_of
from phi.testing.checker.guarded import Fault, Kind, Outputs, run_guarded
from phi.testing.checker.references import KernelReference, NoAnswer, Reference, first_line

NO_ANSWER = "the reference gave no answer"
_HINT = "; if the op is not meant for such arguments, raise in its shape inference"


@dataclass
class Verdict:
    ran: bool = True
    fault: Fault | None = None
    outputs: Outputs = field(default_factory=dict)
    compared: bool = False  # with the trial's reference
    difference: Difference | None = None
    gaps: dict[str, str] = field(default_factory=dict)  # what could not be seen, and why


class Trial:
    def __init__(self, kernel: Kernel, place: Place, reference: Reference | None, rtol: float | None) -> None:
        self.kernel, self.place, self.reference, self.rtol = kernel, place, reference, rtol
        self._is_random = False  # once seen, since a small call may repeat itself by chance

    def pin(self, arguments: Arguments, inplace: bool = False) -> Pinned:
        return pin(self.kernel, inplace, arguments, partial(meta_of, place=self.place))

    def judge(
        self, pinned: Pinned, doubtful: bool = False, kept: dict[Hashable, Any] | None = None, key: Hashable = None
    ) -> Verdict:
        """A `doubtful` call counts only if the reference, or else the kernel, can take it.

        `kept` holds, under `key`, what the reference gave for the same arguments before.
        """
        arguments = materialised(dict(zip(pinned.form.positions, pinned.values, strict=True)))
        given = pinned.form.tensors(tuple(arguments.values()))
        arguments.pop("outputs", None)
        # The reference gets the values that the kernel gets, after any override has rounded them.
        dtypes = {copy.argument.partition("[")[0]: copy.target.dtype for copy, *_ in pinned.plan.route.before}
        seen = map_tensors(
            lambda name, x: x.to(dtypes[name].torch_dtype).to(x.dtype) if name in dtypes else x, arguments
        )
        kept = {} if kept is None else kept
        key = key, *(each for each in dtypes.items() if each[1] is not pinned.plan.key.dtype)
        if key not in kept:
            kept[key] = self.reference and self._compared_with(self.reference, seen)
        answer: Comparison | NoAnswer | None = kept[key]

        verdict, refused = Verdict(), isinstance(answer, NoAnswer) and answer.raised
        if isinstance(answer, NoAnswer):
            verdict.gaps[NO_ANSWER] = str(answer)
        elif doubtful and answer is not None and not answer.fits_dims_of(pinned.plan.outputs):
            return Verdict(False, gaps={NO_ANSWER: "its results have other dims than the op's"})
        if doubtful and refused:
            return Verdict(False, gaps=verdict.gaps)
        try:
            verdict.outputs, verdict.fault = run_guarded(pinned, given)
        except UnmetRequirementError as error:
            return Verdict(False, gaps={"the op's own requirement refuses the values": first_line(error)})
        except Exception as error:
            if refused or (doubtful and not isinstance(answer, Comparison)):
                return Verdict(
                    False, gaps={"the kernel raised, and no reference says that it should not": first_line(error)}
                )
            verdict.fault = Fault(Kind.RAISES, _described(error))

        if verdict.fault is None and isinstance(answer, Comparison):
            self._compare(verdict, answer, pinned)
        elif verdict.fault is None:
            self._compare_with_itself(verdict, pinned, given, seen)
        if verdict.fault is not None and doubtful and len({tensor.shape for tensor in given}) > 1:
            verdict.fault = verdict.fault._replace(message=verdict.fault.message + _HINT)
        return verdict

    def _compare(self, verdict: Verdict, answer: Comparison, pinned: Pinned) -> None:
        for name in verdict.outputs:
            if name in answer.names:
                verdict.compared = True
            else:
                verdict.gaps[f"the reference gave no {name.partition('[')[0]}"] = ""
        verdict.difference = answer.difference(verdict.outputs, pinned.plan.key.dtype)
        if verdict.difference is not None:
            verdict.fault = Fault(Kind.WRONG, verdict.difference.message)

    def _compare_with_itself(self, verdict: Verdict, pinned: Pinned, given: Sequence[Any], seen: Arguments) -> None:
        """On plain copies, and amid other noise."""
        answer = self._compared_with(KernelReference(self.kernel, self.place), seen)
        if isinstance(answer, Comparison) and (difference := answer.difference(verdict.outputs, pinned.plan.key.dtype)):
            self._is_random = self._is_random or not are_equal(run_guarded(pinned, given)[0], verdict.outputs)
            if self._is_random:
                verdict.gaps["its results differ from run to run, which is a race unless it is random"] = ""
            else:
                verdict.fault = Fault(Kind.WRONG, f"{difference.message}, against its own result on plain copies")

    def _compared_with(self, reference: Reference, arguments: Arguments) -> Comparison | NoAnswer:
        rule = self.kernel.schema.rule  # its matrices are bfloat16, whatever the key is
        rtol = tolerance_of(torch.bfloat16) if self.rtol is None and rule and rule.on_matrices else self.rtol
        try:
            return Comparison(reference, arguments, self.place, rtol, _size_of_terms(self.kernel, arguments))
        except NoAnswer as reason:
            return reason


def _size_of_terms(kernel: Kernel, arguments: Arguments) -> float:
    """For a gradient over rows. That of a constant row, or of a row of one, is what is left of such terms."""
    forward = kernel.schema.gradient_of
    if forward is None or forward.saving is None:
        return 0
    incoming = (arguments.get(f"d{name}") for name in forward.outputs)
    return max((each.abs().max().item() for each in incoming if each is not None and each.numel()), default=0)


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
