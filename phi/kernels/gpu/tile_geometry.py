"""Fit the tile loop to an iteration: the tile's shape, how each tensor is reached, and the integers that it takes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from phi.core.dtype import DataType
from phi.core.iteration import Iteration
from phi.core.strides import Dims
from phi.kernels.gpu.loop_spec import GENERAL, LINEAR, STILL, VECTOR_BYTES, Access, Nest
from phi.kernels.passes import Pass, Stream, has_draws
from phi.kernels.philox import DRAWS_PER_BLOCK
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
_SMALL_FOR_PARTIAL_SUMS = 4  # times as many, since they come from the cache, and after a far longer pass
_SMALL_TILE = 32, 32
# Widths and heights. These and the warps are the best of a sweep on an H200, in bfloat16 and float32.
_ONE_ROW = 1024, 1
_ROW_TILE = 256, 8
_SQUARE_TILE = 64, 64
_SUM_TILE = 128, 16
_NARROW_SUM_TILES = {1 << 20: (16, 128), 1 << 22: (64, 32)}  # which give more tasks, for up to so many elements
_ONE_SUMMED_ROW = 4096, 1
_ELEMENTS_PER_WARP = 512
_FEWEST_WARPS = 4
# An axis takes more dimensions until it is this long. Each costs a division, and saves masked lanes.
_LONG_AXIS = 1024
_SQUARE_AXIS = 128
_MOST_TASKS = 1 << 13
# So many steps take the GPU less time than a second launch takes the host.
_STEPS_TO_SAVE_A_PASS = 16
# Long tasks are best if they fill a large GPU just once. A longer sum in one register would lose accuracy.
_ONE_WAVE, _MOST_STEPS_IN_A_WAVE = range(368, 529), 64
# Philox makes a loop over half types wait for its instructions, and not for memory. Tasks of a few tiles share their
# set-up, once there are enough tasks to fill the GPU; and a small tile leaves registers for a sum.
_DRAWN_STEPS, _ENOUGH_TASKS = 8, 1 << 12
_DRAWN_AXIS = 256
_DRAWN_SUM_TILE = 64, 16
# Where rows start within a Philox block, a group of draws takes one call more than it fills.
_SKEWED_SUM_TILE, _MOST_SKEWED_DRAWS = (128, 8), 16


def rows_to_fold(iteration: Iteration, inputs: Sequence[Stream], outputs: Sequence[Stream]) -> int:
    """Rows of an odd width start anywhere within a vector. A few of them together are a whole number of vectors."""
    if len(iteration.sizes) < 2 or iteration.crossing or _is_small(iteration, inputs):
        return 1
    (width, height, *_), streams = iteration.sizes, (*inputs, *outputs)
    gapless_or_a_row = all(each.strides[:2] == (1, width) or not each.strides[1] for each in streams)
    if not gapless_or_a_row or any(each.position < 0 for each in inputs):
        return 1
    vector = _shortest_vector(streams)
    rows = math.gcd(vector // math.gcd(width, vector), height)
    # Without a sum, short rows are joined anyway. With one, each partial sum must still stand for enough terms.
    pays = width >= _LONG_AXIS if all(each.strides[1] for each in outputs) else 2 * height >= rows * TERMS
    return rows if pays and height > rows and 2 * width * rows % vector == 0 else 1


def choose_tiling(iteration: Iteration, inputs: Sequence[Stream], outputs: Sequence[Stream]) -> Tiling:
    crossing, strides = iteration.crossing, [output.strides for output in outputs]
    busy = has_draws(inputs) and _shortest_vector((*inputs, *outputs)) >= DRAWS_PER_BLOCK and not _is_skewed(iteration)
    second, run = (crossing[0], _SQUARE_AXIS) if crossing else (None, _DRAWN_AXIS if busy else _LONG_AXIS)
    axes = choose_axes(iteration, strides, 0, second, math.prod(iteration.sizes[:2]) if iteration.folded else run)
    summed = [summed_axes(axes, output) for output in strides]
    lengths = [length(iteration, dims) for dims in axes]
    tile = _tile(iteration, inputs, lengths, summed)
    tiling = Tiling(axes, tile, tuple(map(ceil_div, lengths, (*tile, 1))))
    if not any(map(any, summed)):
        if crossing or not (busy or iteration.folded):
            return tiling
        steps = min(max(math.prod(tiling.tiles) // _ENOUGH_TASKS, 1), _DRAWN_STEPS)
        return tiling._replace(along=ROWS if tiling.tiles[ROWS] >= steps else COLUMNS, steps=steps)
    if all(map(any, summed)):
        short = with_steps(tiling, summed, _MOST_TASKS)
    else:
        # Beside a full-size output a square tile is fastest alone. Wide types can afford that.
        alone = crossing and all(stream.dtype.itemsize >= 4 for stream in inputs)
        short = with_steps(tiling, summed, math.prod(tiling.tiles), TERMS // 2 if alone else TERMS)
    return short if crossing or has_draws(inputs) else _with_longer_tasks(short)


def _with_longer_tasks(short: Tiling) -> Tiling:
    """Where that saves the pass over partial sums, or leaves one wave of tasks."""
    tiles = short.tiles[short.along]
    if tiles <= _STEPS_TO_SAVE_A_PASS:
        return short._replace(steps=tiles)
    shares = max(_ONE_WAVE[-1] * tiles // math.prod(short.tiles), 1)
    long = short._replace(steps=max(ceil_div(tiles, shares), short.steps))
    return long if long.steps <= _MOST_STEPS_IN_A_WAVE and math.prod(long.tasks) in _ONE_WAVE else short


def _is_skewed(iteration: Iteration) -> bool:
    return iteration.sizes[0] % DRAWS_PER_BLOCK != 0 and not iteration.folded


def _is_small(iteration: Iteration, inputs: Iterable[Stream]) -> bool:
    return iteration.numel < SMALL * (_SMALL_FOR_PARTIAL_SUMS if any(each.position < 0 for each in inputs) else 1)


def _tile(
    iteration: Iteration, inputs: Sequence[Stream], lengths: Sequence[int], summed: Sequence[tuple[bool, ...]]
) -> tuple[int, int]:
    if lengths[ROWS] == 1:
        return _ONE_SUMMED_ROW if len(inputs) == 1 and all(map(any, summed)) else _ONE_ROW
    if _is_small(iteration, inputs):
        return _SMALL_TILE
    columns, rows, layers = map(any, zip(*summed, strict=True))
    narrow = next((tile for most, tile in _NARROW_SUM_TILES.items() if iteration.numel <= most), None)
    if rows and has_draws(inputs) and not iteration.crossing:
        width, height = _SKEWED_SUM_TILE if _is_skewed(iteration) else _DRAWN_SUM_TILE
    elif rows and not columns and narrow:
        width, height = narrow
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
    shortest = _shortest_vector((*groups[0], *groups[1]))
    sum_types = tuple(
        _sum_type(work.program.instructions[steps[name]].dtype) if any(summed_axes(tiling.axes, each.strides)) else ""
        for name, each in work.outputs.items()
    )
    small = _is_small(iteration, groups[0])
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
        return _divisor(sizes[dim]), tuple(stream.strides[dim] for stream in streams)

    axes = tuple(
        (length(work.iteration, dims), tiles, _divisor(tasks), tuple(map(dimension, dims)))
        for dims, tiles, tasks in zip(tiling.axes, tiling.tiles, tiling.tasks, strict=True)
    )
    return axes, tuple(output.task_strides for output in work.outputs.values()), tiling.steps


def _shortest_vector(streams: Iterable[Stream]) -> int:
    """Among the full-size tensors."""
    sizes = [stream.dtype.itemsize for stream in streams if all(stream.strides) and not stream.drawn]
    return VECTOR_BYTES // max(sizes, default=1)


def _sum_type(dtype: DataType) -> str:
    return "int32" if dtype is DataType.BOOL else dtype.value


def _divisor(size: int) -> tuple[int, int, int]:
    """`size`, an int32 m, and s such that `n // size == (high_word(n * m) + n) >> s` for every n below 2^31."""
    shift = (size - 1).bit_length()
    multiplier = (((1 << shift) - size) << 32) // size + 1
    return size, (multiplier ^ 1 << 31) - (1 << 31), shift


def _access(iteration: Iteration, tiling: Tiling, stream: Stream, small: bool, shortest: int) -> Access:
    """Masks and draws take no more than the `shortest` vector, so that a thread has the same elements of each."""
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
    common = math.gcd(length(iteration, runs[fastest]), *jumps, vector)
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
