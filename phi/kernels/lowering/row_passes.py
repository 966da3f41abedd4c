"""The passes over memory that run a program over rows, on any backend.

In each pass a task holds some rows, or one part of them, and reduces what it holds. That one loop also combines the
results of the parts, as a program over the rows of a scratch buffer.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from phi.compiler.graph import REDUCTIONS, Graph, Level, Node
from phi.compiler.wide_rows import first_round
from phi.core.dtype import DataType
from phi.core.memory.iteration import plan_iteration
from phi.core.strides import Dims, packed
from phi.kernels.lowering.row_call import RowCall, RowStream, RowStreams
from phi.kernels.lowering.scratch_memory import ScratchMemory
from phi.kernels.lowering.tiling import ceil_div

# Rows of partial sums start at multiples of this many elements, and never a power of two apart.
_PADDING = 32


class RowWork(NamedTuple):
    """Sizes and strides list the fastest dimension first."""

    program: Graph
    sizes: Dims
    width: int
    inputs: RowStreams
    outputs: RowStreams

    def varies_along_rows(self, name: str) -> bool:
        """Of an output."""
        return self.program.instructions[dict(self.program.outputs)[name]].per_element

    @property
    def accumulated(self) -> list[str]:
        """The outputs whose elements are summed over rows."""
        return [name for name, each in self.outputs.items() if 0 in each.strides and self.varies_along_rows(name)]


class RowTile(Protocol):
    @property
    def columns(self) -> int:
        """How many a task holds of a row."""

    def tasks(self, rows: int, beside: int, accumulates: bool) -> int:
        """Among how many so many rows are shared, where each such task has so many beside it."""


Tile = TypeVar("Tile", bound=RowTile)


class RowPass(NamedTuple, Generic[Tile]):
    """The rows come in groups of `span`. A task takes one part of some rows of one group."""

    work: RowWork
    tile: Tile
    span: int
    tasks: int  # for each part of a group
    parts: int

    @property
    def all_tasks(self) -> int:
        return math.prod(self.work.sizes) // self.span * self.tasks * self.parts


class RowPasses(Generic[Tile]):
    def __init__(self, call: RowCall, tiler: Callable[[RowWork, bool], Tile]) -> None:
        """The `tiler` is also told whether the rows are to be taken in parts."""
        self.passes: list[RowPass[Tile]] = []
        self.sums: list[RowWork] = []  # left to do: each adds up the partial sums of outputs that lack some rows
        self.scratch = ScratchMemory(call.binding.lead.place)
        self._tiler = tiler
        self._add(_merged(call.program, call.leading, call.width, call.inputs, call.outputs))

    def add_sums(self) -> None:
        """As further passes of the same loop."""
        for work in self.sums:
            self._add(_merged(work.program, work.sizes[::-1], work.width, *map(_reversed, (work.inputs, work.outputs))))

    def _add(self, work: RowWork) -> None:
        while work.width > (tile := self._tiler(work, False)).columns and work.program.nodes_of(*REDUCTIONS):
            work = self._after_a_round(work)
            if not work.outputs:
                return
        self._add_pass(work, tile)

    def _after_a_round(self, work: RowWork) -> RowWork:
        of_parts, combined, rest = first_round(work.program, len(self.passes))
        first = _of(of_parts, work, work.inputs, {})
        tile = self._tiler(first, True)
        parts = ceil_div(work.width, tile.columns)
        results = {name: self._buffer(of_parts, name, work.sizes, parts) for name in of_parts.output_names}
        self._add_pass(first._replace(outputs=results), tile)

        names = (name for name in combined.output_names if name not in work.outputs)
        totals = {name: self._buffer(combined, name, work.sizes, 1)._replace(column=0) for name in names}
        self._add(_of(combined, work._replace(width=parts), work.inputs | results, work.outputs | totals))
        return _of(rest, work, work.inputs | totals, work.outputs)

    def _buffer(self, program: Graph, output: str, sizes: Dims, width: int) -> RowStream:
        dtype, dims = _dtype_of(program, output), (width, *sizes)
        position = self.scratch.reserve(math.prod(dims) * dtype.itemsize)
        return RowStream(position, dtype, packed(dims, range(len(dims)))[1:], 1)

    def _add_pass(self, work: RowWork, tile: Tile) -> None:
        """A task keeps its sums over the dimensions that all of them lack. One of the `sums` adds up the rest."""
        accumulated, rank = work.accumulated, len(work.sizes)
        inner = [dim for dim in range(rank) if all(work.outputs[name].strides[dim] == 0 for name in accumulated)]
        keeps_sums, inner = bool(accumulated and inner), inner or list(range(rank))
        span = math.prod(work.sizes[dim] for dim in inner)
        parts = 1 if work.width <= tile.columns else ceil_div(work.width, tile.columns)
        beside = parts * math.prod(work.sizes[dim] for dim in range(rank) if dim not in inner)
        tasks = tile.tasks(span, beside, bool(accumulated))

        outputs = dict(work.outputs)
        for name, total in work.outputs.items():
            if 0 in total.strides:
                within = inner if keeps_sums and name in accumulated else []
                outputs[name], finish = self._partial_sums(work, name, within, tasks)
                _add_or_join(self.sums, finish)

        order = [*inner, *(dim for dim in range(rank) if dim not in inner)]
        self.passes.append(RowPass(_reordered(work._replace(outputs=outputs), order), tile, span, tasks, parts))

    def _partial_sums(self, work: RowWork, name: str, within: list[int], tasks: int) -> tuple[RowStream, RowWork]:
        """A buffer for the terms of an output, and the work that sums it. Each task sums those `within` itself."""
        total, sizes, dtype = work.outputs[name], work.sizes, _dtype_of(work.program, name)
        width = 1 if not work.varies_along_rows(name) else work.width if total.length is None else total.length
        kept = [dim for dim, stride in enumerate(total.strides) if stride != 0]
        summed = [dim for dim in range(len(sizes)) if dim not in (*kept, *within)]
        step = 1 if width == 1 else ceil_div(width, 2 * _PADDING) * 2 * _PADDING + _PADDING
        strides, elements = [0] * len(sizes), step * (tasks if within else 1)
        for dim in (*summed, *kept):
            strides[dim], elements = elements, elements * sizes[dim]
        position = self.scratch.reserve(elements * dtype.itemsize)
        column = int(work.varies_along_rows(name))
        partial = RowStream(position, dtype, tuple(strides), column, length=total.length, task=step if within else 0)

        nodes = Node("input", (), dtype, Level.ELEMENT, name), Node("sum", (0,), dtype, Level.ROW)
        terms = RowStream(position, dtype, (1, *(strides[dim] for dim in kept)), step)
        result = RowStream(total.position, total.dtype, (total.column, *(total.strides[dim] for dim in kept)), 0)
        count = math.prod(sizes[dim] for dim in summed) * (tasks if within else 1)
        dims = (width, *(sizes[dim] for dim in kept))
        return partial, RowWork(Graph(nodes, ((name, 1),)), dims, count, {name: terms}, {name: result})


def _dtype_of(program: Graph, output: str) -> DataType:
    return program.instructions[dict(program.outputs)[output]].dtype


def _of(program: Graph, like: RowWork, inputs: RowStreams, outputs: RowStreams) -> RowWork:
    """With just the streams that the program has."""
    read = {name: inputs[name] for name in program.inputs if name in inputs}
    written = {name: outputs[name] for name in program.output_names if name in outputs}
    return like._replace(program=program, inputs=read, outputs=written)


def _merged(program: Graph, leading: Dims, width: int, inputs: RowStreams, outputs: RowStreams) -> RowWork:
    """From dims in torch's order. The tensors that vary along the rows set the order of the rows."""
    work = _of(program, RowWork(program, (), width, {}, {}), inputs, outputs)
    streams = [*work.outputs.values(), *work.inputs.values()]
    order = sorted(range(len(streams)), key=lambda at: streams[at].column == 0 or streams[at].drawn)
    iteration = plan_iteration(leading, tuple(streams[at].strides for at in order))
    return _with_strides(work, iteration.sizes, (iteration.strides[order.index(at)] for at in range(len(streams))))


