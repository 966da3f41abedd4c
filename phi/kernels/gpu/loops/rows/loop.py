"""The loop over rows, printed around the passes of one program, since their number and their values vary.

A block holds a tile in registers while it runs all passes, so each element is read once. The source has only
positions, and no text of a user's.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from phi.compiler.graph import Graph
from phi.compiler.rows import COLUMN, WIDTH, partner_name
from phi.compiler.schedule import schedule
from phi.core.support.printed_code import define_function
from phi.kernels.gpu.loops.conversions import load_scalars, store, widened
from phi.kernels.gpu.loops.device_function import device_function
from phi.kernels.gpu.loops.draws import draw_each, draw_rows
from phi.kernels.gpu.loops.overlap import await_turn
from phi.kernels.gpu.loops.rows.steps import larger, loaded_again, neighbours, reduction
from phi.kernels.gpu.loops.tile_addresses import quotient
from phi.kernels.gpu.rows.spec import Counts, RowAccess, Rows
from phi.kernels.lowering.philox import DRAWS_PER_BLOCK

_PARAMETERS = "elements, cells, outputs, cell_outputs, numbers, geometry"
_CONSTANTS = "functor: tl.constexpr, shape: tl.constexpr, overlap: tl.constexpr"
_HELPERS = {
    "tl": tl,
    "await_turn": await_turn,
    "draw_each": draw_each,
    "draw_rows": draw_rows,
    "larger": larger,
    "load_scalars": load_scalars,
    "loaded_again": loaded_again,
    "neighbours": neighbours,
    "quotient": quotient,
    "store": store,
    "widened": widened,
}
_NEUTRAL, _COMBINED = {"sum": "0", "max": "float('-inf')"}, {"sum": "{} + {}", "max": "larger({}, {})"}

Lines = Iterator[str]


@functools.cache
def row_loop(program: Graph, inputs: tuple[str, ...], shape: Rows, has_ptx: bool) -> Any:
    printer = _Printer(program, inputs, shape, has_ptx)
    lines = (f"def row_loop({_PARAMETERS}, {_CONSTANTS}):", *_indented(printer.kernel()))
    return triton.jit(define_function("row_loop", "\n".join(lines) + "\n", _HELPERS | printer.functions))


def _indented(lines: Lines) -> Lines:
    return (f"    {line}" for line in lines)


class _Printer:
    """Tensors are numbered, the inputs first. `c0`, `c1` and so on are the columns of each chunk."""

    def __init__(self, program: Graph, inputs: tuple[str, ...], shape: Rows, has_ptx: bool) -> None:
        self._program, self._inputs, self._shape, self._tile = program, inputs, shape, shape.tile
        self._accesses, self._chunks = (*shape.reads, *shape.writes), range(shape.tile.chunks)
        self._outputs = {name: len(shape.reads) + at for at, name in enumerate(program.output_names)}
        self._sums = [at for at, access in enumerate(self._accesses) if access.accumulated]
        self._types = {self._outputs[name]: program.instructions[at] for name, at in program.outputs}
        self._index = "tl.int64" if shape.wide else "tl.int32"
        self._dims = self._tile.rows, self._tile.chunk
        self._hoisted = [
            at
            for at, access in enumerate(shape.reads)
            if self._tile.blocks and self._tile.hoists and not (access.moves or access.drawn)
        ]
        self._pairs_chunks = shape.distance == self._tile.chunk and self._tile.chunks % 2 == 0 and not shape.is_ragged
        self._repacks = has_ptx and self._tile.repacks
        self._passes = schedule(program, early=program.output_names)
        self.functions = {
            f"pass{turn}": device_function(each, tuple(each.inputs), has_ptx)
            for turn, each in enumerate(self._passes)
            if each.outputs
        }

    def kernel(self) -> Lines:
        shape, tile = self._shape, self._tile
        yield "await_turn(overlap)"
        yield from (f"{name} = tl.full((), geometry[0][{at}], {self._index})" for at, name in enumerate(Counts._fields))
        yield f"width *= {shape.width_unit}"
        if self._pairs_chunks and not shape.in_parts:  # so that all tests of a column fold away
            yield f"whole_width = tl.full((), {tile.columns}, tl.int32)"
        yield "scalars = load_scalars(cells, numbers)"
        yield f"task = tl.program_id(0).to({self._index})"
        yield "part = task % parts" if shape.in_parts else "part = 0"
        yield from ["task = task // parts"] * shape.in_parts
        yield f"start = part * {tile.columns}"
        yield f"lanes = tl.arange(0, {tile.rows})[:, None]"
        for chunk in self._chunks:
            yield f"c{chunk} = start + {chunk * tile.chunk} + tl.arange(0, {tile.chunk})[None, :]"
        for chunk in self._chunks if (distance := shape.distance) else ():
            if self._pairs_chunks:
                yield f"p{chunk} = c{chunk ^ 1}"
            else:
                yield f"p{chunk} = c{chunk} + tl.where(c{chunk} // {distance} % 2 == 0, {distance}, -{distance})"
                if (run := math.gcd(distance, tile.chunk)) > 1:  # which Triton 3.9 does not find out
                    yield f"p{chunk} = tl.max_contiguous(tl.multiple_of(p{chunk}, [1, {run}]), [1, {run}])"
        if tile.blocks:
            yield from self._over_many_tiles()
        elif shape.in_parts and shape.is_ragged:  # masks in every part slow a loss's gradient by a seventh
            yield from self._rows_of("task")
            yield f"if start + {tile.columns} <= width:"
            yield from _indented(self._one_tile(ragged=False))
            yield "else:"
            yield from _indented(self._one_tile(ragged=True))
        else:
            yield from self._rows_of("task")
            yield from self._one_tile(shape.is_ragged)

    def _over_many_tiles(self) -> Lines:
        tile, ragged = self._tile, self._shape.is_ragged
        yield "first = task // tasks * span"
        yield "task = task % tasks"
        for at in self._hoisted:
            yield from self._loads(at, ragged)
        for at in self._sums:
            yield from (f"sum{at}_{x} = tl.full({self._dims}, 0, tl.{self._types[at].dtype})" for x in self._chunks)
        yield f"turns = (span + {tile.rows - 1}) // {tile.rows}"
        yield f"for turn in tl.range(task, turns, tasks, num_stages={tile.stages}):"
        # From the end, where the kernel before this one has left some rows in the cache.
        yield from _indented(self._rows_of("(turns - 1 - turn)", "first + "))
        yield from _indented(self._one_tile(ragged))
        yield from self._offsets("first", self._sums, "group")
        for at in self._sums:
            start = f"group{at} + task * geometry[2][{at}][1] * {self._accesses[at].vector}"
            for chunk in self._chunks:
                total = f"tl.sum(sum{at}_{chunk}, 0, keep_dims=True)"
                mask = self._column_mask(self._accesses[at], chunk, ragged)
                yield f"store({self._base(at)} + ({start}) + c{chunk}, {total}, {' & '.join(mask) or None})"

    def _rows_of(self, turn: str, first: str = "") -> Lines:
        yield f"live = {turn} * {self._tile.rows} + lanes < span"
        yield f"row = {first}{turn} * {self._tile.rows} + lanes"
        moving = [at for at, access in enumerate(self._accesses) if access.moves and not access.accumulated]
        yield from self._offsets("row", moving, "at")

    def _offsets(self, row: str, tensors: list[int], name: str) -> Lines:
        rank = self._shape.rank
        yield f"{name}_rest = {row}"
        for dim in range(rank - 1):
            yield f"{name}_slower = quotient({name}_rest, geometry[1][{dim}], {self._shape.wide})"
            yield f"{name}_index{dim}, {name}_rest = {name}_rest - {name}_slower * geometry[1][{dim}][0], {name}_slower"
        yield f"{name}_index{rank - 1} = {name}_rest" if rank else "pass"
        for at in tensors:
            offset = " + ".join(f"{name}_index{dim} * geometry[2][{at}][{2 + dim}]" for dim in range(rank))
            # A hint for the layout, which with no alignment gives no vectors. Triton 3.6 fails on one for a single row.
            if self._accesses[at].columns == "across" and self._tile.rows > 1:
                yield f"{name}{at} = tl.max_contiguous({offset}, [{self._tile.rows}, 1])"
            else:
                yield f"{name}{at} = ({offset}) * {self._accesses[at].vector}"

    def _one_tile(self, ragged: bool) -> Lines:
        reads = self._shape.reads
        tensors, numbers = self._inputs[: len(reads)], self._inputs[len(reads) :]
        # In place, the target must be loaded before any store. A single row does not move.
        loaded = {at for at, access in enumerate(reads) if access.moves or self._tile.hoists or not self._shape.rank}
        for at in sorted(loaded.difference(self._hoisted)):
            yield from self._loads(at, ragged)
        known = {name: f"x{at}_{{}}" for at, name in enumerate(tensors)}  # to be formatted with a chunk's number
        known |= {name: f"scalars[{at}]" for at, name in enumerate(numbers)}
        known |= {COLUMN: "c{}", partner_name(COLUMN): "p{}", WIDTH: "whole_width"}
        for turn, each in enumerate(self._passes):
            chunks = self._chunks if turn % 2 else range(1)
            for at in (tensors.index(name) for name in each.inputs if name in tensors):
                if at not in loaded:
                    loaded.add(at)
                    yield from self._loads(at, ragged)
                elif self._repacks and turn > 1 and turn % 2 and reads[at].columns == "dense" and not reads[at].drawn:
                    yield from self._loads_again(at)
                    known[tensors[at]] = f"y{at}_{{}}"
            for chunk in chunks if each.outputs else ():
                arguments = "".join(f"{known[name].format(chunk)}, " for name in each.inputs)
                yield f"_, v{turn}_{chunk} = pass{turn}(({arguments}))"
            reduced = list[tuple[str, str]]()
            for at, name in enumerate(each.output_names):
                value = f"v{turn}_{{}}[{at}]" if turn % 2 else f"v{turn}_0[{at}]"
                if name in self._outputs:
                    yield from self._stores(self._outputs[name], value, ragged)
                elif turn % 2:
                    known[name] = f"r{turn}[{len(reduced)}]"
                    reduced.append((name.partition(" ")[0], value))
                else:
                    known[name] = value
            if reduced:
                yield from self._reductions(turn, reduced, ragged)

    def _reductions(self, turn: int, reduced: list[tuple[str, str]], ragged: bool) -> Lines:
        self.functions[f"reduce{turn}"] = reduction(tuple(kind for kind, _ in reduced))
        terms = []
        for kind, value in reduced:
            each = [value.format(chunk) for chunk in self._chunks]
            if ragged:
                each[-1] = f"tl.where(c{self._chunks[-1]} < width, {each[-1]}, {_NEUTRAL[kind]})"
            terms.append(f"tl.broadcast_to({functools.reduce(_COMBINED[kind].format, each)}, {self._dims})")
        yield f"r{turn} = reduce{turn}(({', '.join(terms)},))"

    def _loads(self, at: int, ragged: bool) -> Lines:
        access, base = self._accesses[at], self._base(at)
        for chunk in self._chunks:
            target = f"x{at}_{chunk}"
            if access.drawn:
                yield f"{target} = {self._draws(at, chunk)}"
            elif access.columns == "still" and chunk:
                yield f"{target} = x{at}_0"
            else:
                # Partners in one vector would be loaded one by one.
                near = access.swapped and self._shape.distance == 1 and self._tile.chunk > 1
                near = near and access.columns != "still"
                column = f"p{chunk}" if access.swapped and not near else f"c{chunk}"
                pointers, mask = self._addresses(at, base, column, chunk, ragged)
                options = ", other=0" * (access.length is not None)
                # A table that many rows share, as a rotation's is, should stay in the cache.
                options += ", eviction_policy='evict_last'" * (access.repeats and access.columns == "dense")
                loaded = f"widened(tl.load({pointers}, mask={mask}{options}))"
                yield f"{target} = neighbours({loaded})" if near else f"{target} = {loaded}"

    def _loads_again(self, at: int) -> Lines:
        """Such a tile holds whole rows, so `parts - 1` is a 0 that no compiler knows of."""
        yield f"if x{at}_0.dtype.primitive_bitwidth == 16:"
        yield from (f"    y{at}_{chunk} = loaded_again(x{at}_{chunk}, parts - 1)" for chunk in self._chunks)
        yield "else:"
        yield from (f"    y{at}_{chunk} = x{at}_{chunk}" for chunk in self._chunks)

    def _draws(self, at: int, chunk: int) -> str:
        access, tile = self._accesses[at], self._tile
        pair, start = (
            f"tl.load(elements[{at}]), tl.load(elements[{at}] + 1)",
            f"at{at}" if access.moves else "0 * lanes",
        )
        if access.vector == DRAWS_PER_BLOCK and tile.chunk >= DRAWS_PER_BLOCK:
            return f"draw_rows({pair}, {start} + start + {chunk * tile.chunk}, {tile.chunk})"
        return f"draw_each({pair}, {start} + c{chunk})"

    def _stores(self, at: int, value: str, ragged: bool) -> Lines:
        base = self._base(at)
        if not self._types[at].per_element:
            pointers = f"{base} + at{at}" if self._accesses[at].moves else f"{base} + 0 * lanes"
            yield f"store({pointers}{f' + part * geometry[2][{at}][0]' * self._shape.in_parts}, {value}, live)"
            return
        for chunk in self._chunks:
            if self._accesses[at].accumulated:
                term = value.format(chunk)
                yield f"sum{at}_{chunk} += {term if self._tile.rows == 1 else f'tl.where(live, {term}, 0)'}"
            else:
                pointers, mask = self._addresses(at, base, f"c{chunk}", chunk, ragged)
                yield f"store({pointers}, {value.format(chunk)}, {mask})"

    def _base(self, at: int) -> str:
        count = len(self._shape.reads)
        return f"{f'elements[{at}]' if at < count else f'outputs[{at - count}]'} + {self._accesses[at].offset}"

    def _addresses(self, at: int, base: str, column: str, chunk: int, ragged: bool) -> tuple[str, str | None]:
        """All have the whole tile's shape, so that Triton gives them one layout."""
        access = self._accesses[at]
        pointers = f"{base} + at{at}" if access.moves else f"{base} + 0 * lanes"
        mask = ["live"] * (self._tile.rows > 1 and (access.moves or at >= len(self._shape.reads)))
        if access.columns != "still":
            pointers += (
                f" + {column}" if access.columns == "dense" else f" + {column}.to({self._index}) * geometry[2][{at}][0]"
            )
            mask += self._column_mask(access, chunk, ragged, column)
        return pointers, " & ".join(mask) or None

    def _column_mask(self, access: RowAccess, chunk: int, ragged: bool, column: str = "") -> list[str]:
        column = column or f"c{chunk}"
        if access.length is not None:
            return [f"({column} < {access.length})"]
        may_lack_partner = column.startswith("p") and not self._pairs_chunks
        return [f"({column} < width)"] * (may_lack_partner or (ragged and chunk == self._chunks[-1]))
