"""Why a copy is needed, and what to change so that it is not."""

from collections.abc import Sequence
from typing import NamedTuple

from phi.core.dtype import DataType
from phi.core.layout import Layout
from phi.core.meta import TensorMeta
from phi.core.place import HOST, Backend, Place
from phi.core.strides import Dims, row_major
from phi.core.support.lazy import lazy
from phi.registry.define.kernel import Unavailable
from phi.registry.define.key import KernelKey
from phi.registry.plan.call import Operand
from phi.registry.plan.route import Candidate, TransformKind


class Change(NamedTuple):
    kind: TransformKind
    reason: str
    advice: str


class Advisor:
    """For one call, whose first candidate has won."""

    def __init__(self, key: KernelKey, candidates: Sequence[Candidate], fallback: bool) -> None:
        self._key, self._kernel, self._losers = key, candidates[0].kernel, candidates[1:]
        self.fallback = fallback

    def place(self, given: Place, needed: Place) -> Change:
        advice = self._no_fallback if self.fallback else f"keep it on {needed}"
        return Change(TransformKind.BACKEND, f"it is on {given}, and the kernel needs {needed}", advice)

    def result(self, made_on: Place, home: Place) -> Change:
        if home == HOST:
            why, advice = "the first input is a NumPy array", "make the first input a torch tensor"
        else:
            why, advice = "a CPU kernel ran for a GPU call", self._no_fallback
        return Change(TransformKind.BACKEND, f"{made_on} to {home}: {why}", advice)

    def dtype(self, given: DataType, needed: DataType) -> Change:
        advice = f"create it as {needed}, or add {given} to the kernel's override"
        return Change(TransformKind.DTYPE, f"it is {given}, and the kernel needs {needed}", advice)

    def foreign(self, operand: Operand) -> Change:
        assert operand.foreign is not None
        return Change(TransformKind.LAYOUT, *operand.foreign)

    def signs(self, operand: Operand) -> Change:
        advice = self._with_strided_rival("apply .resolve_conj().resolve_neg() once, where it is made", True)
        return Change(TransformKind.LAYOUT, f"it {operand.obstacle}", advice)

    def strides(self, meta: TensorMeta, needed: Dims) -> Change:
        reason = f"it has strides {meta.strides}, and the {self._kernel.layout} kernel needs {needed}"
        order = "row-major" if needed == row_major(meta.dims) else "channels-last"
        return Change(TransformKind.LAYOUT, reason, self._with_strided_rival(f"keep it {order}", False))

    def _with_strided_rival(self, advice: str, with_signs: bool) -> str:
        rivals = [each for each in self._rivals if each.kernel.layout is Layout.STRIDED]
        if rival := next((each for each in rivals if each.kernel.reads_signs or not with_signs), None):
            return f"{advice}, or let {rival.kernel.name} read it in place ({rival.reason})"
        return advice if with_signs else f"{advice}, or register a STRIDED kernel"

    @lazy
    def _no_fallback(self) -> str:
        if rival := next((each for each in self._rivals if each.kernel.backend is Backend.GPU), None):
            return f"let {rival.kernel.name} run ({rival.reason})"
        return f"register a GPU kernel for {self._key.dtype}, or keep the call's tensors on the host"

    @lazy
    def _rivals(self) -> list[Candidate]:
        """The losers that serve the call's backend and dtype, the most like the winner first."""
        backends = (self._key.backend, Backend.ALL_BACKEND)
        fitting = (each for each in self._losers if each.kernel.backend in backends)
        rivals = [each for each in fitting if self._key.dtype in each.kernel.dtypes and not each.kernel.in_torch_ops]
        level = self._kernel.priority
        return sorted(
            rivals, key=lambda each: (isinstance(each.reason, Unavailable), abs(each.kernel.priority - level))
        )
