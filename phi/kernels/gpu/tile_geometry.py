"""Fit the tile loop to an iteration: the tile's shape, how each tensor is reached, and the integers that it takes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from phi.core.dtype import DataType
from phi.core.iteration import Iteration
from phi.core.strides import Dims
from phi.kernels.gpu.loop_spec import GENERAL, LINEAR, STILL, VECTOR_BYTES, Access, Nest
from phi.kernels.passes import Pass, Stream
from phi.kernels.tiling import (
    COLUMNS,
    LAYERS,
    ROWS,
    TERMS,
    Tiling,
    ceil_div,
    choose_axes,
    is_transposed,
    length,
    summed_axes,
    with_steps,
)

# Below this many elements the launch takes longer than the work, so few variants are worth compiling.
SMALL = 1 << 16
_SMALL_TILE = 32, 32
# Widths and heights. These and the warps are the best of a sweep on an H200, in bfloat16 and float32.
_ONE_ROW = 1024, 1
_ROW_TILE = 256, 8
_SQUARE_TILE = 64, 64
_SUM_TILE = 128, 16
_NARROW_SUM_TILE = 32, 64  # gives more tasks, for fewer than _FEW_ELEMENTS
_FEW_ELEMENTS = 1 << 22
_ELEMENTS_PER_WARP = 512
# An axis takes more dimensions until it is this long. Each costs a division, and saves masked lanes.
_LONG_AXIS = 1024
_SQUARE_AXIS = 128
_MOST_TASKS = 1 << 13
# Where rows start within a Philox block, a group of so many draws takes one call more than it fills.
_SKEWED_DRAWS = 8


def choose_tiling(iteration: Iteration, inputs: Sequence[Stream], outputs: Sequence[Stream]) -> Tiling:
    crossing, strides = iteration.crossing, [output.strides for output in outputs]
    second, run = (crossing[0], _SQUARE_AXIS) if crossing else (None, _LONG_AXIS)
    axes = choose_axes(iteration, strides, 0, second, run)
    summed = [summed_axes(axes, output) for output in strides]
    lengths = [length(iteration, dims) for dims in axes]
    tile = _tile(iteration, lengths, summed)
    tiling = Tiling(axes, tile, tuple(map(ceil_div, lengths, (*tile, 1))))
    if all(map(any, summed)):
        return with_steps(tiling, summed, _MOST_TASKS)
    # Beside a full-size output short tasks are best, and a square tile is fastest alone. Wide types can afford that.
    alone = crossing and all(stream.dtype.itemsize >= 4 for stream in inputs)
    return with_steps(tiling, summed, math.prod(tiling.tiles), TERMS // 2 if alone else TERMS)


def _tile(iteration: Iteration, lengths: Sequence[int], summed: Sequence[tuple[bool, ...]]) -> tuple[int, int]:
    if lengths[ROWS] == 1:
        return _ONE_ROW
    if iteration.numel < SMALL:
        return _SMALL_TILE
    columns, rows, layers = map(any, zip(*summed, strict=True))
    if rows and not columns and iteration.numel < _FEW_ELEMENTS:
        width, height = _NARROW_SUM_TILE
    else:
        width, height = _SQUARE_TILE if iteration.crossing else _SUM_TILE if rows or layers else _ROW_TILE
    area = width * height
    # A task sums along one axis. On another, each tile leaves partial sums of its own.
    if len({output for output in summed if any(output)}) > 1:
        if rows and layers:
            width, height = area // TERMS, TERMS
        elif width < TERMS:
            width, height = TERMS, area // TERMS
    most_columns, most_rows = (1 << (count - 1).bit_length() for count in lengths[:LAYERS])
    if most_columns < width:
        return most_columns, area // most_columns
    return (area // most_rows, most_rows) if most_rows < height else (width, height)


def nest_of(work: Pass, tiling: Tiling) -> Nest:
    iteration, steps = work.iteration, dict(work.program.outputs)
    groups = work.inputs.values(), work.outputs.values()
    walked = [stream for group in groups for stream in group if all(stream.strides) and not stream.drawn]
    shortest = VECTOR_BYTES // max((stream.dtype.itemsize for stream in walked), default=1)
    reads, writes = (tuple(_access(iteration, tiling, stream, shortest) for stream in group) for group in groups)
    if not iteration.crossing:
        # Each thread reads a broadcast row from the cache, which beats passing it through shared memory.
        reads = tuple(replace(each, rows=GENERAL) if each.rows == STILL != each.columns else each for each in reads)
    sum_types = tuple(
        _sum_type(work.program.instructions[steps[name]].dtype) if any(summed_axes(tiling.axes, each.strides)) else ""
        for name, each in work.outputs.items()
    )
    columns, rows = (
        max((each.vector for each in reads + writes if each.transposed == transposed), default=1)
        for transposed in (False, True)
    )
    along = tiling.along if tiling.steps > 1 else -1
    return Nest(*tiling.tile, columns, rows, reads, writes, sum_types, along, iteration.needs_64_bits)


def warps_of(nest: Nest) -> int:
    """A sum across fewer warps is cheaper, unless its terms would fill the registers."""
    if set(nest.sum_types) & {"float32", "int32"}:
        return 4
    return max(nest.width * nest.height // _ELEMENTS_PER_WARP, 4)


def geometry_of(work: Pass, tiling: Tiling) -> Any:
    """For each axis its length, tiles, tasks and dimensions; the outputs' task strides; and the steps of a task."""
    streams = (*work.inputs.values(), *work.outputs.values())
    sizes = work.iteration.sizes

    def dimension(dim: int) -> Any:
        return sizes[dim], *_reciprocal(sizes[dim]), tuple(stream.strides[dim] for stream in streams)

    axes = tuple(
        (length(work.iteration, dims), tiles, tasks, tuple(map(dimension, dims)))
        for dims, tiles, tasks in zip(tiling.axes, tiling.tiles, tiling.tasks, strict=True)
    )
    return axes, tuple(output.task_strides for output in work.outputs.values()), tiling.steps


