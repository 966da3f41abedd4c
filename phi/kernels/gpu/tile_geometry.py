"""Fit the tile loop to an iteration: its axes, the shape of a tile, and the tiles of a task."""

import math
from collections.abc import Iterable, Sequence

from phi.core.memory.iteration import Iteration
from phi.core.sizes import gcd
from phi.kernels.gpu.loop_spec import VECTOR_BYTES
from phi.kernels.lowering.passes import Stream, has_draws
from phi.kernels.lowering.philox import DRAWS_PER_BLOCK
from phi.kernels.lowering.tiling import (
    COLUMNS,
    LAYERS,
    ROWS,
    TERMS,
    Tiling,
    ceil_div,
    choose_axes,
    length,
    summed_axes,
    with_steps,
)

# Below this many elements the launch takes longer than the work, so few variants are worth compiling.
SMALL = 1 << 16
_SMALL_FOR_PARTIAL_SUMS = 4  # times as many, since they come from the cache, and after a far longer pass
_SMALL_TILE = 32, 32
_TALL_TILE = 16, 128
# Widths and heights. They are the best of a sweep on an H200, in bfloat16 and float32.
_ONE_ROW = 1024, 1
_ROW_TILE = 256, 8
_SQUARE_TILE = 64, 64
_SUM_TILE = 128, 16
_NARROW_SUM_TILES = {1 << 20: _TALL_TILE, 1 << 22: (64, 32)}  # which give more tasks, for up to so many elements
_PLAIN_SUM_TILES = {1 << 22: (16, 256), 1 << 24: (32, 128)}  # likewise, with nothing but the sum to write
_ONE_SUMMED_ROW = 4096, 1
# An axis takes more dimensions until it is this long. Each costs a division, and saves masked lanes.
_LONG_AXIS = 1024
_SQUARE_AXIS = 128
_MOST_TASKS = 1 << 13
# So many steps take the GPU less time than a second launch takes the host.
_STEPS_TO_SAVE_A_PASS = 16
# Long tasks are best if they fill a large GPU just once. A longer sum in one register would lose accuracy.
_ONE_WAVE, _MOST_STEPS_IN_A_WAVE = range(368, 529), 64
_LONG_WIDE_TASKS = 1 << 24  # with more elements, they lose 4% beside a full-size float32 output
# Philox makes a loop over half types wait for its instructions, and not for memory. Tasks of a few tiles share their
# set-up, once there are enough tasks to fill the GPU; and a small tile leaves registers for a sum.
_DRAWN_STEPS, _FOLDED_STEPS, _ENOUGH_TASKS = 8, 2, 1 << 12
_DRAWN_AXIS = 256
_SECTOR = 32  # bytes. Tiles that each write a part of one lose a tenth of their speed
_DRAWN_SUM_TILE = 64, 16
_SKEWED_SUM_TILE = 128, 8  # for rows that start within a Philox block


