"""The checks that no plan can settle, since they depend on addresses, autograd or the stream."""

import itertools
import warnings
from collections.abc import Sequence
from operator import add, lt
from typing import Any

import torch
from torch.autograd import forward_ad

from phi.core.errors import InvalidArgumentError
from phi.core.place import HOST
from phi.core.torch_internals import is_recording_a_graph
from phi.registry.call import Call
from phi.registry.form import CallForm
from phi.registry.plan import Plan
from phi.registry.source import caller

# A view of freed storage has its offset for an address, and no offset is this large.
_FAR_FROM_NULL = 1 << 40
_REMEMBERED_ADDRESSES = 1024  # sets of them, for each plan


class MemoryGuard:
    """Refuses a tensor whose memory is gone, and an in-place target that overlaps another argument."""

    def __init__(self, form: CallForm, call: Call, plan: Plan) -> None:
        self._op = form.name
        self._names = form.tensor_names
        self._operands = [call.operands[name] for name in self._names]
        self._targets = frozenset(plan.route.targets.values())
        self._pointwise = call.op.pointwise
        self.cleared: set[tuple[int, ...]] = set()  # addresses that have passed
        # The memory of a meta_only input is never touched.
        self._spans = [
            0 if name in call.op.meta_only else operand.footprint.span
            for name, operand in zip(self._names, self._operands, strict=True)
        ]

    def check(self, tensors: Sequence[Any], addresses: tuple[int, ...]) -> None:
        starts = sorted(addresses)
        if starts and starts[0] < _FAR_FROM_NULL:
            self._check_storage(tensors, addresses)
        # Ranges are disjoint if each start, in order, is past the end before it.
        if self._targets and any(map(lt, starts[1:], sorted(map(add, addresses, self._spans)))):
            self._check_overlap(addresses)
        if len(self.cleared) >= _REMEMBERED_ADDRESSES:
            self.cleared.clear()
        self.cleared.add(addresses)

    def _check_storage(self, tensors: Sequence[Any], addresses: tuple[int, ...]) -> None:
        for position, address in enumerate(addresses):
            if address >= _FAR_FROM_NULL or not self._spans[position] or self._operands[position].foreign:
                continue
            if not tensors[position].untyped_storage().data_ptr():
                raise InvalidArgumentError(f"{self._op}: {self._names[position]} has no memory; its storage was freed")

    def _check_overlap(self, addresses: tuple[int, ...]) -> None:
        used = [position for position, span in enumerate(self._spans) if span]
        for target, other in itertools.product(sorted(self._targets.intersection(used)), used):
            here, there = addresses[target], addresses[other]
            if target == other or here + self._spans[target] <= there or there + self._spans[other] <= here:
                continue
            written, read = self._operands[target].footprint, self._operands[other].footprint
            if self._pointwise and here == there and other not in self._targets and written.is_same_view(read):
                continue
            if written.overlaps(here, read, there):
                raise InvalidArgumentError(
                    f"{self._op}: {self._names[target]} is written in place, but overlaps {self._names[other]} in "
                    "memory; give each its own tensor"
                )


def refuse_tangents(form: CallForm, tensors: Sequence[Any]) -> None:
    for name, tensor in zip(form.tensor_names, tensors, strict=True):
        if isinstance(tensor, torch.Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
            raise InvalidArgumentError(f"{form.name}: {name} carries a forward-mode tangent, which the op would drop")


def warn_if_recorded(form: CallForm) -> None:
    """No error, since the call may be inside a function that the tracer records as a whole."""
    if is_recording_a_graph():
        message = f"{form.name}: a tracer cannot see this call, and may keep its results as constants"
        warnings.warn(message, stacklevel=caller()[1])


def host_state(form: CallForm, call: Call, plan: Plan) -> str | None:
    """What in a GPU call happens on the host, where a CUDA graph would not repeat it."""
    route = plan.route
    if plan.fallback:
        return "the call falls back to a CPU kernel"
    for name in form.tensor_names:
        if call.operands[name].meta.place == HOST and name not in call.op.meta_only:
            return f"{name} is on the host"
    for name, position in (*route.inputs.items(), *route.outputs.items(), *route.results.items()):
        if route.metas[position].place == HOST and name not in call.op.meta_only:
            return f"{name} would be on the host"
    return None
