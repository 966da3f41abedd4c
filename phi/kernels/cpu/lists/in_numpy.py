"""Run a program on chosen blocks of row-major tensors, with NumPy. See `compiler/blocks.py`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from phi.compiler.blocks import BLOCK, LANE, blocks_in, is_per_block, runs_of
from phi.compiler.graph import Graph
from phi.core.dtype import DataType
from phi.kernels.cpu.numpy_function import numpy_function
from phi.kernels.cpu.reference import CHUNK
from phi.kernels.cpu.scalars import scalar_reader
from phi.kernels.cpu.storage import Array, store, view_at, widened
from phi.kernels.lowering.buckets import DRAWS
from phi.kernels.lowering.philox import draws_at
from phi.registry.define.prepared import Binding, Launch


def run_blocks(
    program: Graph, binding: Binding, addresses: Sequence[int], width: int, blocks: Array, given: Mapping[str, Any]
) -> None:
    """`given` has the inputs that are not in memory: scalars, and arrays with a row for each of the `blocks`."""
    rows, in_row = np.divmod(blocks[:, None], blocks_in(width))
    columns = in_row * BLOCK + np.arange(BLOCK)
    is_inside, offsets = columns < width, rows * width + np.minimum(columns, width - 1)

    def memory(slot: Any) -> Array:
        return view_at(addresses[slot.position], (slot.meta.numel,), (1,), slot.meta.dtype)

    values = {LANE: np.where(is_inside, columns % BLOCK, -1).astype(np.int32), **given}
    for name in program.inputs.keys() - values:
        slot: Any = binding.inputs[name]
        stored = memory(slot)[blocks[:, None] if is_per_block(name) else offsets]
        values[name] = widened(stored, slot.meta.dtype, program.inputs[name].dtype)
    skip, results = numpy_function(program)([values[name] for name in program.inputs])
    for name, result in zip(program.output_names, () if skip else results, strict=False):
        slot, result = binding.outputs[name], np.broadcast_to(result, offsets.shape)
        places, result = (blocks, result[:, 0]) if is_per_block(name) else (offsets[is_inside], result[is_inside])
        store(new := memory(slot)[places], result, slot.meta.dtype)
        memory(slot)[places] = new


def prepare_all_blocks(program: Graph, binding: Binding) -> Launch:
    rows, width = runs_of(binding.lead.dims)
    count, at_once = rows * blocks_in(width), CHUNK // BLOCK
    scalars = [name for name, node in program.inputs.items() if not node.per_element]
    read_scalars, draws = scalar_reader(scalars, binding), binding.inputs.get(DRAWS)

    def launch(tensors: Sequence[Any], addresses: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
        given = dict(zip(scalars, read_scalars(tensors, numbers), strict=True))
        for first in range(0, count, at_once):
            blocks = np.arange(first, min(first + at_once, count))
            if draws:
                pair = view_at(addresses[draws.position], (2,), (1,), DataType.UINT64).tolist()
                given[DRAWS] = draws_at(blocks[:, None] * BLOCK + np.arange(BLOCK), *pair)
            run_blocks(program, binding, addresses, width, blocks, given)

    return launch