def rows_to_fold(iteration: Iteration, inputs: Sequence[Stream], outputs: Sequence[Stream]) -> int:
    """Rows of an odd width start anywhere within a vector. A few of them together are a whole number of vectors.

    Gapless tensors of a width such as 4,097 are then read as wider rows, with 16-byte accesses. Only a broadcast row is
    read element by element. The number of rows must be a multiple of the fold.
    """
    if len(iteration.sizes) < 2 or iteration.crossing or is_small(iteration, inputs):
        return 1
    (width, height, *_), streams = iteration.sizes, (*inputs, *outputs)
    gapless_or_a_row = all(each.strides[:2] == (1, width) or not each.strides[1] for each in streams)
    if not gapless_or_a_row or _adds_partial_sums(inputs):
        return 1
    vector = shortest_vector(streams)
    rows = gcd(vector // gcd(width, vector), height)
    # Without a sum, short rows are joined anyway. With one, each partial sum must still stand for enough terms.
    sums = sum(not each.strides[1] for each in outputs)
    pays = 2 * height >= rows * sums * TERMS if sums else width >= _LONG_AXIS
    return rows if pays and height > rows and 2 * width * rows % vector == 0 else 1


def choose_tiling(iteration: Iteration, inputs: Sequence[Stream], outputs: Sequence[Stream]) -> Tiling:
    crossing, strides = iteration.crossing, [output.strides for output in outputs]
    busy = has_draws(inputs) and shortest_vector((*inputs, *outputs)) >= DRAWS_PER_BLOCK and not _is_skewed(iteration)
    second, run = (crossing[0], _SQUARE_AXIS) if crossing else (None, _drawn_axis(iteration) if busy else _LONG_AXIS)
    axes = choose_axes(iteration, strides, 0, second, math.prod(iteration.sizes[:2]) if iteration.folded else run)
    summed = [summed_axes(axes, output) for output in strides]
    lengths = [length(iteration, dims) for dims in axes]
    tile = _tile(iteration, inputs, lengths, summed)
    tiling = Tiling(axes, tile, tuple(map(ceil_div, lengths, (*tile, 1))))
    if any(map(any, summed)):
        return _with_summing_steps(tiling, iteration, inputs, summed)
    if busy and not crossing:
        most = _FOLDED_STEPS if iteration.folded else _DRAWN_STEPS
        steps = min(max(math.prod(tiling.tiles) // _ENOUGH_TASKS, 1), most)
        return tiling._replace(along=ROWS if tiling.tiles[ROWS] >= steps else COLUMNS, steps=steps)
    return tiling


def _with_summing_steps(
    tiling: Tiling, iteration: Iteration, inputs: Sequence[Stream], summed: Sequence[tuple[bool, ...]]
) -> Tiling:
    """Short tasks, unless longer ones save the pass over partial sums, or leave one wave."""
    only_sums, wide = all(map(any, summed)), all(stream.dtype.itemsize >= 4 for stream in inputs)
    if only_sums:
        short = with_steps(tiling, summed, _MOST_TASKS)
    else:  # beside a full-size output a square tile is fastest alone, which wide types can afford
        terms = TERMS // 2 if wide and iteration.crossing else TERMS
        short = with_steps(tiling, summed, math.prod(tiling.tiles), terms)
    if iteration.crossing or has_draws(inputs) or (wide and not only_sums and iteration.numel > _LONG_WIDE_TASKS):
        return short
    tiles = short.tiles[short.along]
    sums = math.prod(short.tiles) // tiles
    if tiles <= (_STEPS_TO_SAVE_A_PASS if only_sums or sums <= _ONE_WAVE[-1] else _STEPS_TO_SAVE_A_PASS // 4):
        return short._replace(steps=tiles)
    long = short._replace(steps=max(ceil_div(tiles, max(_ONE_WAVE[-1] // sums, 1)), short.steps))
    return long if long.steps <= _MOST_STEPS_IN_A_WAVE and math.prod(long.tasks) in _ONE_WAVE else short


def _drawn_axis(iteration: Iteration) -> int:
    """Rows of a mask that start within a sector are joined."""
    width = iteration.sizes[0]
    return max(_DRAWN_AXIS, width + 1) if width % _SECTOR else _DRAWN_AXIS


def _is_skewed(iteration: Iteration) -> bool:
    return iteration.sizes[0] % DRAWS_PER_BLOCK != 0 and not iteration.folded


def is_small(iteration: Iteration, inputs: Iterable[Stream]) -> bool:
    return iteration.numel < SMALL * (_SMALL_FOR_PARTIAL_SUMS if _adds_partial_sums(inputs) else 1)


def _adds_partial_sums(inputs: Iterable[Stream]) -> bool:
    return any(each.position < 0 for each in inputs)


def _tile(
    iteration: Iteration, inputs: Sequence[Stream], lengths: Sequence[int], summed: Sequence[tuple[bool, ...]]
) -> tuple[int, int]:
    if lengths[ROWS] == 1:
        return _ONE_SUMMED_ROW if len(inputs) == 1 and all(map(any, summed)) else _ONE_ROW
    if is_small(iteration, inputs):
        return _TALL_TILE if _adds_partial_sums(inputs) and lengths[ROWS] > _TALL_TILE[ROWS] else _SMALL_TILE
    columns, rows, layers = map(any, zip(*summed, strict=True))
    is_plain = len(inputs) == 1 and all(map(any, summed)) and not (iteration.crossing or _adds_partial_sums(inputs))
    tiles = _PLAIN_SUM_TILES if is_plain else _NARROW_SUM_TILES
    narrow = next((tile for most, tile in tiles.items() if iteration.numel <= most), None)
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
        return int(most_columns), area // int(most_columns)
    return (area // int(most_rows), int(most_rows)) if most_rows < height else (width, height)


def shortest_vector(streams: Iterable[Stream]) -> int:
    """Among the full-size tensors."""
    sizes = [stream.dtype.itemsize for stream in streams if all(stream.strides) and not stream.drawn]
    return VECTOR_BYTES // max(sizes, default=1)
