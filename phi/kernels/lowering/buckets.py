"""Trace a functor for the items of a call's lists.

A member is the items at one index, such as a param with its grad and state. A bucket is the members of like dtypes.
A step takes two passes. The first works out each member's scalars, and leaves them in float64 slots of scratch memory.
The second runs over the elements: of all flat members at once, and of each other one in the loops for single tensors.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import torch

from phi.compiler.graph import Graph, Level
from phi.compiler.schedule import schedule
from phi.core.dtype import DataType
from phi.core.flags import current_flags
from phi.core.meta import TensorMeta
from phi.core.strides import packed_like, same_walk
from phi.core.support.distinct import distinct_members
from phi.core.support.grouping import grouped
from phi.functor import Functor, Input, Output
from phi.kernels.lowering.functor_call import number_input
from phi.kernels.lowering.philox import Draws
from phi.registry.define.prepared import Addresses, Binding, Slot

DRAWS = "draws"
DRAW_SEED = "draw_seed"
DRAW_OFFSET = "draw_offset"
"""A functor that takes `draws` returns this scalar: where, in its item's stream, they are to come from."""
SLOT_BYTES = 8

Indices = npt.NDArray[np.int64]
Finish = Callable[[torch.Tensor, torch.Tensor], object]
"""Given the partial sums of a reduction, writes what the functor makes of their total."""


class BucketLaunch(Protocol):
    partial_sums: int

    def __call__(self, tensors: Sequence[torch.Tensor], addresses: Addresses, numbers: tuple[Any, ...]) -> torch.Tensor:
        """Returns its scratch memory. For a functor that is summed, that is the partial sums."""


class Likes(NamedTuple):
    """The members that have the same metas."""

    members: list[int]  # in the bucket
    metas: dict[str, TensorMeta]  # of the arguments that have elements
    flat: bool  # all of them lie in memory in one order, with no gaps
    numel: int


def buckets_of(functor: Functor, binding: Binding, compute_type: DataType | None = None) -> list["Bucket"]:
    columns = [slots.metas for slots in binding.lists.values()]
    by_dtypes = grouped(
        distinct_members(*columns), lambda members: tuple([metas[members[0]].dtype for metas in columns])
    )
    return [Bucket(functor, binding, groups, compute_type) for groups in by_dtypes.values()]


