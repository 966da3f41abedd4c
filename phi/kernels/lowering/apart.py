"""Run the members of a bucket that are not flat, each in the loops for single tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch

from phi.compiler.blocks import LANE
from phi.compiler.graph import Graph
from phi.core.dtype import DataType
from phi.core.memory.allocation import allocate
from phi.core.meta import TensorMeta
from phi.core.strides import packed_like
from phi.kernels.lowering.buckets import DRAWS, SLOT_BYTES, Bucket, Likes, Round
from phi.kernels.lowering.philox import Draws
from phi.registry.define.prepared import Addresses, Binding, Slot


class SingleLoop(Protocol):
    def __call__(self, tensors: Sequence[Any], addresses: tuple[int, ...], numbers: tuple[Any, ...], /) -> None: ...


_Loop = TypeVar("_Loop", bound=SingleLoop)


class Apart(Generic[_Loop]):
    """For one round. A loop's addresses are the member's columns, its slots, and then where its terms go."""

    def __init__(
        self,
        bucket: Bucket,
        turn: Round,
        width: int,
        prepare: Callable[[Graph, Binding], _Loop],
        everything: bool = False,
    ) -> None:
        """Scratch memory has `width` slots for each member."""
        self._bucket, self._turn, self._width = bucket, turn, width
        self._members: list[tuple[int, _Loop, list[TensorMeta]]] = []
        for likes in bucket.likes if turn.elements.outputs else ():
            if likes.numel and (everything or not likes.flat):
                binding = self._binding(likes)
                terms = [] if bucket.summed else [binding.outputs[name].meta for name in turn.reductions]
                loop = prepare(turn.elements, binding)
                self._members += [(member, loop, terms) for member in likes.members]
        self._positions = {member: bucket.positions[:, member].tolist() for member, _, _ in self._members}

    def __len__(self) -> int:
        return len(self._members)

    def loops(self, addresses: Addresses, scratch: torch.Tensor) -> Iterator[tuple[_Loop, tuple[int, ...]]]:
        """Of the members that take part, with their addresses up to the terms."""
        return ((loop, own) for member, loop, _ in self._members if (own := self._own(member, addresses, scratch)))

    def run(
        self,
        tensors: Sequence[Any],
        addresses: Addresses,
        scratch: torch.Tensor,
        numbers_of: Callable[[int], tuple[Any, ...]] = lambda _: (),
    ) -> None:
        """In a bucket that is summed, scratch memory ends with a partial sum for each member here."""
        bucket = self._bucket
        for index, (member, loop, metas) in enumerate(self._members, -len(self._members)):
            if own := self._own(member, addresses, scratch):
                terms = [scratch[index]] if bucket.summed else list(map(allocate, metas))
                items = [tensors[at] for at in self._positions[member]]
                loop(items, (*own, *map(torch.Tensor.data_ptr, terms)), numbers_of(member))
                if metas:
                    self._reduce(terms, scratch[member * self._width :])
            elif bucket.summed:
                scratch[index].zero_()

    @torch.inference_mode()  # in which the scratch memory may have been made
    def _reduce(self, terms: list[torch.Tensor], slots: torch.Tensor) -> None:
        for (name, is_maximum), each in zip(self._turn.reductions.items(), terms, strict=True):
            slots[self._bucket.slots.index(name)] = each.amax() if is_maximum else each.sum()

    def _own(self, member: int, addresses: Addresses, scratch: torch.Tensor) -> tuple[int, ...]:
        columns = list(map(addresses.item, self._positions[member]))
        first = scratch.data_ptr() + SLOT_BYTES * member * self._width
        slots = range(first, first + SLOT_BYTES * len(self._bucket.slots), SLOT_BYTES)
        return (*columns, *slots) if columns[-1] else ()

    def _binding(self, likes: Likes) -> Binding:
        bucket, program = self._bucket, self._turn.elements
        lead, width = likes.lead, len(bucket.positions)
        cell = TensorMeta((), DataType.FLOAT64, lead.place)
        slots = {name: Slot(width + index, cell) for index, name in enumerate(bucket.slots)}
        slots |= {name: Slot(bucket.columns[name], meta) for name, meta in likes.metas.items()}
        order = packed_like(lead.dims, lead.strides)  # as a flat member counts its elements
        slots[DRAWS] = Slot(width, Draws(lead.dims, DataType.UINT16, lead.place, order))
        outputs = {name: slots[name] for name in program.output_names if name in likes.metas}
        for index, (name, at) in enumerate(program.outputs if self._turn.reductions else ()):
            terms = TensorMeta(lead.dims, program.instructions[at].dtype, lead.place, order)
            outputs[name] = Slot(width + len(bucket.slots) + index, cell if bucket.summed else terms)
        return Binding({name: slots[name] for name in program.inputs if name != LANE}, outputs, {}, {}, {}, lead)
