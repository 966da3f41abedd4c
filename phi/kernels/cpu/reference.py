"""The reference loop: any functor over any views, a box of them at a time, with NumPy."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from phi.compiler.graph import Graph
from phi.core.dtype import DataType
from phi.core.memory.iteration import own_sizes
from phi.core.sizes import require_fixed_sizes
from phi.core.strides import Dims
from phi.kernels.cpu.numpy_function import numpy_function
from phi.kernels.cpu.scalars import scalar_reader, with_host_scalars
from phi.kernels.cpu.storage import Array, store, view_at, widened
from phi.kernels.lowering.functor_call import FunctorCall
from phi.kernels.lowering.passes import Stream, planned, streams_of
from phi.kernels.lowering.philox import draws_at
from phi.registry.define.prepared import Binding, Launch, do_nothing

# Temporaries of this many elements stay in cache, and bound the extra memory.
CHUNK = 1 << 14

Box = tuple[slice, ...]


def prepare_reference(call: FunctorCall) -> Launch:
    elements = prepare_elements(call.part(call.elements), call.binding) if call.elements else do_nothing
    return with_host_scalars(call.part(call.scalars), call.binding, elements)


def prepare_elements(program: Graph, binding: Binding) -> Launch:
    require_fixed_sizes()
    iteration, inputs, outputs = planned(*streams_of(program, binding))
    dims, steps = (1, *reversed(iteration.sizes)), program.inputs  # NumPy's order, and never 0-d
    function = numpy_function(program)
    scalar_names = [name for name in steps if name not in inputs]
    read_scalars = scalar_reader(scalar_names, binding)
    summed = {name: _summed_axes(stream) for name, stream in outputs.items()}
    sum_types = {name: program.instructions[at].dtype for name, at in program.outputs if summed[name]}
    in_memory = {name: stream for name, stream in (inputs | outputs).items() if not stream.drawn}

    def view(stream: Stream, address: int) -> Array:
        strides = (0, *reversed(stream.strides))
        return view_at(address, own_sizes(dims, strides), strides, stream.dtype)

    def launch(tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
        values = dict(zip(scalar_names, read_scalars(tensors, numbers), strict=True))
        views = {name: view(stream, addresses[stream.position]) for name, stream in in_memory.items()}
        sums = {name: np.zeros(views[name].shape, "f8" if x.is_floating else x.value) for name, x in sum_types.items()}
        for box, shape in boxes(dims):
            for name, stream in inputs.items():
                stored = _drawn(stream, addresses[stream.position], box) if stream.drawn else part_of(views[name], box)
                values[name] = widened(stored, stream.dtype, steps[name].dtype)
            skip, results = function([values[name] for name in steps])
            if skip:
                return
            for (name, stream), result in zip(outputs.items(), results, strict=True):
                if name in sums:
                    _add_to(part_of(sums[name], box), np.broadcast_to(result, shape), summed[name])
                else:
                    store(views[name][box], result, stream.dtype)
        for name, total in sums.items():
            store(views[name], total, outputs[name].dtype)

    return launch


def _summed_axes(output: Stream) -> Dims:
    return tuple(-1 - dim for dim, stride in enumerate(output.strides) if not stride)


def boxes(dims: Dims, room: int = CHUNK) -> Iterator[tuple[Box, Dims]]:
    extents = []
    for size in reversed(dims):
        extents.append(min(size, room))
        room //= extents[-1]
    cuts = (
        [slice(start, min(start + extent, size)) for start in range(0, size, extent)]
        for size, extent in zip(dims, reversed(extents), strict=True)
    )
    return ((box, tuple(cut.stop - cut.start for cut in box)) for box in itertools.product(*cuts))


def part_of(array: Array, box: Box) -> Array:
    return array[tuple(cut if size > 1 else slice(None) for cut, size in zip(box, array.shape, strict=True))]


def _drawn(stream: Stream, address: int, box: Box) -> Array:
    seed, offset = view_at(address, (2,), (1,), DataType.UINT64).tolist()
    indices = sum(map(np.multiply, np.ogrid[box], (0, *reversed(stream.strides))))
    return draws_at(np.asarray(indices), seed, offset)


def _add_to(totals: Array, terms: Array, axes: Dims) -> None:
    with np.errstate(all="ignore"):
        totals += terms.sum(axes, dtype=totals.dtype, keepdims=True)
