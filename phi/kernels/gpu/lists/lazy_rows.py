"""Run a program on just the rows that a sparse grad has. The host never waits, and no sum is atomic."""

from collections.abc import Sequence
from typing import Any

from phi.compiler.blocks import is_per_block
from phi.compiler.graph import Graph
from phi.core.dtype import DataType
from phi.kernels.gpu.lists.spec import NOT_IN_MEMORY, Column, LazyRows, Ranks
from phi.kernels.gpu.loop_spec import Extents, LoopPass, LoopSpec, SizedLaunch
from phi.kernels.lowering.buckets import DRAWS
from phi.kernels.lowering.lazy_rows import lazy_input
from phi.kernels.lowering.tiling import ceil_div
from phi.registry.define.prepared import Binding
from phi.registry.observe.compiles import loading_a_compiler

_COLUMNS, _WARPS = 128, 2  # of a block
_RANKING = 16, 4  # ids and warps
_MOST_RANKED = 1 << 14  # ranking is one launch, where torch's sort is ten; but its work grows with the square
_IDS, _VALUES, _SORTED, _ORDER = range(-4, 0)  # they go after the call's addresses
_GEOMETRY = ("i64",) * 5  # the listed rows, the table's height and width, and the two strides of the values


class LazyRowsLaunch:
    """All other tensors are row-major, and all scalars are on the GPU."""

    def __init__(self, program: Graph, binding: Binding) -> None:
        slots = {name: slot for name in program.inputs if (slot := binding.inputs.get(name))}
        grad = slots.pop(sparse := str(lazy_input(binding)))
        draws = [slots.pop(DRAWS).position] if DRAWS in slots else []
        dense = {name: slot for name, slot in slots.items() if program.inputs[name].per_element}
        cells = {name: slot for name, slot in slots.items() if name not in dense}
        outputs = [binding.outputs[name] for name in program.output_names]
        read, cell_types, written = (
            tuple(slot.meta.dtype for slot in group) for group in (dense.values(), cells.values(), outputs)
        )
        ids = (DataType.INT64,) * (2 + len(draws))
        reads = {name: Column(at, "", is_per_block(name)) for at, name in enumerate(dense, 1)}
        reads |= {name: column for name, column in NOT_IN_MEMORY.items() if name in program.inputs}
        writes = tuple(Column(at, "", is_per_block(name)) for at, name in enumerate(program.output_names))
        names, shape = (sparse, *reads, *cells), LazyRows(_COLUMNS, reads=tuple(reads.values()), writes=writes)
        spec = LoopSpec(program, names, (grad.meta.dtype, *read), cell_types, written, ids, 0, _GEOMETRY, shape, _WARPS)
        positions = [[slot.position for slot in group] for group in (dense.values(), cells.values(), outputs)]
        groups = (_VALUES, *positions[0]), tuple(positions[1]), tuple(positions[2]), (_SORTED, _ORDER, *draws)
        ranking = LoopSpec(
            Graph((), ()), (), ids[:1], (), ids[:2], (), 0, _GEOMETRY[:2], Ranks(_RANKING[0]), _RANKING[1], leads=True
        )
        self.passes = [
            LoopPass(each, 0, dict(zip(each.pointer_groups, pointers, strict=True)), (), ())
            for each, pointers in ((ranking, ((_IDS,), (), (_SORTED, _ORDER), ())), (spec, groups))
        ]
        self._grad, self._device = grad.position, binding.lead.place.device
        self._launches: list[SizedLaunch] = []

    def load_for(self, addresses: tuple[int, ...]) -> list[SizedLaunch]:
        """With the ranking, and without."""
        if not self._launches:
            with loading_a_compiler():
                from phi.kernels.gpu.loops.launchers import load_passes  # imports Triton

            self._launches = [load_passes(self.passes[at:], self._device, len(addresses) - _IDS, 0) for at in (0, 1)]
        return self._launches

    def __call__(self, tensors: Sequence[Any], addresses: tuple[int, ...], _: tuple[Any, ...]) -> None:
        grad, launches = tensors[self._grad], self.load_for(addresses)
        ids, values = grad.listed()
        count, ids = values.shape[0], ids.contiguous()
        if not (count and grad.width):
            return
        blocks, sizes = [count * ceil_div(grad.width, _COLUMNS)], [count, grad.height, grad.width, *values.stride()]
        if count <= _MOST_RANKED and grad.height < 2**30:
            memory = ids.new_empty(2 * count)
            launch, extents = launches[0], Extents([ceil_div(count, _RANKING[0]), *blocks], sizes[:2] + sizes)
            own = memory.data_ptr(), memory.data_ptr() + 8 * count
        else:
            launch, extents, in_order = launches[1], Extents(blocks, sizes), ids.sort(stable=True)
            own = in_order.values.data_ptr(), in_order.indices.data_ptr()
        launch(extents, (), (*addresses, ids.data_ptr(), values.data_ptr(), *own), ())
