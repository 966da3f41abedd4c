"""The passes over memory that run a program: its own, and those that add up the partial sums which it leaves."""

import math
from collections.abc import Callable, Iterable, Sequence, Set
from typing import NamedTuple

from phi.compiler.graph import Graph, Level, Node
from phi.core.dtype import DataType
from phi.core.memory.iteration import Iteration, own_sizes, plan_iteration
from phi.core.strides import Dims, broadcast_strides
from phi.kernels.lowering.philox import Draws
from phi.kernels.lowering.scratch_memory import ScratchMemory
from phi.kernels.lowering.tiling import AXES, Tiling, kinds_of, summed_axes
from phi.registry.define.prepared import Binding, Slot

# Partial sums may take this share of a full-size input's memory, or else so many bytes.
_SCRATCH_SHARE, _SMALL_SCRATCH = 0.05, 1 << 16


class Stream(NamedTuple):
    """A tensor that a loop walks through."""

    position: int  # of its address; below 0 for partial sums, whose addresses go after the call's
    dtype: DataType
    strides: Dims
    task_strides: Dims = (0, 0, 0)  # for partial sums: from those of one task to the next, on each axis
    drawn: bool = False  # see `Draws`


Streams = dict[str, Stream]


class Pass(NamedTuple):
    program: Graph
    inputs: Streams
    outputs: Streams
    iteration: Iteration  # its strides are those of the outputs, and then of the inputs
    tiling: Tiling | None  # None for the flat loop


Tiler = Callable[[Iteration, Sequence[Stream], Sequence[Stream]], Tiling]
"""A backend's choice, given the inputs and the outputs."""
Folder = Callable[[Iteration, Sequence[Stream], Sequence[Stream]], int]
"""Likewise, how many rows to take as one. It must divide their number."""


def streams_of(program: Graph, binding: Binding) -> tuple[Dims, Streams, Streams]:
    """The dims that a program walks, and over them its inputs and outputs that are not single scalars."""
    steps, dims = program.instructions, binding.lead.dims

    def stream(slot: Slot) -> Stream:
        strides = broadcast_strides(slot.meta.dims, slot.meta.strides, dims)
        return Stream(slot.position, slot.meta.dtype, strides, drawn=isinstance(slot.meta, Draws))

    read = {name: slot for name, step in program.inputs.items() if step.per_element and (slot := binding.inputs[name])}
    outputs = binding.outputs
    written = {
        name: outputs[name] for name, at in program.outputs if steps[at].per_element or outputs[name].meta.numel > 1
    }
    inputs, results = ({name: stream(slot) for name, slot in group.items()} for group in (read, written))
    return dims if written else (), inputs, results


def planned(dims: Dims, inputs: Streams, outputs: Streams) -> tuple[Iteration, Streams, Streams]:
    """The iteration, and both groups of streams with their strides over it."""
    iteration = plan_iteration(dims, tuple(stream.strides for stream in (*outputs.values(), *inputs.values())))
    if not iteration.sizes and has_draws(inputs.values()):  # a tile needs a dimension
        iteration = Iteration((1,), ((1,),) * len(iteration.strides), ())
    strides = iter(iteration.strides)
    written, read = (
        {name: stream._replace(strides=next(strides)) for name, stream in group.items()} for group in (outputs, inputs)
    )
    return iteration, read, written


def is_flat(program: Graph, binding: Binding) -> bool:
    iteration, inputs, _ = planned(*streams_of(program, binding))
    return _fits_flat_loop(iteration, inputs)


def _fits_flat_loop(iteration: Iteration, inputs: Streams) -> bool:
    return iteration.is_flat and not has_draws(inputs.values())


def has_draws(inputs: Iterable[Stream]) -> bool:
    return any(stream.drawn for stream in inputs)


