"""The order in which to visit a set of views, for any backend. Sizes and strides here list the fastest first."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from phi.core.memory.footprint import Footprint
from phi.core.strides import Dims, memory_order

# An operand that repeats each element this often along the fastest dimensions is cheap in any order.
_ENOUGH_REUSE = 32
# Leaves room for the masked end of a last tile.
_LARGEST_NARROW_INDEX = 2**31 - 2**16


class Iteration(NamedTuple):
    """No size is 1, and no two neighbouring dimensions could be one, unless it is `folded`."""

    sizes: Dims
    strides: tuple[Dims, ...]  # of each operand; 0 where an input is broadcast, or an output is summed
    crossing: Dims  # the dimensions in the order of the largest operand that has another fastest one, if any has
    folded: bool = False  # a few rows, which are the second dimension, are to be taken as one long row

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def is_flat(self) -> bool:
        """It is one run, with no gaps in any operand."""
        return all(strides in ((), (1,)) for strides in self.strides)

    @property
    def needs_64_bits(self) -> bool:
        spans = (Footprint(self.sizes, strides, itemsize=1).span for strides in self.strides)
        return max(self.numel, *spans) > _LARGEST_NARROW_INDEX


def own_sizes(sizes: Dims, strides: Dims) -> Dims:
    """With 1 where an input is broadcast, or an output is summed."""
    return tuple(size if stride else 1 for size, stride in zip(sizes, strides, strict=True))


def plan_iteration(dims: Dims, operands: tuple[Dims, ...]) -> Iteration:
    """`operands` are strides over `dims`, none of which is 0. The first of the largest operands sets the order."""
    used = [axis for axis, size in enumerate(dims) if size != 1]
    sizes = tuple(dims[axis] for axis in used)
    views = [tuple(strides[axis] for axis in used) for strides in operands]
    by_size = sorted(range(len(views)), key=lambda operand: -math.prod(own_sizes(sizes, views[operand])))

    starts: list[int] = []  # the fastest axis of each merged dimension
    merged: list[int] = []
    for axis in memory_order(sizes, [views[operand] for operand in by_size]):
        if starts and all(strides[axis] == strides[starts[-1]] * merged[-1] for strides in views):
            merged[-1] *= sizes[axis]
        else:
            starts.append(axis)
            merged.append(sizes[axis])
    strides = tuple(tuple(view[axis] for axis in starts) for view in views)
    return Iteration(tuple(merged), strides, _crossing(merged, [strides[operand] for operand in by_size]))


def _crossing(sizes: Sequence[int], operands: Sequence[Dims]) -> Dims:
    for strides in operands:
        own_order = tuple(sorted((dim for dim, stride in enumerate(strides) if stride), key=strides.__getitem__))
        if own_order and own_order[0] != min(own_order) and math.prod(sizes[: min(own_order)]) < _ENOUGH_REUSE:
            return own_order
    return ()
