"""Cut an iteration into tiles, and the tiles into tasks. Nothing here depends on the machine, so neither do sums.

Tiles are wide where the operands agree on the fastest dimension. Where they do not, the rows start with the other one,
and tiles are square.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from phi.core.memory.iteration import Iteration
from phi.core.strides import Dims

AXES = 3
COLUMNS, ROWS, LAYERS = range(AXES)
# Each partial sum stands for about this many terms or more, which keeps them under 5% of a half type's memory.
TERMS = 128

Axes = tuple[Dims, Dims, Dims]
"""The iteration's dimensions that make up the columns, the rows and the layers, each fastest first."""


class Tiling(NamedTuple):
    """A tile spans some columns and rows of one layer. A task takes up to `steps` tiles in a row, `along` one axis."""

    axes: Axes
    tile: tuple[int, int]
    tiles: Dims  # on each axis
    along: int = COLUMNS
    steps: int = 1

    @property
    def tasks(self) -> Dims:
        return tuple(ceil_div(count, self.steps if axis == self.along else 1) for axis, count in enumerate(self.tiles))


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def length(iteration: Iteration, dims: Iterable[int]) -> int:
    return math.prod(iteration.sizes[dim] for dim in dims)


def summed_axes(axes: Axes, output: Dims) -> tuple[bool, ...]:
    return tuple(bool(dims) and not output[dims[0]] for dims in axes)


def is_transposed(axes: Axes, strides: Dims) -> bool:
    """Whether a view is faster along the rows than along the columns."""
    return bool(axes[ROWS]) and 0 < strides[axes[ROWS][0]] < strides[axes[COLUMNS][0]]


def kinds_of(outputs: Sequence[Dims]) -> list[tuple[bool, ...]]:
    """For each dimension, which outputs are summed over it."""
    return [tuple(not stride for stride in strides) for strides in zip(*outputs, strict=True)]


def choose_axes(iteration: Iteration, outputs: Sequence[Dims], first: int, second: int | None, run: int) -> Axes:
    """The columns start with the dimension `first`, and the rows with `second`; each takes more until it is `run` long.

    An output is summed over all of an axis or none of it. So where there are sums, each axis takes one kind of
    dimension, and all that is left of that kind.
    """
    everything = range(len(iteration.sizes))
    kinds = kinds_of(outputs)
    assert len(set(kinds)) <= AXES
    if second is not None and kinds[second] == kinds[first] and len(set(kinds)) == AXES:
        second = None
    free = [dim for dim in everything if dim not in (first, second)]

    def grown(start: int, order: Iterable[int], enough: float) -> Dims:
        dims = [start]
        for dim in order:
            if length(iteration, dims) < enough and dim in free and kinds[dim] == kinds[start]:
                free.remove(dim)
                dims.append(dim)
        return tuple(dims)

    shares_kind = len(set(kinds)) == 1 if second is None else kinds[second] == kinds[first]
    next_in_line = range(second) if second is not None and shares_kind and second > first else everything
    columns = grown(first, next_in_line, run if shares_kind else math.inf)
    if second is None:
        if not free:
            return columns, (), ()
        second = free.pop(0)
    rows = grown(second, (*iteration.crossing, *everything), math.inf if any(map(any, kinds)) else run)
    return columns, rows, tuple(free)


def with_steps(tiling: Tiling, summed: Sequence[tuple[bool, ...]], most_tasks: int, terms: int | None = None) -> Tiling:
    """A task adds at least `terms` values into each of its partial sums, and more to keep near `most_tasks`."""
    axes = [axis for axis in (LAYERS, ROWS, COLUMNS) if any(output[axis] for output in summed)]
    if not axes:
        return tiling
    along = LAYERS if LAYERS in axes else max(axes, key=lambda axis: tiling.tiles[axis] > 1)
    tiles, extent = tiling.tiles[along], (*tiling.tile, 1)[along]
    steps = max(ceil_div(terms or TERMS, extent), math.prod(tiling.tiles) // most_tasks)
    return tiling._replace(along=along, steps=ceil_div(tiles, max(tiles // steps, 1)))


def leaves(geometry: Any) -> list[Any]:
    """A loop takes its sizes and strides as nested tuples."""
    return [leaf for part in geometry for leaf in leaves(part)] if isinstance(geometry, tuple) else [geometry]


def map_leaves(geometry: Any, function: Callable[[Any], Any]) -> Any:
    if not isinstance(geometry, tuple):
        return function(geometry)
    return tuple.__new__(type(geometry), [map_leaves(part, function) for part in geometry])
