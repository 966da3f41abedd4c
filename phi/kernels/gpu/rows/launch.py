"""Make a GPU kernel of a functor over rows."""

import math
from functools import partial

from phi.compiler.rows import LONGEST_ROW
from phi.kernels.gpu.loop_launch import LoopLaunch
from phi.kernels.gpu.loop_spec import VECTOR_BYTES, LoopPass, LoopSpec
from phi.kernels.gpu.rows.spec import Columns, Counts, RowAccess, Rows, RowTile
from phi.kernels.gpu.rows.tiles import choose_row_tile, limits_of
from phi.kernels.gpu.tile_access import divisor_of
from phi.kernels.lowering.philox import DRAWS_PER_BLOCK
from phi.kernels.lowering.row_call import RowCall, RowStream
from phi.kernels.lowering.row_passes import RowPass, RowPasses
from phi.kernels.lowering.tiling import map_leaves
from phi.registry.define.prepared import Launch

_LONGEST_VECTOR = 8


def prepare_rows_on_gpu(call: RowCall) -> Launch:
    work = RowPasses(call, partial(choose_row_tile, limits_of(call.binding.lead.place)))
    work.add_sums()
    return LoopLaunch([_loop_pass(each, call) for each in work.passes], work.scratch).launch


def _loop_pass(row_pass: RowPass[RowTile], call: RowCall) -> LoopPass:
    work, tile = row_pass.work, row_pass.tile
    unit = _unit(_LONGEST_VECTOR, work.width)
    reads, writes = (tuple(_access(each, unit) for each in group.values()) for group in (work.inputs, work.outputs))
    streams = (*work.inputs.values(), *work.outputs.values())
    wide = any(count > LONGEST_ROW for count in (math.prod(work.sizes), *(_reach(x, row_pass) for x in streams)))
    is_ragged, in_parts = work.width % tile.columns != 0 or work.width == 0, work.width > tile.columns
    distance = call.distance if work.width == call.width else 0  # or the pass combines parts
    shape = Rows(tile, reads, writes, len(work.sizes), unit, is_ragged, in_parts, distance, wide)

    counts = Counts(work.width // unit, call.width, row_pass.parts, row_pass.tasks, row_pass.span)
    strides = tuple(
        (stream.column, *(stride // access.vector for stride in (stream.task, *stream.strides)))
        for stream, access in zip(streams, (*reads, *writes), strict=True)
    )
    geometry = tuple(counts), tuple(map(divisor_of, work.sizes[:-1])), strides
    types = map_leaves(geometry, lambda _: "i64" if wide else "i32")

    numbers = {name: at for name, at in call.binding.numbers.items() if name in work.program.inputs}
    elements, outputs = (tuple(each.dtype for each in group.values()) for group in (work.inputs, work.outputs))
    names = (*work.inputs, *numbers)
    spec = LoopSpec(work.program, names, elements, (), outputs, (), len(numbers), types, shape, tile.warps)
    positions = [tuple(each.position for each in group.values()) for group in (work.inputs, {}, work.outputs, {})]
    groups = dict(zip(spec.pointer_groups, positions, strict=True))
    return LoopPass(spec, row_pass.all_tasks, groups, tuple(numbers.values()), geometry)


def _reach(stream: RowStream, row_pass: RowPass[RowTile]) -> int:
    """A bound on its offsets."""
    work = row_pass.work
    counts, strides = (work.width, row_pass.tasks, *work.sizes), (stream.column, stream.task, *stream.strides)
    return sum(count * stride for count, stride in zip(counts, strides, strict=True))


def _access(stream: RowStream, width_unit: int) -> RowAccess:
    vector = 1
    if stream.column == 1:
        longest = DRAWS_PER_BLOCK if stream.drawn else VECTOR_BYTES // stream.dtype.itemsize
        vector = _unit(min(longest, width_unit), stream.task, *stream.strides)
    columns: Columns = "dense" if stream.column == 1 else "still" if stream.is_still else "strided"
    if columns == "strided" and stream.strides[:1] == (1,):
        columns = "across"
    moves, traits = any(stride != 0 for stride in stream.strides), (stream.offset, stream.length, stream.swapped > 0)
    repeats = moves and 0 in stream.strides
    return RowAccess(columns, moves, repeats, vector, *traits, stream.drawn, stream.task != 0)


def _unit(longest: int, *sizes: int) -> int:
    """The largest power of two, up to the longest, that divides them all."""
    return longest if longest == 1 or all(size % longest == 0 for size in sizes) else _unit(longest // 2, *sizes)
