"""Trace a functor for the items of a call's lists.

A member is the items at one index, such as a param with its grad and state. A bucket is the members of like dtypes.
A round has two passes. The first works out each member's scalars, and leaves them in float64 slots of scratch memory.
The second runs over the elements: of all flat members at once, and of each other one `apart`. All rounds but the last
reduce each member's elements, into more slots.

Such a round writes nothing but scalars, so the last one computes the elements again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import torch

from phi.compiler.blocks import BLOCK, blocks_in, is_per_block, runs_of
from phi.compiler.graph import REDUCTIONS, Graph, Level
from phi.compiler.schedule import schedule
from phi.core.dtype import DataType
from phi.core.flags import current_flags
from phi.core.memory.selected_rows import RowsMeta
from phi.core.meta import TensorMeta
from phi.core.strides import packed_like, same_walk
from phi.core.support.distinct import distinct_members
from phi.core.support.grouping import grouped
from phi.functor import Functor, Input, Output
from phi.kernels.lowering.functor_call import number_input
from phi.registry.define.prepared import Addresses, Binding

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

    @property
    def lead(self) -> TensorMeta:
        return next(meta for name, meta in self.metas.items() if not is_per_block(name))


class Round(NamedTuple):
    scalars: Graph
    elements: Graph
    reductions: dict[str, bool]  # the outputs of `elements` if they are terms: True for a maximum, False for a sum


def buckets_of(
    functor: Functor, binding: Binding, compute_type: DataType | None = None, only: Sequence[int] | None = None
) -> list["Bucket"]:
    """Of all indices, or `only` of some."""
    columns = [slots.metas for slots in binding.lists.values()]
    alike = distinct_members(*(columns if only is None else ([metas[at] for at in only] for metas in columns)))
    alike = alike if only is None else [[only[at] for at in members] for members in alike]
    by_dtypes = grouped(alike, lambda members: tuple([metas[members[0]].dtype for metas in columns]))
    return [Bucket(functor, binding, groups, compute_type) for groups in by_dtypes.values()]


class Bucket:
    """The compute type is by default the first list's. A sum over the whole call is `summed`, and has a `finish`."""

    def __init__(
        self, functor: Functor, binding: Binding, groups: list[list[int]], compute_type: DataType | None = None
    ) -> None:
        self.binding = binding
        self.compatible = current_flags().use_accuracy_compatible_kernel
        lists = binding.lists
        self.dtypes = {name: slots.metas[groups[0][0]].dtype for name, slots in lists.items()}
        compute_type = compute_type or next(iter(self.dtypes.values())).compute_type
        self.rounds, self.finish = self._trace(functor, compute_type)
        self.summed = self.finish is not None
        self.drawn = any(DRAWS in each.elements.inputs for each in self.rounds)
        outputs = [name for each in self.rounds for name in (*each.scalars.output_names, *each.reductions)]
        passed = [] if self.summed else [name for name in outputs if name not in lists and name != DRAW_OFFSET]
        # The loops find an item's seed and offset as two int64s in a member.
        self.slots = [DRAW_SEED, DRAW_OFFSET, *passed] if DRAW_OFFSET in outputs else passed
        self.per_item = [name for name in binding.per_item if any(name in each.scalars.inputs for each in self.rounds)]

        self.indices = members = np.sort(np.concatenate(groups))  # in the call's lists
        self.members = len(members)
        self.seeds = np.array(binding.attributes.get("seeds") or range(members[-1] + 1), np.int64)[members]
        walked = _lists_in([each.elements for each in self.rounds], binding)
        self.columns: dict[str, int] = {}  # of `positions`; in place, an output has its input's
        used: list[Sequence[int]] = []
        # The last column tells whether a member takes part. One of scalars has an address even in an empty member.
        for name in (*walked, *_lists_in([each.scalars for each in self.rounds], binding)):
            if lists[name].positions not in used:
                used.append(lists[name].positions)
            self.columns[name] = used.index(lists[name].positions)
        self.positions: Indices = np.ascontiguousarray(np.array(used, np.int64).reshape(len(used), -1)[:, members])

        member_of = dict(zip(members.tolist(), range(self.members), strict=True))
        self.likes, self.has_scales = [], any(map(is_per_block, walked))
        for group in groups if walked else ():
            metas = {name: lists[name].metas[group[0]] for name in walked}
            whole = (meta for name, meta in metas.items() if not is_per_block(name))
            self.likes.append(Likes([member_of[member] for member in group], metas, *_flat_and_numel(*whole)))

    def flat_sizes(self) -> tuple[Indices, Indices]:
        """The elements of each member, or 0 if it is not flat; and the width of its rows.

        Only a member with scales has several. Its elements are counted as if each row were padded to whole blocks.
        """
        sizes, widths = np.zeros((2, self.members), np.int64)
        for like in self.likes:
            rows, width = runs_of(like.lead.dims) if self.has_scales else (1, like.numel)
            sizes[like.members] = like.flat * rows * (BLOCK * blocks_in(width) if self.has_scales else width)
            widths[like.members] = width
        return sizes, widths

    @torch.inference_mode()  # in which the scratch memory may have been made
    def reduce_across_shards(self, turn: Round, slots: torch.Tensor) -> None:
        """`slots` has a row for each member."""
        shards: Any = self.binding.attributes.get("shards")
        for is_maximum in sorted(set(turn.reductions.values())) if shards else ():
            chosen = [self.slots.index(name) for name, kind in turn.reductions.items() if kind == is_maximum]
            totals = torch.stack([slots[:, at] for at in chosen])
            for at, total in zip(chosen, shards.reduced(totals, is_maximum), strict=True):
                slots[:, at] = total

    def _trace(self, functor: Functor, compute_type: DataType) -> tuple[list[Round], Graph | None]:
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


def _lists_in(programs: list[Graph], binding: Binding) -> list[str]:
    return [name for each in programs for name in (*each.inputs, *each.output_names) if name in binding.lists]


@functools.lru_cache(maxsize=256)
def _split(
    program: Graph, wanted: frozenset[str], early: frozenset[str], overwritten: tuple[tuple[str, str], ...]
) -> tuple[list[Round], Graph | None]:
    program = program.only(wanted)
    *passes, last_scalars, last = schedule(program, early)
    rounds = [
        Round(scalars, elements, {name: name.startswith("max") for name in elements.output_names})
        for scalars, elements in zip(passes[::2], passes[1::2], strict=True)
    ]
    if any(node.level is Level.CALL for node in program.nodes_of(*REDUCTIONS).values()):
        return rounds, last_scalars
    return [*rounds, Round(last_scalars, last.in_place(dict(overwritten)) if last.outputs else last, {})], None


@functools.lru_cache(maxsize=4096)
def _flat_and_numel(*metas: TensorMeta) -> tuple[bool, int]:
    dims, order = metas[0].dims, packed_like(metas[0].dims, metas[0].strides)
    flat = all(same_walk(dims, meta.strides, order) and not isinstance(meta, RowsMeta) for meta in metas)
    return flat, metas[0].numel


def first_blocks(sizes: Indices, block: int) -> tuple[Indices, int]:
    """Each member is cut into blocks of its own. The number of each one's first, and the count of them all."""
    blocks = -(-sizes // block)
    ends = np.cumsum(blocks)
    return ends - blocks, int(ends[-1])
