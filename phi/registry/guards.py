"""The checks that no plan can settle, since they depend on addresses, autograd or the stream."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, count
from operator import add, lt, mul, ne
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from phi.core.backing import check_backed
from phi.core.distinct import map_distinct
from phi.core.errors import InvalidArgumentError
from phi.core.meta import NumberMeta
from phi.core.place import HOST
from phi.core.torch_internals import is_recording_a_graph, tensors_are_faked
from phi.registry.call import Call, naming
from phi.registry.form import CallForm
from phi.registry.plan import Plan
from phi.registry.prepared import Addresses, Mask
from phi.registry.source import caller

_REMEMBERED_ADDRESSES = 512  # sets of them, for each plan


class MemoryGuard:
    """Refuses a tensor whose memory is gone or too small, and an in-place target that overlaps another argument."""

    def __init__(self, form: CallForm, call: Call, targets: Iterable[int]) -> None:
        self._op = form.name
        self._call = call
        self._operands = call.tensor_operands
        self._targets = frozenset(targets)
        self._pointwise = call.op.pointwise
        self.cleared: set[tuple[int, ...]] = set()  # addresses that have passed
        self._backed: tuple[int, ...] = (-1,) * len(self._operands)  # the last addresses that had enough storage
        self._spans = map_distinct(lambda operand: operand.footprint.span, self._operands)
        if call.op.meta_only:  # their memory is never touched
            touched = (name.partition("[")[0] not in call.op.meta_only for name in call.tensor_names)
            self._spans = list(map(mul, self._spans, touched))

    def check(self, tensors: Sequence[Any], addresses: tuple[int, ...]) -> None:
        self._check_storage(tensors, addresses)
        # Ranges are disjoint if each start, in order, is past the end before it.
        if self._targets and any(map(lt, sorted(addresses)[1:], sorted(map(add, addresses, self._spans)))):
            self._check_overlap(addresses, self._spans)
        if len(self.cleared) >= _REMEMBERED_ADDRESSES:
            self.cleared.clear()
        self.cleared.add(addresses)

    def _check_storage(self, tensors: Sequence[Any], addresses: tuple[int, ...]) -> None:
        """Of the tensors that have moved, as a resized storage does."""
        for position in compress(count(), map(ne, addresses, self._backed)):
            tensor, span, operand = tensors[position], self._spans[position], self._operands[position]
            if span and not operand.foreign:
                start = tensor.storage_offset() * operand.footprint.itemsize
                if addresses[position] <= start or tensor.untyped_storage().nbytes() < start + span:
                    with naming(self._op):
                        check_backed(self._call.tensor_names[position], tensor)
        self._backed = addresses

    def _suspects(self, addresses: Sequence[int], spans: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Each target, with each other tensor whose range of addresses meets its own."""
        open_ranges: dict[bool, list[int]] = {True: [], False: []}  # of targets, and of the rest
        for position in sorted((at for at, span in enumerate(spans) if span), key=addresses.__getitem__):
            written = position in self._targets
            for kind in (True, False) if written else (True,):
                open_ranges[kind] = [at for at in open_ranges[kind] if addresses[at] + spans[at] > addresses[position]]
                yield from ((at, position) if kind else (position, at) for at in open_ranges[kind])
            open_ranges[written].append(position)

    def _check_overlap(self, addresses: Sequence[int], spans: Sequence[int]) -> None:
        for target, other in self._suspects(addresses, spans):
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
    """The check of overlap for thousands of tensors, with NumPy."""

    def __init__(self, form: CallForm, call: Call, written: Mask) -> None:
        super().__init__(form, call, np.flatnonzero(written).tolist())
        self._pointwise = False  # a kernel may take the items in any order
        self.all_spans = np.array(self._spans, np.int64)
        self._has_empty = not self.all_spans.all()
        self._passed = b""

    def check_all(self, addresses: Addresses, taking_part: Mask | None) -> None:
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
        if on_host and name not in call.op.meta_only:
            return f"{name} is on the host"
    for name, position in (*route.inputs.items(), *route.outputs.items(), *route.results.items()):
        if route.metas[position].place == HOST and name not in call.op.meta_only:
            return f"{name} would be on the host"
    if call.lists and any(meta.place == HOST for meta in route.metas[len(call.tensor_operands) :]):
        return "an item of a list would be on the host"
    return None