class Bucket:
    """The compute type is by default the first list's. A functor with a reduction is `summed`, and has a `finish`."""

    def __init__(
        self, functor: Functor, binding: Binding, groups: list[list[int]], compute_type: DataType | None = None
    ) -> None:
        self.binding = binding
        self.compatible = current_flags().use_accuracy_compatible_kernel
        lists = binding.lists
        self.dtypes = {name: slots.metas[groups[0][0]].dtype for name, slots in lists.items()}
        compute_type = compute_type or next(iter(self.dtypes.values())).compute_type
        self.scalars, self.elements, *after_sums = self._trace(functor, compute_type)
        self.summed = bool(after_sums)
        self.finish = after_sums[0] if after_sums else None
        self.drawn = DRAWS in self.elements.inputs
        passed = [name for name in self.scalars.output_names if name not in lists and name != DRAW_OFFSET]
        # The loops find an item's seed and offset as two int64s in a member.
        self.slots = [DRAW_SEED, DRAW_OFFSET, *passed] if DRAW_OFFSET in self.scalars.output_names else passed

        members = np.sort(np.concatenate(groups))
        self.members = len(members)
        self.seeds = np.array(binding.attributes.get("seeds") or range(members[-1] + 1), np.int64)[members]
        self.columns: dict[str, int] = {}  # of `positions`; in place, an output has its input's
        used: list[Sequence[int]] = []
        for program in (self.elements, self.scalars):
            for name in (*program.inputs, *program.output_names):
                if name in lists:
                    if lists[name].positions not in used:
                        used.append(lists[name].positions)
                    self.columns[name] = used.index(lists[name].positions)
        self.positions: Indices = np.ascontiguousarray(np.array(used, np.int64).reshape(len(used), -1)[:, members])

        walked = [name for name in (*self.elements.inputs, *self.elements.output_names) if name in lists]
        member_of = dict(zip(members.tolist(), range(self.members), strict=True))
        self.likes = []
        for group in groups if walked else ():
            metas = {name: lists[name].metas[group[0]] for name in walked}
            self.likes.append(Likes([member_of[member] for member in group], metas, *_flat_and_numel(*metas.values())))

    def flat_sizes(self) -> Indices:
        """The elements of each member, or 0 if it is not flat."""
        sizes = np.zeros(self.members, np.int64)
        for like in self.likes:
            sizes[like.members] = like.numel * like.flat
        return sizes

    def others(self, everything: bool = False) -> Iterator[tuple[list[int], Binding]]:
        """Members that are not flat, and the call of `elements` for one of them.

        Its addresses are the member's columns, and then its slots or its partial sum.
        """
        for members, metas, flat, numel in self.likes:
            if not numel or (flat and not everything):
                continue
            lead, width = next(iter(metas.values())), len(self.positions)
            cell = TensorMeta((), DataType.FLOAT64, lead.place)
            slots = {name: Slot(width + index, cell) for index, name in enumerate(self.slots)}
            slots |= {name: Slot(self.columns[name], meta) for name, meta in metas.items()}
            order = packed_like(lead.dims, lead.strides)  # as a flat member counts its elements
            slots[DRAWS] = Slot(width, Draws(lead.dims, DataType.UINT16, lead.place, order))
            outputs = {name: slots.get(name, Slot(width, cell)) for name in self.elements.output_names}
            yield members, Binding({name: slots[name] for name in self.elements.inputs}, outputs, {}, {}, {}, lead)

    def _trace(self, functor: Functor, compute_type: DataType) -> list[Graph]:
        binding = self.binding
        arguments: dict[str, Any] = {**binding.attributes, "compatible": self.compatible}
        arguments |= {name: number_input(name, binding, compute_type) for name in binding.numbers}
        arguments |= {name: slot and Input(slot.meta.dtype, False) for name, slot in binding.inputs.items()}
        arguments |= {name: Input(dtype, name not in functor.scalars) for name, dtype in self.dtypes.items()}
        arguments[DRAWS] = Input(DataType.UINT16, True)
        written = {name: Output(dtype) for name, dtype in self.dtypes.items() if name not in functor.scalars}
        first_with = {slots.positions[0]: name for name, slots in reversed(list(binding.lists.items()))}
        overwritten = tuple((name, first_with[slots.positions[0]]) for name, slots in binding.lists.items())
        wanted = frozenset((*binding.lists, *binding.outputs, DRAW_OFFSET))
        levels = dict.fromkeys(functor.scalars.intersection(self.dtypes), Level.TENSOR)
        return _split(functor.graph(compute_type, arguments, written, levels), wanted, functor.scalars, overwritten)


@functools.lru_cache(maxsize=256)
def _split(
    program: Graph, wanted: frozenset[str], early: frozenset[str], overwritten: tuple[tuple[str, str], ...]
) -> list[Graph]:
    scalars, elements, *later = schedule(program.only(wanted), early)
    return [scalars, elements.in_place(dict(overwritten)) if elements.outputs else elements, *later]


@functools.lru_cache(maxsize=4096)
def _flat_and_numel(*metas: TensorMeta) -> tuple[bool, int]:
    dims, order = metas[0].dims, packed_like(metas[0].dims, metas[0].strides)
    return all(same_walk(dims, meta.strides, order) for meta in metas), metas[0].numel


def first_blocks(sizes: Indices, block: int) -> tuple[Indices, int]:
    """Each member is cut into blocks of its own. The number of each one's first, and the count of them all."""
    blocks = -(-sizes // block)
    ends = np.cumsum(blocks)
    return ends - blocks, int(ends[-1])
