"""The tile loop: any functor over any views, with each output summed over the axes that it lacks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from phi.kernels.cpu.jit.arithmetic.conversions import to_memory
from phi.kernels.cpu.jit.arithmetic.draws import DrawCache
from phi.kernels.cpu.jit.arithmetic.expression import Expr, counting, folding, select, stack_memory
from phi.kernels.cpu.jit.llvm import Target
from phi.kernels.cpu.jit.staging import Window, copy_elements, copy_transposing
from phi.kernels.cpu.jit.sums import GROUP, Sums
from phi.kernels.cpu.jit.team import Grain, Team
from phi.kernels.cpu.jit.vector_step import VectorStep, prefetch_distance, store_vector
from phi.kernels.cpu.loop_spec import LoopSpec, Memory, Reach
from phi.kernels.cpu.tile_geometry import Geometry
from phi.kernels.lowering.tiling import COLUMNS, ROWS


class Tile(NamedTuple):
    views: dict[Memory, Window]
    width: Expr
    height: Expr


class TileLoop:
    """A view whose rows are not dense goes through a buffer on the stack, one tile at a time."""

    def __init__(
        self, spec: LoopSpec, geometry: Geometry, bases: dict[Memory, Expr], step: VectorStep, target: Target
    ) -> None:
        self._spec, self._geometry, self._bases, self._step, self._target = spec, geometry, bases, step, target
        self._builder = geometry.width.builder
        self._zero: Expr = geometry.width.like(0)
        # Never a large power of two, which would put every row in the same cache sets.
        pitch = (geometry.width + step.lanes) // step.lanes * step.lanes
        self._buffers = {
            memory: self._new_buffer(stream, memory.dtype.itemsize, pitch)
            for stream, memory in enumerate(bases)
            if memory.reach.is_staged
        }
        self._draws = {
            memory: DrawCache(base, geometry.width, target) for memory, base in bases.items() if memory.drawn
        }
        self._sums = {
            memory: Sums(memory, spec.program.instructions[index].dtype, pitch, geometry.height, step.lanes)
            for memory, (_, index) in zip(spec.outputs, spec.program.outputs, strict=True)
            if any(memory.summed)
        }

    def run(self, team: Team) -> None:
        geometry, along = self._geometry, self._spec.along
        with team.chunks(Grain(1, 1, geometry.chunk, 2)) as (start, stop, _), counting(start, stop) as number:
            task = _digits(number, [axis.tasks for axis in geometry.axes])
            first = task[along] * geometry.steps
            end = (first + geometry.steps).intrinsic("smin", geometry.axes[along].tiles)
            with counting(first, end) as index:
                tile = self._locate(task, [index if axis == along else at for axis, at in enumerate(task)])
                for memory, sums in self._sums.items():
                    with self._only_if(index == first, memory):
                        sums.clear()
                self._run_tile(tile)
                for memory in self._sums:
                    with self._only_if(index + 1 == end, memory):
                        self._write_sums(memory, tile)

    def _new_buffer(self, stream: int, itemsize: int, pitch: Expr) -> Window:
        """Rows that are all one in the view are one in the buffer too."""
        row_step = select(self._row_step(stream) == 0, 0, pitch * itemsize)
        return Window(stack_memory(self._builder, pitch * self._geometry.height * itemsize), row_step, itemsize)

    def _row_step(self, stream: int) -> Expr:
        rows = self._geometry.axes[ROWS].dims
        return rows[0].strides[stream] if rows else self._zero

    @contextmanager
    def _only_if(self, condition: Expr, memory: Memory) -> Iterator[None]:
        """For a sum along the task's axis. Any other begins and ends in each tile."""
        if memory.summed[self._spec.along]:
            with self._builder.if_then(condition.value):
                yield
        else:
            yield

    def _locate(self, task: list[Expr], tile: list[Expr]) -> Tile:
        geometry, origins = self._geometry, list(self._bases.values())
        extents = []
        for axis, task_index, tile_index, extent in zip(
            geometry.axes, task, tile, (geometry.width, geometry.height, self._zero.like(1)), strict=True
        ):
            origins = [
                origin.at(task_index * stride) for origin, stride in zip(origins, axis.task_strides, strict=True)
            ]
            indices = _digits(tile_index, [dim.count for dim in axis.dims])
            if indices:
                indices[0] *= extent
                extent = (axis.dims[0].size - indices[0]).intrinsic("smin", extent)
            extents.append(extent)
            for index, dim in zip(indices, axis.dims, strict=True):
                origins = [origin.at(index * stride) for origin, stride in zip(origins, dim.strides, strict=True)]
        column_steps = geometry.axes[COLUMNS].dims[0].strides
        views = {
            memory: Window(origins[stream], self._row_step(stream), column_steps[stream])
            for stream, memory in enumerate(self._bases)
        }
        return Tile(views, extents[COLUMNS], extents[ROWS])

    def _run_tile(self, tile: Tile) -> None:
        for memory in dict.fromkeys(memory for _, memory in self._spec.inputs if memory in self._buffers):
            buffer, view, size = self._buffers[memory], tile.views[memory], memory.dtype.itemsize
            if memory.drawn:
                self._draws[memory].fill(buffer, view, tile.height, tile.width)
            elif memory.reach is Reach.TRANSPOSED:
                copy_transposing(buffer.transposed, view.transposed, tile.width, tile.height, size)
            else:
                copy_elements(buffer, view, select(self._zero == view.row_step, 1, tile.height), tile.width, size)
        with counting(self._zero, tile.height) as row:
            self._run_row(tile, row)
            for sums in self._sums.values():
                sums.end_row(row, tile.height)
        for memory in self._spec.outputs:
            if memory not in self._sums:
                self._unstage(memory, tile)

    def _run_row(self, tile: Tile, row: Expr) -> None:
        step, zero = self._step, self._zero
        starts = {memory: self._buffers.get(memory, view).at(row, zero) for memory, view in tile.views.items()}
        for memory, draws in self._draws.items():
            if memory.reach is Reach.DENSE:
                starts[memory] = draws.run(starts[memory], tile.width)
        across = [memory for memory, sums in self._sums.items() if sums.over_columns]
        prefetch = self._prefetcher(tile, starts)

        def run_vector(column: Expr, totals: list[Expr], mask: Expr | None) -> list[Expr]:
            terms = step.emit(starts, column, mask)
            for memory, sums in self._sums.items():
                if not sums.over_columns:
                    sums.add(row, column, terms[memory])
            return [
                self._sums[memory].plus(total, terms[memory], mask)
                for memory, total in zip(across, totals, strict=True)
            ]

        def run_whole_vector(column: Expr, totals: list[Expr]) -> list[Expr]:
            if may_repeat:
                column = column.intrinsic("smin", tile.width - step.lanes)
            prefetch(column)
            return run_vector(column, totals, None)

        # A masked store is slow, so a row's last vector overlaps the one before, where that changes nothing.
        may_repeat = not self._sums and {memory for _, memory in self._spec.inputs}.isdisjoint(self._spec.outputs)
        tail = select(tile.width < step.lanes, 0, tile.width) if may_repeat else tile.width & -step.lanes
        by_row, group = [self._sums[memory] for memory in across], GROUP * step.lanes

        def run_group(first: Expr, totals: list[Expr]) -> list[Expr]:
            end, empty = (first + group).intrinsic("smin", tail), [sums.empty_group for sums in by_row]
            groups = folding(first, end, step.lanes, empty, run_whole_vector)
            return [sums.plus(total, each) for sums, total, each in zip(by_row, totals, groups, strict=True)]

        stride, body = (group, run_group) if across else (step.lanes, run_whole_vector)
        totals = folding(zero, tail, stride, [sums.zeros for sums in by_row], body)
        totals = folding(
            tail,
            tile.width,
            step.lanes,
            totals,
            lambda at, sofar: run_vector(at, sofar, step.first_lanes(tile.width - at)),
        )
        for memory, total in zip(across, totals, strict=True):
            self._sums[memory].add(row, zero, total)

    def _prefetcher(self, tile: Tile, starts: dict[Memory, Expr]) -> Callable[[Expr], None]:
        """Further along the row, and near its end in the next one. All but that choice is worked out once for a row."""
        dense = [
            memory for memory in starts if memory.reach is Reach.DENSE and not (memory.drawn or any(memory.summed))
        ]
        if not (dense and self._spec.prefetch):
            return lambda _: None
        ahead = tile.width.intrinsic("smin", prefetch_distance(dense))
        wraps_at = select(tile.height > 1, tile.width - ahead, tile.width)
        in_this_row = {memory: starts[memory].at(ahead * memory.dtype.itemsize) for memory in dense}
        in_the_next = {
            memory: start.at(ahead.like(tile.views[memory].row_step) - tile.width * memory.dtype.itemsize)
            for memory, start in in_this_row.items()
        }

        def prefetch(column: Expr) -> None:
            wraps = column >= wraps_at
            self._step.prefetch({each: select(wraps, in_the_next[each], in_this_row[each]) for each in dense}, column)

        return prefetch

    def _write_sums(self, memory: Memory, tile: Tile) -> None:
        sums, step, zero = self._sums[memory], self._step, self._zero
        window = self._buffers.get(memory, tile.views[memory])
        tile = tile._replace(height=zero.like(1)) if sums.over_rows else tile
        with counting(zero, tile.height) as row:

            def write(column: Expr, mask: Expr | None = None) -> None:
                stored = to_memory(sums.read(row, column), memory.dtype, self._target)
                store_vector(window.at(row, column), stored, mask)

            if sums.over_columns:
                write(zero)
            else:
                tail = tile.width & -step.lanes
                with counting(zero, tail, step.lanes) as column:
                    write(column)
                with self._builder.if_then((tail < tile.width).value):
                    write(tail, step.first_lanes(tile.width - tail))
        self._unstage(memory, tile)

    def _unstage(self, memory: Memory, tile: Tile) -> None:
        if memory in self._buffers:
            copy = copy_transposing if memory.reach is Reach.TRANSPOSED else copy_elements
            copy(tile.views[memory], self._buffers[memory], tile.height, tile.width, memory.dtype.itemsize)


def _digits(number: Expr, counts: list[Expr]) -> list[Expr]:
    """In a mixed radix, the fastest first."""
    digits = []
    for count in counts[:-1]:
        digits.append(number % count)
        number = number // count
    return [*digits, number] if counts else []