class Passes:
    """Where several tasks have terms of one sum, each leaves its own, and a later pass adds them in a fixed order.

    The split depends on dims and strides alone, and nothing is atomic. So a sum has the same bits on every run.
    """

    def __init__(
        self, programs: Sequence[Graph], binding: Binding, tiler: Tiler, folder: Folder = lambda *_: 1
    ) -> None:
        self.passes: list[Pass] = []
        self._tiler, self._folder = tiler, folder
        self.scratch = ScratchMemory(binding.lead.place)
        for program in programs:
            self.add(program, *streams_of(program, binding))

    def add(self, program: Graph, dims: Dims, inputs: Streams, outputs: Streams) -> None:
        iteration, inputs, outputs = planned(dims, inputs, outputs)
        if _fits_flat_loop(iteration, inputs):
            self.passes.append(Pass(program, inputs, outputs, iteration, None))
            return
        if len(set(kinds_of([output.strides for output in outputs.values()]))) > AXES:
            self._add_apart(program, iteration.sizes, inputs, outputs, {next(iter(outputs))})
            return
        totals = outputs
        if (rows := self._folder(iteration, list(inputs.values()), list(outputs.values()))) > 1:
            inputs, totals = _folded(inputs, rows), _folded(outputs, rows)
            outputs = {name: _apart_by_row(total) for name, total in totals.items()}
            width, height, *rest = iteration.sizes
            strides = tuple(stream.strides for stream in (*outputs.values(), *inputs.values()))
            iteration = Iteration((width, rows, height // rows, *rest), strides, (), folded=True)
        tiling = self._tiler(iteration, list(inputs.values()), list(outputs.values()))
        tasks = {name: _tasks_with_terms(tiling, output) for name, output in outputs.items()}
        dtypes = {name: program.instructions[index].dtype for name, index in program.outputs}
        shared = [name for name in outputs if max(tasks[name]) > 1 or outputs[name] != totals[name]]
        scratch = sum(
            math.prod((*own_sizes(iteration.sizes, outputs[name].strides), *tasks[name], dtypes[name].itemsize))
            for name in shared
        )
        alike = {name for name in shared if tasks[name] == tasks[shared[0]]}
        widest = max((stream.dtype.itemsize for stream in inputs.values()), default=8)
        if scratch > max(_SCRATCH_SHARE * iteration.numel * widest, _SMALL_SCRATCH) and alike != outputs.keys():
            self._add_apart(program, iteration.sizes, inputs, totals, alike)
            return
        written, later = dict(outputs), []
        for name in shared:
            kept = own_sizes(iteration.sizes, outputs[name].strides)
            written[name], finish = self._partial_sums(kept, totals[name], tasks[name], dtypes[name])
            later.append(finish)
        strides = tuple(stream.strides for stream in (*written.values(), *inputs.values()))
        self.passes.append(Pass(program, inputs, written, iteration._replace(strides=strides), tiling))
        for finish in later:
            self.add(*finish)

    def _add_apart(self, program: Graph, dims: Dims, inputs: Streams, outputs: Streams, first: Set[str]) -> None:
        """For sums that one loop has too few axes for, or that together would leave too many partial sums."""
        for names in (first, set(program.output_names) - first):
            part = program.only(names)
            read = {name: stream for name, stream in inputs.items() if name in part.inputs}
            self.add(part, dims, read, {name: stream for name, stream in outputs.items() if name in names})

    def _partial_sums(
        self, kept: Dims, output: Stream, tasks: Dims, dtype: DataType
    ) -> tuple[Stream, tuple[Graph, Dims, Streams, Streams]]:
        """A buffer with the `kept` sizes, gapless, for each task, and the arguments of the pass that sums it."""
        dims, strides, elements = (*kept, *tasks), [], 1
        for size in dims:
            strides.append(elements if size > 1 else 0)
            elements *= size
        position = self.scratch.reserve(elements * dtype.itemsize)
        sums = Stream(position, dtype, tuple(strides[: len(kept)]), tuple(strides[len(kept) :]))

        program = Graph((Node("input", (), dtype, Level.ELEMENT, "partial"),), (("total", 0),))
        inputs = {"partial": Stream(sums.position, dtype, tuple(strides))}
        return sums, (program, dims, inputs, {"total": output._replace(strides=(*output.strides, 0, 0, 0))})


def _folded(streams: Streams, rows: int) -> Streams:
    """With the second dimension split in two, of which the faster has so many rows."""
    return {
        name: stream._replace(strides=(*stream.strides[:2], rows * stream.strides[1], *stream.strides[2:]))
        for name, stream in streams.items()
    }


def _apart_by_row(total: Stream) -> Stream:
    """A sum over rows leaves partial sums for each row of a fold. They get their strides with their buffer."""
    across, down, *rest = total.strides
    return total._replace(strides=(across, down or across, *rest))


def _tasks_with_terms(tiling: Tiling, output: Stream) -> Dims:
    """On each axis, how many tasks have terms of one of the output's elements."""
    summed = summed_axes(tiling.axes, output.strides)
    return tuple(count if is_summed else 1 for count, is_summed in zip(tiling.tasks, summed, strict=True))
