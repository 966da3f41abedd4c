"""The many-tensor loop: any functor over the members of a table, whose threads share out the members' blocks.

The table is int64 and column-major: each member's elements, first block, seed and width, then each list's addresses.
Scratch memory has each member's slots, and then each block's partial results.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from phi.compiler.blocks import BLOCK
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
from phi.kernels.cpu.jit.vector_step import VectorStep, address_of, prefetch_distance
from phi.kernels.cpu.loop_spec import HEADER, ListSpec, LoopSpec, Memory, Reach, traits_of
from phi.kernels.lowering.buckets import DRAW_OFFSET, SLOT_BYTES
from phi.registry.observe.compiles import compiling

_SIZES, _FIRST_BLOCKS, _SEEDS, _WIDTHS, _ADDRESSES = range(5)
_BLOCKS = Grain(share_multiple=1, smallest_share=1, chunk=1, help_from=1)  # they differ in size, so threads always help
_DRAWS_AT_ONCE = 1 << 11


class _Run(NamedTuple):
    """Elements that follow each other in memory. Nothing past `end` is prefetched."""

    bases: dict[Memory, Expr]
    start: Expr
    stop: Expr
    end: Expr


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
        _run_blocks(spec.elements, spec.has_scales, header, given, target)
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


def _run_blocks(spec: LoopSpec, has_scales: bool, header: dict[str, Expr], given: list[Expr], target: Target) -> None:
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
            run, width = _Run(bases, start, stop, size), entry(_WIDTHS, member) if has_scales else None
            if any(spec.outputs[0].summed):
                partials = scratch.at((members * len(spec.numbers) + block * len(spec.outputs)) * SLOT_BYTES)
                _reduce(spec, step, run, width, partials)
            else:
                with _with_draws(spec, run, draws, slots) as part, _by_rows(part, width) as row:
                    walk(spec, row.bases, step, row.start, row.stop, row.end)
    team.run()


@contextmanager
def _with_draws(spec: LoopSpec, run: _Run, draws: DrawCache | None, pair: Expr) -> Iterator[_Run]:
    """Generate a loop over the parts of a run whose draws are made at once, if it needs any."""
    if draws is None:
        yield run
        return
    (drawn,) = (memory for memory in spec.streams if memory.drawn)
    draws.restart(pair)
    with counting(run.start, run.stop, _DRAWS_AT_ONCE) as first:
        offset = first * drawn.dtype.itemsize
        base = draws.run(pair.at(offset), first.like(_DRAWS_AT_ONCE)).at(-offset)
        yield _Run({**run.bases, drawn: base}, first, (first + _DRAWS_AT_ONCE).intrinsic("smin", run.stop), run.end)


@contextmanager
def _by_rows(run: _Run, width: Expr | None) -> Iterator[_Run]:
    """Generate a loop over the rows of a member with scales, whose run counts as if they were padded."""
    if width is None:
        yield run
        return
    padded = (width + (BLOCK - 1)) & -BLOCK
    with counting(run.start // padded, (run.stop + padded - 1) // padded) as row:
        first = row * padded
        bases = {
            each: address_of(each, base, first if each.drawn or each.reach is Reach.PER_BLOCK else row * width)
            for each, base in run.bases.items()
        }
        start, stop = (run.start - first).intrinsic("smax", 0), (run.stop - first).intrinsic("smin", width)
        yield _Run(bases, start, stop, run.end - first)


def _reduce(spec: LoopSpec, step: VectorStep, run: _Run, width: Expr | None, partials: Expr) -> None:
    maxima = [name.startswith("max") for name in spec.program.output_names]
    joins = [_larger if is_maximum else operator.add for is_maximum in maxima]
    nothing = [constant(partials.builder, F64, -math.inf if each else 0) for each in maxima]
    places = [partials.at(index * SLOT_BYTES) for index in range(len(maxima))]
    for place, value in zip(places, nothing, strict=True):
        place.store(value)
    with _by_rows(run, width) as (bases, start, stop, end):
        tail, neutral = stop - ((stop - start) & (step.lanes - 1)), [each.splat(step.lanes) for each in nothing]

        def terms(index: Expr, mask: Expr | None = None) -> list[Expr]:
            emitted = step.emit(bases, index, mask)
            return [cast(emitted[memory], F64) for memory in spec.outputs]

        def add(index: Expr, totals: list[Expr]) -> list[Expr]:
            if spec.prefetch:
                step.prefetch(bases, (index + prefetch_distance(bases)).intrinsic("smin", end))
            return list(map(operator.call, joins, totals, terms(index)))

        totals, mask = folding(start, tail, step.lanes, neutral, add), step.first_lanes(stop - tail)
        for join, total, last, empty, place in zip(joins, totals, terms(tail, mask), neutral, places, strict=True):
            total = join(total, select(mask, last, empty))
            while total.lanes and total.lanes > 1:
                total = join(*total.halves())
            place.store(join(place.load(F64), total.emit("bitcast", F64)))


def _larger(x: Expr, y: Expr) -> Expr:
    return select((x > y) | (x != x), x, y)
