"""What the tile loop is told of a tiling: how each tensor is reached, its warps, and the integers that it takes."""

import math
from dataclasses import replace
from typing import Any

from phi.core.dtype import DataType
from phi.core.memory.iteration import Iteration
from phi.core.sizes import gcd
from phi.core.strides import Dims
from phi.kernels.gpu.loop_spec import GENERAL, LINEAR, STILL, VECTOR_BYTES, Access, Nest
from phi.kernels.gpu.tile_geometry import is_small, shortest_vector
from phi.kernels.lowering.passes import Pass, Stream
from phi.kernels.lowering.tiling import (
    COLUMNS,
    ROWS,
    Tiling,
    is_transposed,
    length,
    summed_axes,
)

_ELEMENTS_PER_WARP = 512
_FEWEST_WARPS = 4
# Where rows start within a Philox block, a group of draws takes one call more than it fills.
_MOST_SKEWED_DRAWS = 16


def nest_of(work: Pass, tiling: Tiling) -> Nest:
    iteration, steps = work.iteration, dict(work.program.outputs)
    groups = work.inputs.values(), work.outputs.values()
    shortest = shortest_vector((*groups[0], *groups[1]))
    sum_types = tuple(
        _sum_type(work.program.instructions[steps[name]].dtype) if any(summed_axes(tiling.axes, each.strides)) else ""
        for name, each in work.outputs.items()
    )
    small = is_small(iteration, groups[0])
    # A sum of one tile takes the binary that loops, but for square tiles, which that would slow.
    along = tiling.along if tiling.steps > 1 or (any(sum_types) and (small or not iteration.crossing)) else -1
    reads, writes = (tuple(_access(iteration, tiling, stream, small, shortest) for stream in group) for group in groups)
    if (
        not iteration.crossing
        and not iteration.folded
        and along != ROWS
        and any(each.vector > 1 for each in reads + writes)
    ):
        # Each thread reads a broadcast row from the cache, which beats passing it through shared memory each time.
        reads = tuple(replace(each, rows=GENERAL) if each.rows == STILL != each.columns else each for each in reads)
    columns, rows = (
        max((each.vector for each in reads + writes if each.transposed == transposed), default=1)
        for transposed in (False, True)
    )
    loads_ahead = along in (COLUMNS, ROWS) and not iteration.crossing  # square tiles lose up to 8% by it
    return Nest(*tiling.tile, columns, rows, reads, writes, sum_types, along, iteration.needs_64_bits, loads_ahead)


def warps_of(nest: Nest) -> int:
    """A sum across fewer warps is cheaper, unless its terms would fill the registers."""
    if set(nest.sum_types) & {"float32", "int32"}:
        return _FEWEST_WARPS
    return max(nest.width * nest.height // _ELEMENTS_PER_WARP, _FEWEST_WARPS)


def geometry_of(work: Pass, tiling: Tiling) -> Any:
    """For each axis its length, tiles, tasks and dimensions; the outputs' task strides; and the steps of a task."""
    streams = (*work.inputs.values(), *work.outputs.values())
    sizes = work.iteration.sizes

    def dimension(dim: int) -> Any:
        return divisor_of(sizes[dim]), tuple(stream.strides[dim] for stream in streams)

    axes = tuple(
        (length(work.iteration, dims), tiles, divisor_of(tasks), tuple(map(dimension, dims)))
        for dims, tiles, tasks in zip(tiling.axes, tiling.tiles, tiling.tasks, strict=True)
    )
    return axes, tuple(output.task_strides for output in work.outputs.values()), tiling.steps


def _sum_type(dtype: DataType) -> str:
    return "int32" if dtype is DataType.BOOL else dtype.value


def divisor_of(size: int) -> tuple[int, int, int]:
    """`size`, an int32 m, and s such that `n // size == (high_word(n * m) + n) >> s` for every n below 2^31.

    So the loop splits an index by multiplying, which is far cheaper than dividing.
    """
    shift = (size - 1).bit_length()
    multiplier = (((1 << shift) - size) << 32) // size + 1
    return size, (multiplier ^ 1 << 31) - (1 << 31), shift


def _access(iteration: Iteration, tiling: Tiling, stream: Stream, small: bool, shortest: int) -> Access:
    """Masks and draws take no more than the `shortest` vector, so that a thread has the same elements of each.

    A tensor gets 16-byte accesses if its gapless runs and its other strides are multiples of that. One that is fastest
    along the rows is loaded that way, and transposed in shared memory.
    """
    axes, strides = tiling.axes, stream.strides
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
    common = gcd(length(iteration, runs[fastest]), *jumps, vector)
    whole = common == vector
    access = Access(columns, rows, layers, transposed, common if whole or iteration.folded else 1)
    if not stream.drawn:
        return access
    if not whole and not iteration.folded and runs[fastest] == axes[fastest]:
        for_each_thread = math.prod(tiling.tile) // (32 * _FEWEST_WARPS)
        return replace(access, drawn=min(for_each_thread, _MOST_SKEWED_DRAWS, tiling.tile[fastest]))
    return replace(access, drawn=access.vector)


def _run(sizes: Dims, dims: Dims, strides: Dims) -> Dims:
    """The first of an axis's dimensions, as far as they have no gaps."""
    expected = 1
    for count, dim in enumerate(dims):
        if strides[dim] != expected:
            return dims[:count]
        expected *= sizes[dim]
    return dims
