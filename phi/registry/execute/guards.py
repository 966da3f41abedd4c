"""The checks that no plan can settle, since they depend on addresses, autograd or the stream."""

import warnings
from collections.abc import Iterable, Sequence
from operator import add, lt, mul
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from phi.core.errors import InvalidArgumentError, naming
from phi.core.memory.backing import check_backed
from phi.core.memory.overlap import suspects
from phi.core.meta import NumberMeta
from phi.core.place import HOST
from phi.core.support.distinct import map_distinct
from phi.core.support.picking import picker
from phi.core.torch_internals import is_recording_a_graph, tensors_are_faked
from phi.registry.define.prepared import Addresses, Mask
from phi.registry.define.source import caller
from phi.registry.plan.call import Call
from phi.registry.plan.form import CallForm
from phi.registry.plan.route import Plan, Route

_REMEMBERED_ADDRESSES = 512  # sets of them, for each plan
_storage, _offset = torch.Tensor.untyped_storage, torch.Tensor.storage_offset


class MemoryGuard:
    """Refuses a tensor whose memory is gone or too small, and an in-place target that overlaps another argument."""

    def __init__(self, form: CallForm, call: Call, route: Route, targets: Iterable[int]) -> None:
        self._op = form.name
        self._call = call
        self._operands = call.tensor_operands
        self._targets = frozenset(targets)
        self._pointwise = call.op.pointwise
        self.cleared: set[tuple[int, ...]] = set()  # addresses that have passed
        self._spans = map_distinct(lambda operand: operand.footprint.span, self._operands)
        if route.unread:
            touched = (name.partition("[")[0] not in route.unread for name in call.tensor_names)
            self._spans = list(map(mul, self._spans, touched))
        # A storage may be resized and come to lie where it did, so no address vouches for its size.
        self.sized = [
            (at, operand.footprint.itemsize, span)
            for at, (operand, span) in enumerate(zip(self._operands, self._spans, strict=True))
            if span and not operand.foreign
        ]

    def check(self, tensors: Sequence[Any], addresses: tuple[int, ...]) -> None:
        for at, itemsize, span in self.sized:
            start = tensors[at].storage_offset() * itemsize
            # Without memory, a view has its offset for an address.
            if addresses[at] <= start or len(tensors[at].untyped_storage()) < start + span:
                self._check_backed(at, tensors)
        if addresses in self.cleared:  # a training loop's allocator keeps handing out the same ones
            return
        # Ranges are disjoint if each start, in order, is past the end before it.
        if self._targets and any(map(lt, sorted(addresses)[1:], sorted(map(add, addresses, self._spans)))):
            self._check_overlap(addresses, self._spans)
        if len(self.cleared) >= _REMEMBERED_ADDRESSES:
            self.cleared.clear()
        self.cleared.add(addresses)

    def _check_backed(self, position: int, tensors: Sequence[Any]) -> None:
        with naming(self._op):
            check_backed(self._call.tensor_names[position], tensors[position])

    def _check_overlap(self, addresses: Sequence[int], spans: Sequence[int]) -> None:
        views = {at: (addresses[at], self._operands[at].footprint) for at, span in enumerate(spans) if span}
        for target, other in suspects(views, self._targets):
            here, there = addresses[target], addresses[other]
            written, read = self._operands[target].footprint, self._operands[other].footprint
            if self._pointwise and here == there and other not in self._targets and written.is_same_view(read):
                continue
            if written.overlaps(here, read, there):
                names = self._call.tensor_names
                raise InvalidArgumentError(
                    f"{self._op}: {names[target]} is written in place, but overlaps {names[other]} in memory; "
                    "give each its own tensor"
                )


class ListMemoryGuard(MemoryGuard):
    """The same for thousands of tensors, with NumPy."""

    def __init__(self, form: CallForm, call: Call, route: Route, written: Mask) -> None:
        super().__init__(form, call, route, np.flatnonzero(written).tolist())
        self._pointwise = False  # a kernel may take the items in any order
        self.all_spans = np.array(self._spans, np.int64)
        self._has_empty = not self.all_spans.all()
        self._passed = b""
        self._sized = np.array(self.sized, np.int64).reshape(-1, 3).T
        self._pick_sized = picker(self._sized[0].tolist())

    def check_all(self, tensors: Sequence[Any], addresses: Addresses, taking_part: Mask | None) -> None:
        (positions, itemsizes, spans), picked = self._sized, self._pick_sized(tensors)
        starts = np.fromiter(map(_offset, picked), np.int64, len(picked)) * itemsizes
        held = np.fromiter(map(len, map(_storage, picked)), np.int64, len(picked))
        short = (held < starts + spans) | (addresses[positions] <= starts)
        for at in positions[short if taking_part is None else short & taking_part[positions]]:
            self._check_backed(at, tensors)
        key = addresses.tobytes()
        if key == self._passed and taking_part is None:
            return
        spans = self.all_spans if taking_part is None else self.all_spans * taking_part
        starts, ends = addresses.copy(), addresses + spans
        if self._has_empty or taking_part is not None:
            starts, ends = starts[spans > 0], ends[spans > 0]
        if self._targets:
            starts.sort()
            ends.sort()
            if (starts[1:] < ends[:-1]).any():
                self._check_overlap(addresses.tolist(), spans.tolist())
        if taking_part is None:
            self._passed = key


def refuse_tangents(op: str, names: Sequence[str], tensors: Sequence[Any]) -> None:
    for name, tensor in zip(names, tensors, strict=True):
        if isinstance(tensor, torch.Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
            raise InvalidArgumentError(f"{op}: {name} carries a forward-mode tangent, which the op would drop")


def check_torch_modes(form: CallForm) -> None:
    """A tracer is no error, since the call may be inside a function that the tracer records as a whole."""
    if tensors_are_faked():
        raise InvalidArgumentError(f"{form.name}: new tensors get no memory under FakeTensorMode, so no kernel can run")
    if is_recording_a_graph():
        message = f"{form.name}: a tracer cannot see this call, and may keep its results as constants"
        warnings.warn(message, stacklevel=caller()[1])


def host_state(call: Call, plan: Plan) -> str | None:
    """What in a GPU call happens on the host, where a CUDA graph would not repeat it."""
    route = plan.route
    if plan.fallback:
        return "the call falls back to a CPU kernel"
    for name, metas in call.distinct_metas.items():
        on_host = any(meta.place == HOST and not isinstance(meta, NumberMeta) for meta in metas)
        if on_host and name not in route.unread:
            return f"{name} is on the host"
    for name, position in (*route.inputs.items(), *route.outputs.items(), *route.results.items()):
        if route.metas[position].place == HOST and name not in route.unread:
            return f"{name} would be on the host"
    if call.lists and any(meta.place == HOST for meta in route.metas[len(call.tensor_operands) :]):
        return "an item of a list would be on the host"
    return None
