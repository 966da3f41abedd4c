"""Fit the CPU's tile loop to an iteration. A tile lies within the first dimension of its columns and of its rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from phi.core.memory.iteration import Iteration
from phi.kernels.cpu.loop_spec import Reach
from phi.kernels.lowering.passes import Stream
from phi.kernels.lowering.tiling import (
    COLUMNS,
    LAYERS,
    ROWS,
    TERMS,
    Axes,
    Tiling,
    ceil_div,
    choose_axes,
    is_transposed,
    length,
    summed_axes,
    with_steps,
)

_SHORT_ROW = 8  # vectors along it would be mostly empty
_TILE_ELEMENTS = 1 << 14
_WIDEST_STAGED = 1024
_WIDEST_SUMMED = 2048
_TRANSPOSED_HEIGHT = 64
_STACK_BYTES = 1 << 16  # for a thread's staged tiles and running sums. A stack of 160 KiB will do
_NARROWEST_BUFFER = 64  # its rows are padded
SUM_BYTES, GROUP_BYTES = 8, 4  # of a running sum, and of its latest terms
_MOST_TASKS = 256
_QUICK_SUM = 1 << 17  # one thread adds up so many elements sooner than it wakes the others and adds their sums


class Dimension(NamedTuple):
    size: Any
    count: Any  # of tiles
    strides: Any  # of each stream, in bytes


class Axis(NamedTuple):
    tiles: Any
    tasks: Any
    task_strides: Any  # of each stream, in bytes
    dims: tuple[Dimension, ...]


class Geometry(NamedTuple):
    """Integers on the way in, and LLVM values while the loop is generated."""

    width: Any
    height: Any
    steps: Any
    chunk: Any  # tasks that a thread claims at a time
    axes: tuple[Axis, ...]


def choose_tiling(iteration: Iteration, inputs: Sequence[Stream], outputs: Sequence[Stream]) -> Tiling:
    sizes, crossing = iteration.sizes, iteration.crossing
    first, second = 0, crossing[0] if crossing else None
    if sizes[0] < _SHORT_ROW:
        longer = max((*crossing[:1], *range(len(sizes))), key=lambda dim: min(sizes[dim], 4 * _SHORT_ROW))
        first, second = (longer, 0) if sizes[longer] > sizes[0] else (first, second)
    axes = choose_axes(iteration, [output.strides for output in outputs], first, second, run=1)
    summed = [summed_axes(axes, output.strides) for output in outputs]
    tile = _tile(iteration, axes, {stream.position: stream for stream in (*inputs, *outputs)}, summed)
    tiles = tuple(
        ceil_div(length(iteration, dims[:1]), extent) * length(iteration, dims[1:])
        for dims, extent in zip(axes, (*tile, 1), strict=True)
    )
    quick = len(inputs) == 1 and iteration.numel <= _QUICK_SUM
    return with_steps(Tiling(axes, tile, tiles), summed, 1 if quick else _MOST_TASKS)


def reach_of(axes: Axes, stream: Stream) -> Reach:
    step = stream.strides[axes[COLUMNS][0]]
    if step <= 1:
        return Reach.DENSE if step else Reach.ONE_ELEMENT
    return Reach.TRANSPOSED if axes[ROWS] and stream.strides[axes[ROWS][0]] == 1 else Reach.SCATTERED


def geometry_of(iteration: Iteration, tiling: Tiling, streams: Sequence[Stream]) -> Geometry:
    def dimension(dim: int, extent: int) -> Dimension:
        size = iteration.sizes[dim]
        return Dimension(
            size, ceil_div(size, extent), tuple(each.strides[dim] * each.dtype.itemsize for each in streams)
        )

    axes = tuple(
        Axis(
            tiling.tiles[axis],
            tiling.tasks[axis],
            tuple(each.task_strides[axis] * each.dtype.itemsize for each in streams),
            tuple(dimension(dim, extent if dim == dims[0] else 1) for dim in dims),
        )
        for axis, (dims, extent) in enumerate(zip(tiling.axes, (*tiling.tile, 1), strict=True))
    )
    return Geometry(*tiling.tile, tiling.steps, ceil_div(_TILE_ELEMENTS, math.prod(tiling.tile) * tiling.steps), axes)


def _tile(
    iteration: Iteration, axes: Axes, streams: dict[int, Stream], summed: Sequence[tuple[bool, ...]]
) -> tuple[int, int]:
    columns, rows = (length(iteration, dims[:1]) for dims in axes[:2])
    staged = [stream for stream in streams.values() if reach_of(axes, stream).is_staged]
    stack = sum(stream.dtype.itemsize for stream in staged) + SUM_BYTES * summed.count((False, False, True))
    area = min(_TILE_ELEMENTS, _power_of_two_within(_STACK_BYTES // max(stack, 1)))

    sums_each_column = any(any(each) and not each[COLUMNS] for each in summed)
    widest = _WIDEST_STAGED if staged else _WIDEST_SUMMED if sums_each_column and rows > 1 else area
    if column_sums := sum(each[ROWS] and not each[COLUMNS] for each in summed):
        widest = min(widest, _STACK_BYTES // ((SUM_BYTES + GROUP_BYTES) * column_sums))
    # A task sums along one axis. On another, each tile leaves partial sums of its own.
    if any(each[ROWS] for each in summed) and any(each[LAYERS] for each in summed):
        widest = min(widest, max(area // min(rows, TERMS), _SHORT_ROW))
    elif any(is_transposed(axes, stream.strides) for stream in staged):
        widest = min(widest, area // min(rows, _TRANSPOSED_HEIGHT, math.isqrt(area)))
    width = min(columns, _power_of_two_within(min(widest, area)))
    return width, min(rows, max(_power_of_two_within(area // max(width, _NARROWEST_BUFFER)), 2))


def _power_of_two_within(count: int) -> int:
    return 1 << count.bit_length() - 1
