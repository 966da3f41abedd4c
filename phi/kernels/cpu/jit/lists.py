"""The many-tensor loop: any functor over the members of a table, whose threads share out the members' blocks.

The table is int64 and column-major: each member's elements, first block and seed, and then each list's addresses.
Scratch memory has each member's slots, and then each block's partial results.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator

from llvmlite import ir

from phi.kernels.cpu.isa import InstructionSet
from phi.kernels.cpu.jit.arithmetic.conversions import cast, to_memory
from phi.kernels.cpu.jit.arithmetic.draws import DrawCache
from phi.kernels.cpu.jit.arithmetic.expression import (
    F64,
    I1,
    I64,
    POINTER,
    Expr,
    constant,
    counting,
    define,
    folding,
    last_index,
    select,
)
from phi.kernels.cpu.jit.arithmetic.float_mode import float_mode
from phi.kernels.cpu.jit.flat import walk
from phi.kernels.cpu.jit.kernel import ENTRY, compile_for_host, load_header, scalar_values
from phi.kernels.cpu.jit.llvm import Target
from phi.kernels.cpu.jit.team import Grain, Team
from phi.kernels.cpu.jit.vector_step import VectorStep, prefetch_distance
from phi.kernels.cpu.loop_spec import HEADER, ListSpec, LoopSpec, Memory, traits_of
from phi.kernels.lowering.buckets import DRAW_OFFSET, SLOT_BYTES
from phi.registry.observe.compiles import compiling

_SIZES, _FIRST_BLOCKS, _SEEDS, _ADDRESSES = range(4)
_BLOCKS = Grain(share_multiple=1, smallest_share=1, chunk=1, help_from=1)  # they differ in size, so threads always help
_DRAWS_AT_ONCE = 1 << 11


@functools.lru_cache(maxsize=512)
def compile_list_kernel(spec: ListSpec, isa: InstructionSet) -> Callable[[bytes], None]:
    traits = traits_of(spec.elements, isa) | {"the scalars' inputs": ", ".join(spec.scalars.program.inputs)}
    with compiling("a loop over lists with LLVM", ("CPU lists", spec.elements.program.family), traits):
        return compile_for_host(functools.partial(list_module, spec), isa)


def list_module(spec: ListSpec, target: Target) -> ir.Module:
    """The calling thread works out each member's scalars. Then all threads run the elements."""
    module = ir.Module()
    arguments = define(module, ENTRY)
    header = load_header(arguments)
    own = arguments.at(8 * len(HEADER))
    given = [own.at(8 * slot).load(kind) for slot, kind in enumerate((POINTER, POINTER, I64, I64))]
    if spec.scalars.program.outputs:
        with float_mode(constant(arguments.builder, I1, False), target):
            _member_scalars(spec, given[0], given[1], given[2], own.at(8 * len(given)), target)
    if spec.elements.outputs:
        _run_blocks(spec.elements, header, given, target)
    arguments.builder.ret_void()
    return module


def _member_scalars(spec: ListSpec, table: Expr, scratch: Expr, members: Expr, numbers: Expr, target: Target) -> None:
    program, slots = spec.scalars.program, spec.elements.numbers
    with counting(members.like(0), members) as member:
        cells = [table.at((members * (_ADDRESSES + column) + member) * 8) for column in range(spec.columns)]
        with members.builder.if_then((cells[-1].load(I64) != 0).value):  # or it is left out
            pointers, own = [cell.load(POINTER) for cell in cells], scratch.at(member * (SLOT_BYTES * len(slots)))
            pointers += [own.at(SLOT_BYTES * slot) for slot in range(len(slots))]
            values, outputs = scalar_values(spec.scalars, pointers, numbers, target), iter(spec.scalars.outputs)
            for name, index in program.outputs:
                if name == DRAW_OFFSET:
                    own.store(table.at((members * _SEEDS + member) * 8).load(I64))
                if name in slots:
                    own.at(SLOT_BYTES * slots.index(name)).store(
                        cast(values[index], I64 if name == DRAW_OFFSET else F64)
                    )
                else:
                    memory = next(outputs)
                    pointers[memory.pointer].store(to_memory(values[index], memory.dtype, target))


