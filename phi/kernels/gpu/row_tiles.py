"""Choose how many rows and columns a block holds. The numbers are the best of sweeps on an H100, in bfloat16."""

from functools import cache
from typing import NamedTuple

import torch

from phi.compiler.graph import REDUCTIONS
from phi.core.place import Place
from phi.kernels.gpu.row_spec import RowTile
from phi.kernels.lowering.row_passes import RowWork
from phi.kernels.lowering.tiling import ceil_div

_WARP_OF_VECTORS = 256  # elements


class Limits(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # of one block
    warps: int  # likewise


@cache
def limits_of(place: Place) -> Limits:
    if place.device.type != "cuda" or not torch.cuda.is_available():  # the interpreter takes one block at a time
        return Limits(3, 64 << 10, 16)
    device = torch.cuda.get_device_properties(place.device)
    shared = getattr(device, "shared_memory_per_block_optin", 64 << 10)
    return Limits(device.multi_processor_count, shared, 1024 // device.warp_size)


def choose_row_tile(limits: Limits, work: RowWork, in_parts: bool) -> RowTile:
    """It never depends on the number of rows."""
    program, accumulated = work.program, work.accumulated
    scale = max(node.dtype.itemsize for node in program.instructions if node.dtype.is_floating or not node.operands)
    scale = 2 if any(node.per_element and node.dtype.is_floating and node.dtype.itemsize == 8 for node in program.instructions) else 1
    reduces = bool(program.nodes_of(*REDUCTIONS))
    moving = [each for each in work.inputs.values() if each.column != 0 and any(each.strides) and not each.drawn]
    blocks = limits.multiprocessors * bool(accumulated)

    if moving and all(each.column > 1 and 1 in each.strides for each in moving):
        columns = min(_power_of_two(work.width), 1024 // scale if reduces and not in_parts else 256)
        rows = max(16, 4096 // max(columns, 16) // scale)
        return RowTile(columns, 1, rows, 8, blocks)

    most = (32768 if len(moving) == 1 and not accumulated else 16384) // scale
    if in_parts or work.width > (most if reduces else 8192):
        return RowTile(8192 // scale, 1, 1, 8, blocks)
    chunk, chunks = _chunks(work.width)
    columns = chunk * chunks
    if accumulated:
        rows = max(_power_of_two(8192 // scale // columns + 1) // 2, 1)
        warps = min(max(rows * chunk // _WARP_OF_VECTORS, 4), 16)
        tile_bytes = rows * columns * sum(each.dtype.itemsize for each in moving)
        stages = 3 if 2 * tile_bytes < 0.9 * limits.shared_bytes else 1
        return RowTile(chunk, chunks, rows, warps, blocks, stages)
    rows = max(_power_of_two(4096 // scale // columns + 1) // 2, 1)
    warps = min(max(_power_of_two(rows * columns * scale // 1024), 4), limits.warps)
    return RowTile(chunk, chunks, rows, warps)


def _chunks(width: int) -> tuple[int, int]:
    """Runs that hold a row with less than a quarter to spare."""
    whole = _power_of_two(width)
    for chunks, share in ((5, 8), (3, 4)):
        if whole // share >= _WARP_OF_VECTORS and ceil_div(width, whole // share) == chunks:
            return whole // share, chunks
    return whole, 1


def _power_of_two(at_least: int) -> int:
    """By comparisons, so that one plan serves the sizes that give the same."""
    power = 1
    while power < at_least:
        power *= 2
    return power
