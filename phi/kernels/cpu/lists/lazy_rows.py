"""Run a program on just the rows that a sparse grad has. Each row is a member of the many-tensor loop."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from phi.compiler.blocks import BLOCK, blocks_in
from phi.compiler.graph import Graph
from phi.core.dtype import DataType
from phi.kernels.cpu.generated import THREADED_FROM
from phi.kernels.cpu.isa import InstructionSet
from phi.kernels.cpu.lists.in_numpy import run_blocks
from phi.kernels.cpu.lists.kernel import LARGEST_BLOCK, ListKernel, elements_spec
from phi.kernels.cpu.loop_spec import ListSpec, LoopSpec, Memory
from phi.kernels.cpu.scalars import scalar_reader, with_host_scalars
from phi.kernels.cpu.storage import Array, view_at
from phi.kernels.lowering.buckets import DRAW_OFFSET, DRAW_SEED, DRAWS, first_blocks
from phi.kernels.lowering.functor_call import FunctorCall, Preparer
from phi.kernels.lowering.lazy_rows import ROW_SEED_SHIFT, lazy_input
from phi.kernels.lowering.philox import draws_at
from phi.registry.define.prepared import Binding, Launch

_NO_SCALARS = LoopSpec(Graph((), ()), (), (), 0, (), False, False)


def or_on_lazy_rows(prepare: Preparer, isa: InstructionSet | None, call: FunctorCall) -> Launch:
    elements = call.part(call.elements)
    if lazy_input(call.binding) not in elements.inputs:
        return prepare(call)
    return with_host_scalars(call.part(call.scalars), call.binding, LazyRowsLaunch(elements, call.binding, isa))


class LazyRowsLaunch:
    """All other tensors are row-major. Without an `isa`, NumPy does the work."""

    def __init__(self, program: Graph, binding: Binding, isa: InstructionSet | None) -> None:
        self._program, self._binding = program, binding
        inputs = {x: slot for x, node in program.inputs.items() if node.per_element and (slot := binding.inputs.get(x))}
        self._sparse = str(lazy_input(binding))
        self._grad, self._draws = inputs.pop(self._sparse), inputs.pop(DRAWS, None)
        self._scalars = [name for name, node in program.inputs.items() if not node.per_element]
        self._read_scalars = scalar_reader(self._scalars, binding)
        self._dense = inputs | {name: binding.outputs[name] for name in program.output_names}
        self._kernel = None
        if isa is not None:
            streams = {
                name: Memory(at, slot.meta.dtype, True) for at, (name, slot) in enumerate(self._dense.items(), 1)
            }
            streams[self._sparse] = Memory(0, self._grad.meta.dtype.compute_type, True)
            slots = (DRAW_SEED, DRAW_OFFSET, *self._scalars)
            self._kernel = ListKernel(ListSpec(_NO_SCALARS, elements_spec(program, streams, slots, 0), 0), isa)

    def __call__(self, tensors: Sequence[Any], addresses: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
        grad = tensors[self._grad.position]
        ids, sums = grad.summed()
        if not sums.numel():
            return
        rows, sums = np.array(ids.tolist(), np.int64), sums.contiguous()
        slots = np.empty((len(rows), 2 + len(self._scalars)))
        slots[:, 2:] = self._read_scalars(tensors, numbers)
        if self._draws:
            pair = view_at(addresses[self._draws.position], (2,), (1,), DataType.INT64)
            slots.view(np.int64)[:, :2] = pair + np.outer((rows + 1) << ROW_SEED_SHIFT, (1, 0))
        if self._kernel is None:
            self._with_numpy(addresses, rows, sums.numpy(), slots)
            return
        sizes = np.full(len(rows), grad.width)
        firsts, blocks = first_blocks(sizes, LARGEST_BLOCK)
        starts = [addresses[at] + rows * (meta.nbytes // grad.height) for at, meta in self._dense.values()]
        own = sums.data_ptr() + np.arange(len(rows)) * (grad.width * sums.itemsize)
        table = np.stack((sizes, firsts, sizes, sizes, own, *starts))
        self._kernel(table, slots, blocks, LARGEST_BLOCK, sums.numel() >= THREADED_FROM)

    def _with_numpy(self, addresses: tuple[int, ...], rows: Array, sums: Array, slots: Array) -> None:
        width = sums.shape[1]
        per_row = blocks_in(width)
        given: dict[str, Any] = {self._sparse: np.pad(sums, ((0, 0), (0, -width % BLOCK)))}
        given[self._sparse] = given[self._sparse].astype(self._program.inputs[self._sparse].dtype.value)
        if self._draws:
            columns = np.arange(per_row * BLOCK)
            given[DRAWS] = np.stack([draws_at(columns, *pair) for pair in slots.view(np.uint64)[:, :2]])
        given = {name: values.reshape(-1, BLOCK) for name, values in given.items()}
        given |= zip(self._scalars, slots[0, 2:].tolist(), strict=True)
        blocks = (rows[:, None] * per_row + np.arange(per_row)).ravel()
        run_blocks(self._program, self._binding, addresses, width, blocks, given)
