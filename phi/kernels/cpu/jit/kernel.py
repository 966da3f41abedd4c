"""Generate the function that one launch calls.

There is one for each program, set of dtypes and instruction set. The IR goes straight to LLVM's back end, which is
quick enough to need no cache on disk.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from phi.kernels.cpu.isa import InstructionSet, with_llvm
from phi.kernels.cpu.jit import llvm
from phi.kernels.cpu.jit.arithmetic.conversions import COMPUTED_AS, STORED_AS, cast, from_memory, to_memory
from phi.kernels.cpu.jit.arithmetic.expression import F64, I1, I64, POINTER, Expr, constant, define
from phi.kernels.cpu.jit.arithmetic.float_mode import float_mode
from phi.kernels.cpu.jit.arithmetic.operations import apply
from phi.kernels.cpu.jit.flat import flat_loop
from phi.kernels.cpu.jit.llvm import Target
from phi.kernels.cpu.jit.team import Team
from phi.kernels.cpu.jit.tiles import TileLoop
from phi.kernels.cpu.jit.vector_step import VectorStep
from phi.kernels.cpu.loop_spec import HEADER, LoopSpec, traits_of
from phi.kernels.lowering.tiling import leaves, map_leaves
from phi.registry.observe.compiles import compiling

ENTRY = "kernel"


@functools.lru_cache(maxsize=512)
def compile_kernel(spec: LoopSpec, isa: InstructionSet) -> Callable[[bytes], None]:
    with compiling("a loop with LLVM", ("CPU", spec.program.family), traits_of(spec, isa)):
        return compile_for_host(functools.partial(kernel_module, spec), isa)


def compile_for_host(
    module_for: Callable[[Target], ir.Module], isa: InstructionSet, kind: Any = llvm.WITHOUT_THE_GIL
) -> Callable[[Any], None]:
    def compile_and_load() -> Callable[[Any], None]:
        target = llvm.host_target(isa)
        return llvm.load(module_for(target), ENTRY, target, kind)

    return with_llvm(compile_and_load)


def load_header(arguments: Expr) -> dict[str, Expr]:
    return {name: arguments.at(8 * slot).load(I64) for slot, name in enumerate(HEADER)}


def kernel_module(spec: LoopSpec, target: Target) -> ir.Module:
    """The calling thread works out the scalars and writes the one-element outputs. Then all threads run the loop."""
    module = ir.Module()
    block = define(module, ENTRY)
    builder, arguments = block.builder, block.at(8 * len(leaves(spec.geometry)))
    header = load_header(arguments)
    pointers = [arguments.at(8 * (len(HEADER) + slot)).load(POINTER) for slot in range(spec.pointers)]
    numbers = arguments.at(8 * (len(HEADER) + spec.pointers))

    with float_mode(constant(builder, I1, False), target):
        scalars = scalar_values(spec, pointers, numbers, target)
        proceed = constant(builder, I1, True) if spec.program.skip is None else ~scalars[spec.program.skip]
        with builder.if_then(proceed.value):
            for memory, (_, index) in zip(spec.outputs, spec.program.outputs, strict=True):
                if not memory.streamed:
                    pointers[memory.pointer].store(to_memory(scalars[index], memory.dtype, target))
            if any(memory.streamed for memory in spec.outputs):
                _run_loop(spec, block, header, pointers, scalars, target)
    builder.ret_void()
    return module


def scalar_values(spec: LoopSpec, pointers: list[Expr], numbers: Expr, target: Target) -> dict[int, Expr]:
    values: dict[int, Expr] = {}
    inputs = dict(spec.inputs)
    for index, step in enumerate(spec.program.instructions):
        if step.per_element:
            continue
        if step.operation == "constant":
            values[index] = constant(numbers.builder, COMPUTED_AS[step.dtype], step.number)
        elif step.operation != "input":
            values[index] = apply(step, [values[operand] for operand in step.operands], target)
        elif memory := inputs.get(step.text):
            stored = pointers[memory.pointer].load(STORED_AS[memory.dtype])
            values[index] = from_memory(stored, memory.dtype, step.dtype, target)
        else:
            values[index] = cast(numbers.at(8 * spec.numbers.index(step.text)).load(F64), COMPUTED_AS[step.dtype])
    return values


def _run_loop(
    spec: LoopSpec, block: Expr, header: dict[str, Expr], pointers: list[Expr], scalars: dict[int, Expr], target: Target
) -> None:
    team = Team(header, capacity=2 + len(spec.streams) + len(scalars) + len(spec.outputs))
    with float_mode(team.carry(header["flush"]) != 0, target):
        bases = {memory: team.carry(pointers[memory.pointer]) for memory in spec.streams}
        step = VectorStep(spec, scalars, team.builder, team.carry, target)
        if spec.geometry:
            slots, offsets = team.carry(block), itertools.count(0, 8)
            geometry = map_leaves(spec.geometry, lambda _: slots.at(next(offsets)).load(I64))
            TileLoop(spec, geometry, bases, step, target).run(team)
        else:
            flat_loop(spec, bases, step, team)
    team.run()
