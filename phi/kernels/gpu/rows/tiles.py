"""Choose how many rows and columns a block holds. The numbers are the best of sweeps on Hopper, in bfloat16."""

from functools import cache
from typing import NamedTuple

import torch

from phi.compiler.graph import REDUCTIONS
from phi.core.dtype import DataType
from phi.core.place import Place
from phi.kernels.gpu.rows.spec import RowTile
from phi.kernels.lowering.row_call import RowStream
from phi.kernels.lowering.row_passes import RowWork
from phi.kernels.lowering.tiling import ceil_div

# In float32 elements: the widest row that a block holds, and the same if it is transposed.
WIDEST, WIDEST_ACROSS = 16384, 1024
# A part of a wider one, and the same in a pass that reduces it.
PART, REDUCED_PART = 4096, 1024
_WARP_OF_VECTORS = 256
_REGISTERS = 1 << 16  # of a multiprocessor
_MILLISECONDS_AHEAD = 0.002  # of memory's work that loads ask for. With more, it serves them more slowly


class Limits(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # of one block
    warps: int  # likewise
    bytes_on_their_way: float  # to one multiprocessor


@cache
def limits_of(place: Place) -> Limits:
    if place.device.type != "cuda" or not torch.cuda.is_available():  # the interpreter takes one block at a time
        return Limits(3, 64 << 10, 16, 48 << 10)
    device = torch.cuda.get_device_properties(place.device)
    shared = getattr(device, "shared_memory_per_block_optin", 64 << 10)
    count = device.multi_processor_count
    bytes_per_millisecond = 2 * device.memory_clock_rate * device.memory_bus_width / 8  # from kHz and bits
    return Limits(count, shared, 1024 // device.warp_size, bytes_per_millisecond * _MILLISECONDS_AHEAD / count)


def choose_row_tile(limits: Limits, work: RowWork, in_parts: bool) -> RowTile:
    """It never depends on the number of rows."""
    registers, sums, moving = _registers_for_a_value(work), bool(work.accumulated), _moving(work)
    reduces, blocks = bool(work.program.nodes_of(*REDUCTIONS)), 2 * limits.multiprocessors * sums
    if moving and all(each.column > 1 and 1 in each.strides for each in moving):  # the rows are a transposed view
        fits = reduces and not in_parts and work.width <= WIDEST_ACROSS // registers
        chunk, chunks = _chunks(work.width if fits else min(work.width, WIDEST_ACROSS // 4), 32)
        return RowTile(chunk, chunks, max(_rows_for(4096 // registers, max(chunk * chunks, 16)), 8), 8, 2 * blocks)
    if in_parts:  # a block of one warp waits for no other as it reduces, and loads its next rows meanwhile
        return RowTile(REDUCED_PART // registers, 1, 1, 1, 128 * limits.multiprocessors, stages=3)
    widest = (2 * WIDEST if len(moving) == 1 and not sums else WIDEST) // registers
    if work.width > (widest if reduces else PART):
        return RowTile(PART // registers, 1, 1, 8 if sums else 4, blocks)
    return _for_many_turns(limits, work) if sums else _for_one_turn(limits, work, reduces)


def _for_one_turn(limits: Limits, work: RowWork, reduces: bool) -> RowTile:
    registers, (chunk, chunks) = _registers_for_a_value(work), _chunks(work.width, _WARP_OF_VECTORS, most=7)
    (chunk, chunks), distance = _paired(work, chunk, chunks), _distance(work)
    elements = 4096 if reduces else max(512 * chunks, 1024) if distance else 2048
    rows = _rows_for(elements // registers, chunk * chunks)
    held = rows * chunk * chunks * registers
    return RowTile(chunk, chunks, rows, min(max(_power_of_two(held // 1280), 4), limits.warps), hoists=held <= 8192)


def _for_many_turns(limits: Limits, work: RowWork) -> RowTile:
    """A block keeps its sums in registers while it takes tile after tile.

    A multiprocessor gets one to four blocks: as many as keep the memory busy, if their registers fit.
    """
    registers, (chunk, chunks) = _registers_for_a_value(work), _chunks(work.width, _WARP_OF_VECTORS)
    chunk, chunks = _paired(work, chunk, chunks)
    sums, moving, columns = len(work.accumulated), _moving(work), chunk * chunks
    rows = _rows_for(2048 // registers, columns)
    held = rows * columns * registers
    warps = 16 if held > 6144 else 8 if held > 3072 and (sums == 1 or len(moving) > 2 or held > 5120) else 4
    warps = 2 if held <= 1536 and rows * chunk == 2 * _WARP_OF_VECTORS else warps  # each thread loads whole vectors
    from_memory = [each for each in moving if all(each.strides) and not each.swapped]  # the others are in the cache
    tile_bytes = rows * columns * max(sum(each.dtype.itemsize for each in from_memory), 1)
    wanted, fitting = round(limits.bytes_on_their_way / (2 * tile_bytes)), _REGISTERS // (held * (4 + 2 * sums))
    blocks = limits.multiprocessors * max(min(wanted, fitting, 3), 1, 8 // warps)
    if held <= 8192:
        return RowTile(chunk, chunks, rows, warps, blocks, stages=3)
    staged = (
        2 * columns * sum(each.dtype.itemsize for each in work.inputs.values() if not (each.is_still or each.drawn))
    )
    if sums == 1 or staged > limits.shared_bytes:
        return RowTile(chunk, chunks, rows, warps, blocks, hoists=False)
    return RowTile(chunk, chunks, rows, 8, blocks, 3, hoists=False, repacks=True)  # the sums take half of the registers


def _distance(work: RowWork) -> int:
    return max((each.swapped for each in work.inputs.values()), default=0)


def _paired(work: RowWork, chunk: int, chunks: int) -> tuple[int, int]:
    """Runs that put the partners of a swap into one thread, where there are such."""
    distance = _distance(work)
    are_runs = distance >= 16 and chunk == work.width and chunk in (2 * distance, 4 * distance)
    return (distance, chunk // distance) if are_runs else (chunk, chunks)


def _registers_for_a_value(work: RowWork) -> int:
    return 2 if any(node.per_element and node.dtype is DataType.FLOAT64 for node in work.program.instructions) else 1


def _moving(work: RowWork) -> list[RowStream]:
    """The inputs that bring new elements from memory for each row."""
    return [each for each in work.inputs.values() if any(each.strides) and not (each.is_still or each.drawn)]


def _chunks(width: int, shortest: int, most: int = 5) -> tuple[int, int]:
    """Runs that hold a row with less than a quarter to spare.

    A row is 1, 3, 5 or 7 runs of a power of two, so widths such as 768 and 5,120 waste no lanes.
    """
    whole = _power_of_two(width)
    for chunks, share in ((5, 8), (3, 4), (7, 8)):
        if chunks <= most and whole // share >= shortest and ceil_div(width, whole // share) == chunks:
            return whole // share, chunks
    return whole, 1


def _rows_for(elements: int, columns: int) -> int:
    """The largest power of two that stays within so many elements, but at least 1."""
    return max(_power_of_two(elements // columns + 1) // 2, 1)


def _power_of_two(at_least: int) -> int:
    """By comparisons, so that one plan serves the sizes that give the same."""
    power = 1
    while power < at_least:
        power *= 2
    return power
