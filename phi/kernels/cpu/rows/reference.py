"""The reference loop over rows: whole rows at a time, with NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from phi.compiler.graph import Graph
from phi.compiler.rows import COLUMN, WIDTH, partner_name
from phi.compiler.schedule import schedule
from phi.core.dtype import DataType
from phi.core.memory.iteration import own_sizes
from phi.core.sizes import require_fixed_sizes
from phi.core.strides import Dims
from phi.kernels.cpu.numpy_function import numpy_function
from phi.kernels.cpu.reference import CHUNK, Box, boxes, part_of
from phi.kernels.cpu.rows.requirements import with_requirements
from phi.kernels.cpu.storage import Array, store, view_at, widened
from phi.kernels.lowering.philox import draws_at
from phi.kernels.lowering.row_call import RowCall, RowStream
from phi.registry.define.prepared import Launch

_REDUCED: dict[str, Callable[[Array], Array]] = {
    "sum": lambda terms: terms.sum(-1, np.float64, keepdims=True).astype(terms.dtype),
    "max": lambda terms: terms.max(-1, keepdims=True),
}


def _partners_of(columns: Array, distance: int) -> Array:
    return np.where(columns // distance % 2 == 0, columns + distance, columns - distance)


def prepare_row_reference(call: RowCall) -> Launch:
    require_fixed_sizes()
    leading, width, program = (1, *call.leading), call.width, call.program
    passes, inputs = schedule(program, early=program.output_names), program.inputs
    indices: dict[str, Any] = {COLUMN: np.arange(width, dtype=np.int32), WIDTH: np.int64(width)}
    indices[partner_name(COLUMN)] = _partners_of(indices[COLUMN], call.distance or 1)

    def read(stream: RowStream, address: int, box: Box, dtype: DataType) -> Array:
        if stream.drawn:
            seed, offset = view_at(address, (2,), (1,), DataType.UINT64).tolist()
            starts = sum(map(np.multiply, np.ogrid[box], (0, *stream.strides)))
            return draws_at(np.asarray(starts)[..., None] + indices[COLUMN], seed, offset).astype(dtype.value)
        values = widened(_rows_in(_view(stream, address, leading, width), box), stream.dtype, dtype)
        if stream.is_still or not (stream.swapped or stream.length is not None):
            return values
        padded = np.pad(values, [*[(0, 0)] * len(box), (0, width + stream.swapped - values.shape[-1])])
        return padded[..., indices[partner_name(COLUMN) if stream.swapped else COLUMN]]

    @np.errstate(all="ignore")
    def launch(tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
        views = {name: _view(each, addresses[each.position], leading, width) for name, each in call.outputs.items()}
        sums = {name: np.zeros(view.shape) for name, view in views.items() if view.shape[:-1] != leading}
        for box, shape in boxes(leading, max(CHUNK // max(width, 1), 1)):
            known = indices | {name: numbers[at] for name, at in call.binding.numbers.items()}
            for name, stream in call.inputs.items():
                if name in inputs:
                    known[name] = read(stream, addresses[stream.position], box, inputs[name].dtype)
            for name, value in _results(passes, known, (*shape, width), views).items():
                target = _rows_in(sums.get(name, views[name]), box)
                value = np.broadcast_to(value, (*shape, *(np.shape(value)[-1:] or (1,))))[..., : target.shape[-1]]
                if name in sums:
                    axes = tuple(axis for axis, size in enumerate(target.shape[:-1]) if size == 1)
                    target += value.sum(axes, np.float64, keepdims=True)
                else:
                    store(target, value, call.outputs[name].dtype)
        for name, total in sums.items():
            store(views[name], total, call.outputs[name].dtype)

    return with_requirements(call, launch)


def _results(passes: Sequence[Graph], known: dict[str, Any], dims: Dims, outputs: dict[str, Array]) -> dict[str, Any]:
    results = {}
    for turn, each in enumerate(passes):
        values = numpy_function(each)([known[name] for name in each.inputs])[1]
        for name, value in zip(each.output_names, values, strict=True):
            if name in outputs:
                results[name] = value
            else:
                known[name] = _REDUCED[name.partition(" ")[0]](np.broadcast_to(value, dims)) if turn % 2 else value
    return results


def _view(stream: RowStream, address: int, leading: Dims, width: int) -> Array:
    strides, length = (0, *stream.strides), width if stream.length is None else stream.length
    dims = (*own_sizes(leading, strides), 1 if stream.is_still else length)
    if 0 in dims:
        return np.empty(dims, "uint16")
    return view_at(address + stream.offset * stream.dtype.itemsize, dims, (*strides, stream.column), stream.dtype)


def _rows_in(array: Array, box: Box) -> Array:
    return part_of(array, (*box, slice(None)))
