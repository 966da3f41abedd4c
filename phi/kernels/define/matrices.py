"""A kernel over lists whose functor hands a value through a function of whole matrices, as Muon's does.

The functor runs twice on each stack of equal shapes. First it only gives that value. Then it takes the function's
result, and writes all else. So each item has taken the whole step or none of it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.core.memory.allocation import allocate
from phi.core.meta import TensorMeta
from phi.core.strides import Dims
from phi.core.support.distinct import map_distinct
from phi.core.support.grouping import grouped
from phi.functor import Functor
from phi.kernels.define.lists import ListLoops, prepare_members
from phi.kernels.lowering.tiling import ceil_div
from phi.registry.define.kernel import those_taken
from phi.registry.define.prepared import Addresses, Binding, ListLaunch, Slots
from phi.registry.run import run

MATRIX, MATRIX_OUT, MATRIX_DIMS = "matrix", "matrix_out", ("matrix_rows", "matrix_columns")
_LARGEST_STACK = 1 << 27  # elements, unless one item has more. It bounds the extra memory, and still fills a GPU


def matrix_dims(dims: Dims) -> tuple[int, int]:
    """Three dimensions are a stack of matrices, and more are one of (out, rest)."""
    return (dims[-2], dims[-1]) if len(dims) <= 3 else (dims[0], math.prod(dims[1:]))


def prepare_matrices(
    function: Callable[..., torch.Tensor], functor: Functor, loops: ListLoops, binding: Binding
) -> ListLaunch:
    lists, params = binding.lists, binding.lists["param"]
    shards: Any = binding.attributes["shards"]
    wholes = shards.dims if shards else [meta.dims for meta in params.metas]
    apply = partial(function, **those_taken(function, dict(binding.attributes)))
    # The stacks' addresses go after the call's, but for the last, which may be that of its own norm.
    singles = [slot.position for slot in (*binding.inputs.values(), *binding.outputs.values()) if slot]
    end = 1 + max(*singles, 0, *(max(slots.positions) for slots in lists.values()))
    metas = map_distinct(lambda meta: TensorMeta(meta.dims, DataType.BFLOAT16, meta.place), params.metas)
    stacked = Slots(range(end, end + len(metas)), metas)
    numbers = {**binding.numbers, **{name: at for at, name in enumerate(MATRIX_DIMS, len(binding.numbers))}}
    read = {name: slots for name, slots in lists.items() if not name.endswith("_out")}
    halves = ({**read, MATRIX_OUT: stacked}, {**lists, MATRIX: stacked})
    stacks: list[Any] = [
        (
            members,
            *(prepare_members(functor, loops, replace(binding, numbers=numbers, lists=x), members) for x in halves),
        )
        for members in _stacks(wholes)
    ]
    counts = np.array(lists["step"].positions)

    def on_whole(dims: Dims, items: torch.Tensor) -> torch.Tensor:
        if not items.numel():
            return items
        matrices = items.view(-1, *matrix_dims(dims))
        with torch.autocast(items.device.type, enabled=False):
            result = apply(matrices)
        if not isinstance(result, torch.Tensor) or (result.shape, result.device) != (matrices.shape, matrices.device):
            raise InvalidArgumentError(f"{function.__name__} must return a tensor of the shape and device it is given")
        result = result if result.dtype is items.dtype else run("phi::cast", result, dtype=items.dtype)
        return (result if result.is_contiguous() else run("phi::contiguous", result)).view(items.shape)

    def launch(tensors: Sequence[Any], addresses: Addresses, given: tuple[Any, ...]) -> None:
        tensors = [*tensors[:end], *[None] * len(metas), tensors[-1]]
        for members, before, after in stacks:
            if present := [member for member in members if addresses[counts[member]]]:
                dims, meta = wholes[members[0]], metas[members[0]]
                own = np.concatenate((addresses[:end], np.zeros(len(metas), np.int64), addresses[-1:]))
                places, offsets = end + np.array(present), np.arange(len(present)) * meta.nbytes
                sized = (*given, *map(float, matrix_dims(dims)))
                stack = allocate(TensorMeta((len(present), *meta.dims), meta.dtype, meta.place))
                own[places] = stack.data_ptr() + offsets
                before(tensors, own, sized)
                work = partial(on_whole, dims)
                stack = shards.on_whole(work, stack, dims) if _splits_matrices(shards, dims) else work(stack)
                own[places] = stack.data_ptr() + offsets
                after(tensors, own, sized)

    return launch


def _splits_matrices(shards: Any, dims: Dims) -> bool:
    split = [placement.dim for placement in shards.placements if not placement.is_replicate()] if shards else []
    return any(dim or len(dims) != 3 for dim in split)


def _stacks(wholes: Sequence[Dims]) -> Iterator[list[int]]:
    """By the whole dims, so that all ranks make the same."""
    for dims, members in grouped(range(len(wholes)), wholes.__getitem__).items():
        count = ceil_div(len(members), max(_LARGEST_STACK // max(math.prod(dims), 1), 1))
        yield from (each.tolist() for each in np.array_split(members, count))
