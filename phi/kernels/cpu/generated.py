"""Make a CPU kernel of a functor, with machine code that is generated for it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from phi.compiler.graph import Graph
from phi.core.dtype import check_computable
from phi.core.errors import InvalidArgumentError
from phi.core.sizes import per_size
from phi.core.support.picking import picker
from phi.kernels.cpu.isa import InstructionSet, can_run, confuses_addresses, llvm_lock
from phi.kernels.cpu.loop_spec import LoopSpec, Memory, fixed_slots
from phi.kernels.cpu.threads import OpenMP, openmp, thread_count
from phi.kernels.cpu.tile_geometry import choose_tiling, geometry_of, reach_of
from phi.kernels.lowering.functor_call import FunctorCall
from phi.kernels.lowering.passes import Pass, Passes, Stream
from phi.kernels.lowering.tiling import leaves, map_leaves, summed_axes
from phi.registry.define.prepared import Binding, Launch, do_nothing, in_sequence
from phi.registry.observe.compiles import loading_a_compiler

# Below this many elements, waking the threads costs more than they save.
THREADED_FROM = 1 << 14
# Below this many, the tensors fit the cores' own caches, and prefetching costs up to 7%.
LARGE_FROM = 1 << 18
# With fewer, a Zen 3 does a tenth better on one run without prefetching, and a Xeon a fifth worse.
_MANY_INPUTS = 3


class FlushRule(NamedTuple):
    """Outside the compatible mode, denormal elements count as zero while a run-time attribute is large enough."""

    attribute: str
    at_least: float


def prepare_generated(call: FunctorCall, isa: InstructionSet, flush: FlushRule | None = None) -> Launch:
    """One native call does it all: the scalars, the threads and the loop. Partial sums take another."""
    if isinstance(objection := can_run(isa), str):  # a direct call has not been through `when`
        raise InvalidArgumentError(objection)
    program = call.part(call.elements | call.scalars)
    if not program.outputs:
        return do_nothing
    return prepare_program(program, call.binding, isa, None if call.compatible else flush)


def prepare_program(program: Graph, binding: Binding, isa: InstructionSet, flush: FlushRule | None) -> Launch:
    work = Passes([program], binding, choose_tiling)
    return work.scratch.around(in_sequence([prepare_pass(each, binding, isa, flush) for each in work.passes]))


def memory_hints(numel: int, inputs: int, tiled: bool) -> tuple[bool, bool]:
    """Whether a loop is to prefetch, and to take two runs in turns."""
    large, on_intel = numel >= LARGE_FROM, confuses_addresses()
    return large and (on_intel or tiled or inputs >= _MANY_INPUTS), large and on_intel and not tiled


def prepare_pass(work: Pass, binding: Binding, isa: InstructionSet, flush: FlushRule | None) -> Launch:
    with loading_a_compiler(), llvm_lock:
        from phi.kernels.cpu.jit.kernel import compile_kernel  # imports llvmlite

    spec, positions, geometry = _loop_spec(work, binding)
    units = math.prod(work.tiling.tasks) if work.tiling else work.iteration.numel
    runtime = openmp() if work.iteration.numel >= THREADED_FROM and units > 1 else None
    function, pack = compile_kernel(spec, isa), spec.block.pack
    count = len(binding.numbers)
    pointers = [3 + position if position >= 0 else position - count for position in positions]
    pick = picker((0, 1, 2, *pointers, *(binding.numbers[name] - count for name in spec.numbers)))
    flushes = flush is not None
    guard, at_least = (binding.numbers[flush.attribute], flush.at_least) if flush else (0, 0.0)

    def launch(
        fixed: bytes, tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]
    ) -> None:
        threads = 1 if runtime is None else thread_count()
        flushing = flushes and numbers[guard] >= at_least
        function(pack(*pick((fixed, threads, flushing) + addresses + numbers)))  # noqa: RUF005  (unpacking is slower)

    return per_size(partial, launch, per_size(fixed_slots, *leaves(geometry), units, *(runtime or OpenMP())))


def _loop_spec(work: Pass, binding: Binding) -> tuple[LoopSpec, list[int], Any]:
    """The spec, the position of each of its pointers among the call's addresses, and the tile loop's geometry."""
    program, tiling = work.program, work.tiling
    positions: list[int] = []
    streams: dict[Memory, Stream] = {}

    def memory(name: str, walked: dict[str, Stream], slots: Any) -> Memory:
        stream = walked.get(name)
        position, dtype = stream[:2] if stream else (slots[name].position, slots[name].meta.dtype)
        check_computable(**{name: dtype})
        if position not in positions:
            positions.append(position)
        found = Memory(positions.index(position), dtype, stream is not None)
        if stream and tiling:
            summed = summed_axes(tiling.axes, stream.strides) if walked is work.outputs else found.summed
            found = found._replace(reach=reach_of(tiling.axes, stream), summed=summed, drawn=stream.drawn)
            streams[found] = stream
        return found

    numbers = tuple(name for name in program.inputs if name in binding.numbers)
    inputs = tuple((name, memory(name, work.inputs, binding.inputs)) for name in program.inputs if name not in numbers)
    outputs = tuple(memory(name, work.outputs, binding.outputs) for name in program.output_names)
    hints = memory_hints(work.iteration.numel, len(work.inputs), tiling is not None)
    spec = LoopSpec(program, inputs, outputs, len(positions), numbers, *hints)
    if tiling is None:
        return spec, positions, ()
    geometry = geometry_of(work.iteration, tiling, [streams[each] for each in spec.streams])
    return spec._replace(geometry=map_leaves(geometry, lambda _: None), along=tiling.along), positions, geometry
