"""Run a program on just the rows that a sparse grad has. The host never waits, and no sum is atomic."""

from collections.abc import Sequence
from typing import Any

from phi.compiler.graph import Graph
from phi.core.dtype import DataType
from phi.kernels.gpu.list_spec import LazyRows
from phi.kernels.gpu.loop_spec import Extents, LoopPass, LoopSpec, SizedLaunch
from phi.kernels.lowering.buckets import DRAWS
from phi.kernels.lowering.lazy_rows import lazy_input
from phi.kernels.lowering.tiling import ceil_div
from phi.registry.define.prepared import Binding
from phi.registry.observe.compiles import loading_a_compiler

_COLUMNS, _WARPS = 128, 2  # of a block
_GEOMETRY = ("i64",) * 5  # the listed rows, the table's height and width, and the two strides of the values


class LazyRowsLaunch:
    """All other tensors are row-major, and all scalars are on the GPU."""

    def __init__(self, program: Graph, binding: Binding) -> None:
        slots = {name: slot for name in program.inputs if (slot := binding.inputs[name])}
        grad = slots.pop(sparse := str(lazy_input(binding)))
        draws = [slots.pop(DRAWS).position] if DRAWS in slots else []
        dense = {name: slot for name, slot in slots.items() if program.inputs[name].per_element}
        cells = {name: slot for name, slot in slots.items() if name not in dense}
        outputs = [binding.outputs[name] for name in program.output_names]
        read, cell_types, written = (
            tuple(slot.meta.dtype for slot in group) for group in (dense.values(), cells.values(), outputs)
        )
        ids = (DataType.INT64,) * (2 + len(draws))
        names, shape = (sparse, *dense, *[DRAWS] * len(draws), *cells), LazyRows(_COLUMNS, drawn=bool(draws))
        spec = LoopSpec(program, names, (grad.meta.dtype, *read), cell_types, written, ids, 0, _GEOMETRY, shape, _WARPS)
        positions = [[slot.position for slot in group] for group in (dense.values(), cells.values(), outputs)]
        # The values, the sorted ids and their order go after the call's addresses.
        groups = (-3, *positions[0]), tuple(positions[1]), tuple(positions[2]), (-2, -1, *draws)
        self.passes = [LoopPass(spec, 0, dict(zip(spec.pointer_groups, groups, strict=True)), (), ())]
        self._grad, self._device = grad.position, binding.lead.place.device
        self._launch: SizedLaunch | None = None

    def load_for(self, addresses: tuple[int, ...]) -> SizedLaunch:
        if self._launch is None:
            with loading_a_compiler():
                from phi.kernels.gpu.loops.launchers import load_passes  # imports Triton

            self._launch = load_passes(self.passes, self._device, len(addresses) + 3, 0)
        return self._launch

    def __call__(self, tensors: Sequence[Any], addresses: tuple[int, ...], _: tuple[Any, ...]) -> None:
        grad, launch = tensors[self._grad], self.load_for(addresses)
        ids, values = grad.listed()
        if values.numel():
            ids, order = ids.contiguous().sort(stable=True)
            blocks = len(ids) * ceil_div(grad.width, _COLUMNS)
            extents = Extents([blocks], [len(ids), grad.height, grad.width, *values.stride()])
            launch(extents, (), (*addresses, values.data_ptr(), ids.data_ptr(), order.data_ptr()), ())
