"""Put one kernel through one call."""

import traceback
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import torch

from phi.core.place import Place
from phi.registry.kernel import Kernel
from phi.registry.source import is_library_code
from phi.testing.comparison import Comparison
from phi.testing.guarded import Fault, Kind, Outputs, run_guarded
from phi.testing.pinned import Pinned, pin, tensors_of
from phi.testing.references import KernelReference, NoAnswer, Reference
from phi.testing.samples import Arguments, map_tensors, materialised, meta_of

_HINT = "; if the op is not meant for such arguments, raise in its shape inference"


class Verdict(NamedTuple):
    ran: bool
    fault: Fault | None = None
    no_answer: str = ""  # why the reference was not compared with
    expected: Outputs | None = None
    uncompared: tuple[str, ...] = ()  # outputs that the reference lacks


class Trial:
    def __init__(self, kernel: Kernel, place: Place, reference: Reference | None, rtol: float | None) -> None:
        self.kernel, self.place, self.reference, self.rtol = kernel, place, reference, rtol

    def pin(self, arguments: Arguments, inplace: bool = False) -> Pinned:
        return pin(self.kernel, inplace, arguments, partial(meta_of, place=self.place))

    def judge(
        self, pinned: Pinned, doubtful: bool = False, kept: dict[Hashable, Any] | None = None, key: Hashable = None
    ) -> Verdict:
        """A `doubtful` call counts only if the reference, or else the kernel, can take it.

        `kept` holds, under `key`, what the reference gave for the same arguments before.
        """
        arguments = materialised(dict(zip(pinned.form.positions, pinned.values, strict=True)))
        given = tensors_of(pinned.form, tuple(arguments.values()))
        arguments.pop("outputs", None)
        narrowed = {each.argument.partition("[")[0]: each.target.dtype for each, *_ in pinned.plan.route.before}
        seen = map_tensors(
            lambda name, x: x.to(narrowed[name].torch_dtype).to(x.dtype) if name in narrowed else x, arguments
        )

        kept, key = (
            {} if kept is None else kept,
            (key, *(each for each in narrowed.items() if each[1] is not pinned.plan.key.dtype)),
        )
        if key not in kept:
            kept[key] = self._compared_with(self.reference, seen) if self.reference else ""
        comparison, no_answer = (None, kept[key]) if isinstance(kept[key], str) else (kept[key], "")
        dims = {name: meta.dims for name, meta in pinned.plan.outputs.items() if hasattr(meta, "dims")}
        if doubtful and comparison is not None and not comparison.fits_dims_of(dims):
            return Verdict(False, no_answer="its results have other dims than the op's")
        try:
            outputs, fault = run_guarded(pinned, given)
        except Exception as error:
            if "it raised" in no_answer or (doubtful and comparison is None):
                return Verdict(False, no_answer=no_answer or f"the kernel raised {type(error).__name__}")
            outputs, fault = {}, Fault(Kind.RAISES, _described(error))

        against = ""
        if fault is None and comparison is None:
            itself = self._compared_with(KernelReference(self.kernel, self.place), seen)
            comparison, against = None if isinstance(itself, str) else itself, " from its own result on plain copies"
        if fault is None and comparison is not None:
            wrong = comparison.difference(outputs, pinned.plan.key.dtype)
            fault = Fault(Kind.WRONG, wrong.replace(" is expected", f" is expected{against}")) if wrong else None
        if fault is not None and doubtful and len({tensor.shape for tensor in given}) > 1:
            fault = fault._replace(message=fault.message + _HINT)
        expected = None if against or comparison is None else comparison.expected
        uncompared = () if expected is None else tuple(name for name in outputs if name not in expected)
        return Verdict(True, fault, no_answer, expected, uncompared)

    def _compared_with(self, reference: Reference, arguments: Arguments) -> Comparison | str:
        try:
            return Comparison(reference, arguments, self.place, self.rtol)
        except NoAnswer as reason:
            return str(reason)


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