def _run_blocks(spec: LoopSpec, header: dict[str, Expr], given: list[Expr], target: Target) -> None:
    team = Team(header, capacity=len(given) + 1)
    table, scratch, members, block_size = map(team.carry, given)
    draws = DrawCache(scratch, members.like(_DRAWS_AT_ONCE), target) if any(x.drawn for x in spec.streams) else None

    def entry(column: int, member: Expr, kind: ir.Type = I64) -> Expr:
        return table.at((members * column + member) * 8).load(kind)

    with float_mode(team.carry(header["flush"]) != 0, target), team.chunks(_BLOCKS) as (block, _, _):
        member = last_index(members, lambda each: entry(_FIRST_BLOCKS, each) <= block)
        size, start = entry(_SIZES, member), (block - entry(_FIRST_BLOCKS, member)) * block_size
        stop, slots = (
            (start + block_size).intrinsic("smin", size),
            scratch.at(member * (SLOT_BYTES * len(spec.numbers))),
        )
        bases = {each: entry(_ADDRESSES + each.pointer, member, POINTER) for each in spec.streams if each.pointer >= 0}
        scalars = scalar_values(spec, [], slots, target)
        present = entry(_ADDRESSES, member) != 0
        proceed = present if spec.program.skip is None else present & ~scalars[spec.program.skip]
        with team.builder.if_then(proceed.value):
            step = VectorStep(spec, scalars, team.builder, lambda scalar: scalar, target)
            if any(spec.outputs[0].summed):
                partials = scratch.at((members * len(spec.numbers) + block * len(spec.outputs)) * SLOT_BYTES)
                for index, total in enumerate(_reduce(spec, bases, step, start, stop, size)):
                    partials.at(index * SLOT_BYTES).store(total)
            elif draws is not None:
                draws.restart(slots)
                _walk_with_draws(spec, bases, step, draws, slots, start, stop, size)
            else:
                walk(spec, bases, step, start, stop, size)
    team.run()


def _walk_with_draws(
    spec: LoopSpec,
    bases: dict[Memory, Expr],
    step: VectorStep,
    draws: DrawCache,
    pair: Expr,
    start: Expr,
    stop: Expr,
    size: Expr,
) -> None:
    (drawn,) = (memory for memory in spec.streams if memory.drawn)
    with counting(start, stop, _DRAWS_AT_ONCE) as first:
        offset = first * drawn.dtype.itemsize
        base = draws.run(pair.at(offset), first.like(_DRAWS_AT_ONCE)).at(-offset)
        walk(spec, {**bases, drawn: base}, step, first, (first + _DRAWS_AT_ONCE).intrinsic("smin", stop), size)


def _reduce(
    spec: LoopSpec, bases: dict[Memory, Expr], step: VectorStep, start: Expr, stop: Expr, size: Expr
) -> Iterator[Expr]:
    tail = stop - ((stop - start) & (step.lanes - 1))
    maxima = [name.startswith("max") for name in spec.program.output_names]
    joins = [_larger if is_maximum else operator.add for is_maximum in maxima]
    neutral = [constant(start.builder, ir.VectorType(F64, step.lanes), -math.inf if each else 0) for each in maxima]

    def terms(index: Expr, mask: Expr | None = None) -> list[Expr]:
        emitted = step.emit(bases, index, mask)
        return [cast(emitted[memory], F64) for memory in spec.outputs]

    def add(index: Expr, totals: list[Expr]) -> list[Expr]:
        if spec.prefetch:
            step.prefetch(bases, (index + prefetch_distance(bases)).intrinsic("smin", size))
        return list(map(operator.call, joins, totals, terms(index)))

    totals, mask = folding(start, tail, step.lanes, neutral, add), step.first_lanes(stop - tail)
    for join, total, last, nothing in zip(joins, totals, terms(tail, mask), neutral, strict=True):
        total = join(total, select(mask, last, nothing))
        while total.lanes and total.lanes > 1:
            total = join(*total.halves())
        yield total.emit("bitcast", F64)


def _larger(x: Expr, y: Expr) -> Expr:
    return select((x > y) | (x != x), x, y)