def _reordered(work: RowWork, order: Sequence[int]) -> RowWork:
    streams = (*work.outputs.values(), *work.inputs.values())
    sizes, *strides = (tuple(each[dim] for dim in order) for each in (work.sizes, *(x.strides for x in streams)))
    return _with_strides(work, sizes, strides)


def _with_strides(work: RowWork, sizes: Dims, strides: Iterable[Dims]) -> RowWork:
    """Of the outputs, and then of the inputs."""
    given = iter(strides)
    outputs = {name: stream._replace(strides=next(given)) for name, stream in work.outputs.items()}
    inputs = {name: stream._replace(strides=next(given)) for name, stream in work.inputs.items()}
    return work._replace(sizes=sizes, inputs=inputs, outputs=outputs)


def _reversed(streams: RowStreams) -> RowStreams:
    return {name: stream._replace(strides=stream.strides[::-1]) for name, stream in streams.items()}


def _add_or_join(works: list[RowWork], new: RowWork) -> None:
    """Sums of one shape, such as a weight's and a bias's, share a pass."""
    for at, old in enumerate(works):
        if (old.sizes, old.width) == (new.sizes, new.width):
            start, (terms, total) = len(old.program.instructions), new.program.instructions
            nodes = (*old.program.instructions, terms, total._replace(operands=(start,)))
            program = Graph(nodes, (*old.program.outputs, (terms.text, start + 1)))
            works[at] = RowWork(program, old.sizes, old.width, old.inputs | new.inputs, old.outputs | new.outputs)
            return
    works.append(new)
