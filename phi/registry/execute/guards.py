"""The checks that no plan can settle, since they depend on addresses, numbers, autograd or the stream.

Each is stated once. A condition that every call tests is an expression, so that a shortcut can print it for each of
its tensors, and NumPy can apply it to thousands.
"""

import itertools
import warnings
from collections.abc import Iterable, Sequence
from itertools import chain, compress
from operator import add, lt
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError, naming
from phi.core.memory.backing import check_backed, check_can_allocate
from phi.core.memory.footprint import Footprint
from phi.core.memory.foreign import Foreign
from phi.core.memory.overlap import suspects
from phi.core.meta import NumberMeta
from phi.core.place import HOST
from phi.core.support.picking import picker
from phi.core.support.printed_code import define_function
from phi.core.torch_internals import forward_ad_may_be_on, func_transform_is_on, is_recording_a_graph, tensors_are_faked
from phi.registry.define.prepared import Addresses, Mask
from phi.registry.define.source import caller
from phi.registry.plan.call import Call
from phi.registry.plan.form import CallForm
from phi.registry.plan.route import Plan, Route

LACKS_MEMORY = "({address} <= (start := {offset} * {itemsize})) | ({held} < start + {span})"
"""A storage may be resized and come to lie where it did. Without any memory, a view has its offset for an address."""

_TOO_FEW_FOR_NUMPY = 8
_REMEMBERED_ADDRESSES = 512  # sets of them, for each shortcut

_storage, _offset = torch.Tensor.untyped_storage, torch.Tensor.storage_offset
_FIELDS = "address", "offset", "itemsize", "held", "span"
_lacks_memory = define_function(
    "lacks_memory",
    f"def lacks_memory({', '.join(_FIELDS)}):\n    return {LACKS_MEMORY.format(**{x: x for x in _FIELDS})}\n",
    {},
)


class MemoryGuard:
    """Refuses a tensor whose memory is gone or too small, and an in-place target that overlaps another argument."""

    def __init__(self, name: str, call: Call, route: Route) -> None:
        self._name, self._call = name, call
        self.targets = frozenset(chain(route.targets.values(), *route.lists.targets.values()))
        self._pointwise = call.op.pointwise and not call.lists  # a kernel may take a list's items in any order
        operands, spans = call.tensor_operands, call.touched_spans(route.unread)
        self.spans = np.array(spans, np.int64)
        self._has_empty = 0 in spans
        self.sized = [at for at, span in enumerate(spans) if span and not operands[at].foreign]
        self._pick_sized, self._positions = picker(self.sized), np.array(self.sized, np.int64)
        self._itemsizes = np.array([operands[at].footprint.itemsize for at in self.sized], np.int64)
        self._sized_spans = self.spans[self._positions]
        self._passed = b""

    def check(self, tensors: Sequence[Any], addresses: Addresses, taking_part: Mask | None = None) -> None:
        for at in self._without_memory(tensors, addresses):
            if taking_part is None or taking_part[at]:
                with naming(self._name):
                    check_backed(self._call.tensor_names[at], tensors[at])
        if not self.targets or ((key := addresses.tobytes()) == self._passed and taking_part is None):
            return
        spans = self.spans if taking_part is None else self.spans * taking_part
        starts, ends = addresses, addresses + spans
        if self._has_empty or taking_part is not None:
            starts, ends = starts[spans > 0], ends[spans > 0]
        if (np.sort(starts)[1:] < np.sort(ends)[:-1]).any():
            self._refuse_overlap(tensors, addresses.tolist(), spans.tolist())
        if taking_part is None:
            self._passed = key

    def clear(
        self, tensors: Sequence[Any], addresses: tuple[int, ...], spans: Sequence[int], cleared: set[Any]
    ) -> None:
        """The check for overlap on a few tensors of any size. A training loop keeps meeting the same addresses."""
        if any(map(lt, sorted(addresses)[1:], sorted(map(add, addresses, spans)))):
            self._refuse_overlap(tensors, addresses, spans)
        if len(cleared) >= _REMEMBERED_ADDRESSES:
            cleared.clear()
        cleared.add(addresses)

    def has_memory(self, position: int, tensor: torch.Tensor) -> bool:
        span, held = self.spans.item(position), len(tensor.untyped_storage())
        return not (span and _lacks_memory(tensor.data_ptr(), tensor.storage_offset(), tensor.itemsize, held, span))

    def _without_memory(self, tensors: Sequence[Any], addresses: Addresses) -> Iterable[int]:
        if len(self.sized) <= _TOO_FEW_FOR_NUMPY:
            return [at for at in self.sized if not self.has_memory(at, tensors[at])]
        picked, positions = self._pick_sized(tensors), self._positions
        offsets = np.fromiter(map(_offset, picked), np.int64, len(picked))
        held = np.fromiter(map(len, map(_storage, picked)), np.int64, len(picked))
        short: Mask = _lacks_memory(addresses[positions], offsets, self._itemsizes, held, self._sized_spans)
        return positions[short]

    def _refuse_overlap(self, tensors: Sequence[Any], addresses: Sequence[int], spans: Sequence[int]) -> None:
        """Only worth asking if some range starts before the one in front of it ends."""
        views = {at: (addresses[at], _footprint(tensors[at])) for at, span in enumerate(spans) if span}
        for target, other in suspects(views, self.targets):
            (here, written), (there, read) = views[target], views[other]
            if self._pointwise and here == there and other not in self.targets and written.is_same_view(read):
                continue
            if written.overlaps(here, read, there):
                names = self._call.tensor_names
                raise InvalidArgumentError(
                    f"{self._name}: {names[target]} is written in place, but overlaps {names[other]} in memory; "
                    "give each its own tensor"
                )


def _footprint(tensor: torch.Tensor | Foreign) -> Footprint:
    return tensor.footprint if isinstance(tensor, Foreign) else Footprint.of_tensor(tensor)


def check_numbers(form: CallForm, dtype: DataType, numbers: tuple[Any, ...]) -> None:
    """The op's own check, which also sees the key's dtype."""
    if check := form.op.check_number:
        try:
            for name, number in zip(form.number_names, numbers):  # noqa: B905  (strict= costs time)
                check(name, number, dtype)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{form.name}: {error}") from error.__cause__


def with_tangent(tensors: Sequence[Any]) -> int | None:
    """The position of the first that carries a forward-mode tangent."""
    duals = (isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    return next(compress(itertools.count(), duals), None) if forward_ad_may_be_on() else None


def check_torch_modes(name: str) -> None:
    """For a call that runs where it is. A tracer is no error, since it may record the calling function as a whole."""
    if tensors_are_faked():
        raise InvalidArgumentError(f"{name}: new tensors get no memory under FakeTensorMode, so no kernel can run")
    if func_transform_is_on():
        with naming(name):
            check_can_allocate()
    if is_recording_a_graph():
        message = f"{name}: a tracer cannot see this call, and may keep its results as constants"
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
