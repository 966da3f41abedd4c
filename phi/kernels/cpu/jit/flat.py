"""The flat loop: any functor over tensors that lie in memory in the same order, with no gaps."""

import functools
from collections.abc import Callable

from llvmlite import ir

from phi.kernels.cpu.flat_spec import HEADER, FlatSpec
from phi.kernels.cpu.isa import InstructionSet, llvm_lock
from phi.kernels.cpu.jit import llvm
from phi.kernels.cpu.jit.conversions import COMPUTED_AS, STORED_AS, cast, from_memory, to_memory
from phi.kernels.cpu.jit.expression import F64, I1, I64, POINTER, Expr, constant, counting, define, select
from phi.kernels.cpu.jit.float_mode import float_mode
from phi.kernels.cpu.jit.llvm import Target
from phi.kernels.cpu.jit.operations import apply
from phi.kernels.cpu.jit.team import Team
from phi.kernels.cpu.jit.vector_step import VectorStep

_ENTRY = "flat_loop"
_SKEW = 512  # elements, which keep two interleaved runs out of each other's cache sets


@functools.lru_cache(maxsize=512)
def compile_flat(spec: FlatSpec, isa: InstructionSet) -> Callable[[bytes], None]:
    with llvm_lock:
        target = llvm.host_target(isa)
        return llvm.load(flat_module(spec, target), _ENTRY, target)


def flat_module(spec: FlatSpec, target: Target) -> ir.Module:
    """The calling thread works out the scalars and writes the one-element outputs. Then all threads run the loop."""
    module = ir.Module()
    arguments = define(module, _ENTRY)
    builder = arguments.builder
    header = {name: arguments.at(8 * slot).load(I64) for slot, name in enumerate(HEADER)}
    pointers = [arguments.at(8 * (len(HEADER) + slot)).load(POINTER) for slot in range(spec.pointers)]
    numbers = arguments.at(8 * (len(HEADER) + spec.pointers))

    with float_mode(constant(builder, I1, False), target):
        scalars = _scalars(spec, pointers, numbers, target)
        proceed = constant(builder, I1, True) if spec.program.skip is None else ~scalars[spec.program.skip]
        with builder.if_then(proceed.value):
            for memory, (_, index) in zip(spec.outputs, spec.program.outputs, strict=True):
                if not memory.streamed:
                    pointers[memory.pointer].store(to_memory(scalars[index], memory.dtype, target))
            if any(memory.streamed for memory in spec.outputs):
                _run_loop(spec, header, pointers, scalars, target)
    builder.ret_void()
    return module


def _scalars(spec: FlatSpec, pointers: list[Expr], numbers: Expr, target: Target) -> dict[int, Expr]:
    values: dict[int, Expr] = {}
    inputs = dict(spec.inputs)
    for index, step in enumerate(spec.program.instructions):
        if step.per_element:
            continue
        if step.operation == "constant":
            values[index] = constant(numbers.builder, COMPUTED_AS[step.dtype], float(step.text))
        elif step.operation != "input":
            values[index] = apply(step, [values[operand] for operand in step.operands])
        elif memory := inputs.get(step.text):
            stored = pointers[memory.pointer].load(STORED_AS[memory.dtype])
            values[index] = cast(from_memory(stored, memory.dtype, target), COMPUTED_AS[step.dtype])
        else:
            values[index] = cast(numbers.at(8 * spec.numbers.index(step.text)).load(F64), COMPUTED_AS[step.dtype])
    return values


def _run_loop(
    spec: FlatSpec, header: dict[str, Expr], pointers: list[Expr], scalars: dict[int, Expr], target: Target
) -> None:
    team = Team(header, capacity=1 + len(pointers) + len(scalars) + len(spec.outputs))
    with float_mode(team.carry(header["flush"]) != 0, target):
        step = VectorStep(spec, pointers, scalars, team, target)
        with team.chunks() as (start, stop, end_of_share):
            tail = stop - ((stop - start) & (step.lanes - 1))
            last_vector = end_of_share - step.lanes
            with counting(start, tail, step.lanes) as index:
                if spec.interleave:
                    index = _interleaved(index, start, tail, step.lanes)
                if spec.prefetch:
                    step.prefetch(index, last_vector)
                step.emit(index)
            with team.builder.if_then((tail < stop).value, likely=False):
                step.emit(tail, count=stop - tail)
    team.run()


def _interleaved(index: Expr, start: Expr, stop: Expr, lanes: int) -> Expr:
    """Reorder the vectors from `start` to `stop`: those of two equal runs in turns, and then the few that are left."""
    run = (((((stop - start) >> 1) + _SKEW) & (-2 * _SKEW)) - _SKEW).intrinsic("smax", 0)
    done = index - start
    in_turns = start + select((done & lanes) == 0, 0, run) + ((done >> 1) & -lanes)
    return select(done < run + run, in_turns, index)