def _sum_type(dtype: DataType) -> str:
    return "int32" if dtype is DataType.BOOL else dtype.value


def _reciprocal(size: int) -> tuple[int, int]:
    """m, as an int32, and s such that `n // size == (high_word(n * m) + n) >> s` for every n below 2^31."""
    shift = (size - 1).bit_length()
    multiplier = (((1 << shift) - size) << 32) // size + 1
    return (multiplier ^ 1 << 31) - (1 << 31), shift


def _access(iteration: Iteration, tiling: Tiling, stream: Stream, shortest: int) -> Access:
    """Masks and draws take the `shortest` vector of the full-size tensors, so that a thread has the same elements."""
    axes, strides, small = tiling.axes, stream.strides, iteration.numel < SMALL
    runs = [_run(iteration.sizes, dims, strides) for dims in axes]
    columns, rows, layers = (
        STILL if dims and not any(strides[dim] for dim in dims) else LINEAR if run == dims and not small else GENERAL
        for dims, run in zip(axes, runs, strict=True)
    )
    if small:
        return Access(columns, rows, layers, False, 1, drawn=int(stream.drawn))
    transposed = is_transposed(axes, strides)
    fastest = ROWS if transposed else COLUMNS
    vector = min(VECTOR_BYTES // stream.dtype.itemsize, tiling.tile[fastest])
    if stream.drawn or stream.dtype.itemsize == 1:
        vector = min(vector, shortest)
    jumps = (*(stride for dim, stride in enumerate(strides) if dim not in runs[fastest]), *stream.task_strides)
    whole = math.gcd(length(iteration, runs[fastest]), *jumps) % vector == 0
    access = Access(columns, rows, layers, transposed, vector if whole else 1)
    if not stream.drawn:
        return access
    if not whole and runs[fastest] == axes[fastest]:
        return replace(access, drawn=min(_SKEWED_DRAWS, tiling.tile[fastest]))
    return replace(access, drawn=access.vector)


def _run(sizes: Dims, dims: Dims, strides: Dims) -> Dims:
    """The first of an axis's dimensions, as far as they have no gaps."""
    expected = 1
    for count, dim in enumerate(dims):
        if strides[dim] != expected:
            return dims[:count]
        expected *= sizes[dim]
    return dims
