"""Read a call's scalars on the host, and compute the scalar outputs that live there."""

import ctypes
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from phi.compiler.graph import Graph
from phi.core.dtype import DataType
from phi.core.sizes import per_size, require_fixed_sizes
from phi.core.support.picking import picker
from phi.kernels.cpu.numpy_function import numpy_function
from phi.kernels.cpu.storage import store, view_at
from phi.registry.define.prepared import Binding, Launch, Slot

_C_TYPES: dict[DataType, Any] = {DataType.FLOAT32: ctypes.c_float, DataType.FLOAT64: ctypes.c_double}

ScalarReader = Callable[[Sequence[torch.Tensor], tuple[Any, ...]], tuple[Any, ...]]


def item_reader(slots: Collection[Slot]) -> Callable[[torch.Tensor], Any]:
    """A function from any of these tensors to its first element. Reading a GPU tensor waits for the GPU."""
    if all(slot.meta.numel == 1 for slot in slots):
        return torch.Tensor.item
    return lambda tensor: tensor.as_strided((), ()).item()


def scalar_reader(names: Iterable[str], binding: Binding) -> ScalarReader:
    """A function from a call's tensors and numbers to the named values."""
    names = list(names)
    cells = {name: slot for name in names if (slot := binding.inputs.get(name))}
    pick_cells, item = picker(slot.position for slot in cells.values()), item_reader(cells.values())
    positions = {name: index for index, name in enumerate(cells)}
    positions |= {name: len(cells) + index for name, index in binding.numbers.items()}
    pick = picker(positions[name] for name in names)
    return lambda tensors, numbers: pick((*map(item, pick_cells(tensors)), *numbers))


def with_host_scalars(program: Graph, binding: Binding, rest: Launch) -> Launch:
    """They are computed before `rest` runs and written after it, so that neither sees what the other overwrites."""
    if not program.outputs:
        return rest
    read = scalar_reader(program.inputs, binding)
    function = numpy_function(program)
    slots = [binding.outputs[name] for name in program.output_names]
    plain = all(meta.numel == 1 and meta.dtype in _C_TYPES for _, meta in slots)
    cells = [(position, _C_TYPES[meta.dtype].from_address) for position, meta in slots if plain]

    if not plain:
        require_fixed_sizes()

    def launch(
        rest: Launch, tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]
    ) -> None:
        skip, results = function(read(tensors, numbers))
        rest(tensors, addresses, numbers)
        if skip:
            return
        if plain:
            for (position, cell_at), result in zip(cells, results):  # noqa: B905  (strict= costs time)
                cell_at(addresses[position]).value = result
        else:
            for (position, meta), result in zip(slots, results, strict=True):
                store(view_at(addresses[position], meta.dims, meta.strides, meta.dtype), result, meta.dtype)

    return per_size(partial, launch, rest)
