"""Make a CPU kernel of a functor over rows, with machine code that is generated for it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from phi.compiler.graph import Graph
from phi.core.errors import InvalidArgumentError
from phi.core.sizes import per_size
from phi.core.support.picking import picker
from phi.kernels.cpu.generated import THREADED_FROM, prepare_pass
from phi.kernels.cpu.isa import InstructionSet, can_run, llvm_lock
from phi.kernels.cpu.loop_spec import fixed_slots
from phi.kernels.cpu.rows.requirements import with_requirements
from phi.kernels.cpu.rows.spec import ROW_BYTES, RowCounts, RowMemory, RowSpec
from phi.kernels.cpu.threads import OpenMP, openmp, thread_count
from phi.kernels.cpu.tile_geometry import choose_tiling
from phi.kernels.lowering.passes import Passes, Stream
from phi.kernels.lowering.row_call import RowCall, RowStream
from phi.kernels.lowering.row_passes import RowPass, RowPasses, RowWork
from phi.kernels.lowering.tiling import ceil_div
from phi.registry.define.prepared import Launch, in_sequence
from phi.registry.observe.compiles import loading_a_compiler

_TASK_ELEMENTS = 1 << 12
_MOST_SUMS, _FEWEST_TERMS = 128, 16  # each task of a sum over rows leaves a row of its own


class _Tile(NamedTuple):
    columns: int
    width: int

    def tasks(self, rows: int, beside: int, accumulates: bool) -> int:
        """It does not depend on the number of threads, and so neither do the results."""
        if accumulates:
            return min(ceil_div(rows, _FEWEST_TERMS), ceil_div(_MOST_SUMS, beside))
        return ceil_div(rows, max(_TASK_ELEMENTS // min(self.width + 1, self.columns), 1))


def _choose_tile(work: RowWork, _: bool) -> _Tile:
    itemsize = max((node.dtype.itemsize for node in work.program.instructions if node.per_element), default=4)
    return _Tile(ROW_BYTES // max(itemsize, 4), work.width)


def prepare_generated_rows(call: RowCall, isa: InstructionSet) -> Launch:
    if isinstance(objection := can_run(isa), str):  # a direct call has not been through `when`
        raise InvalidArgumentError(objection)
    work = RowPasses(call, _choose_tile)
    sums = Passes([], call.binding, choose_tiling)  # the tile loop reads columns a vector at a time
    sums.scratch = work.scratch
    for each in work.sums:
        for name, terms in each.inputs.items():
            program = Graph((each.program.inputs[name],), ((name, 0),))
            sums.add(program, (*each.sizes, each.width), {name: _stream(terms)}, {name: _stream(each.outputs[name])})
    launches = [_prepare_pass(each, call, isa) for each in work.passes]
    launches += [prepare_pass(each, call.binding, isa, None) for each in sums.passes]
    return with_requirements(call, work.scratch.around(in_sequence(launches)))


def _stream(stream: RowStream) -> Stream:
    return Stream(stream.position, stream.dtype, (*stream.strides, stream.column))


def _prepare_pass(row_pass: RowPass[_Tile], call: RowCall, isa: InstructionSet) -> Launch:
    with loading_a_compiler(), llvm_lock:
        from phi.kernels.cpu.jit.rows import compile_rows  # imports llvmlite

    work, given = row_pass.work, call.binding.numbers
    streams = (*work.inputs.values(), *work.outputs.values())
    numbers = tuple(name for name in work.program.inputs if name in given)
    spec = RowSpec(
        work.program, tuple(work.inputs), tuple(map(_memory, streams)), numbers, len(work.sizes), call.distance
    )
    function, pack = compile_rows(spec, isa), spec.block.pack

    counts = RowCounts(work.width, call.width, row_pass.tile.columns, row_pass.parts, row_pass.tasks, row_pass.span)
    strides = [stride for each in streams for stride in (each.column, each.task, *each.strides)]
    is_threaded = math.prod(work.sizes) * work.width >= THREADED_FROM and row_pass.all_tasks > 1
    runtime = openmp() if is_threaded else None
    pointers = [3 + each.position if each.position >= 0 else each.position - len(given) for each in streams]
    pick = picker((0, 1, 2, *pointers, *(given[name] - len(given) for name in numbers)))

    def launch(
        fixed: bytes, tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]
    ) -> None:
        threads = 1 if runtime is None else thread_count()
        function(pack(*pick((fixed, threads, False) + addresses + numbers)))  # noqa: RUF005  (unpacking is slower)

    fixed = per_size(fixed_slots, *counts, *work.sizes, *strides, row_pass.all_tasks, *(runtime or OpenMP()))
    return per_size(partial, launch, fixed)


def _memory(stream: RowStream) -> RowMemory:
    stride = 1 if stream.column == 1 else 0 if stream.is_still else None
    traits = stream.offset, stream.length, stream.swapped > 0, stream.drawn, stream.task != 0
    return RowMemory(stream.dtype, stride, *traits)
