"""Launch the loops of one plan."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any

import torch

from phi.compiler.graph import Graph
from phi.core.dtype import DataType
from phi.core.place import HOST
from phi.core.sizes import per_size
from phi.core.support.picking import picker
from phi.kernels.cpu.scalars import item_reader
from phi.kernels.gpu.loop_spec import (
    VECTOR_BYTES,
    Extents,
    LoopPass,
    LoopSpec,
    Nest,
    SizedLaunch,
    back_to_back,
    extents_of,
)
from phi.kernels.gpu.tile_access import geometry_of, nest_of, warps_of
from phi.kernels.gpu.tile_geometry import choose_tiling, rows_to_fold
from phi.kernels.lowering.passes import Pass, Passes
from phi.kernels.lowering.scratch_memory import ScratchMemory
from phi.kernels.lowering.tiling import ceil_div, map_leaves
from phi.registry.define.prepared import Binding, Slot
from phi.registry.observe.compiles import loading_a_compiler

# Elements and warps. The best of a sweep on an H200 for float32, bfloat16 and their mix; 2,048 elements lose up to 4%.
_STREAMING = 1024, 4
# One block can also write the scalar outputs, which saves a small tensor the second launch.
ONE_BLOCK = 4096
_ONE_BLOCK = ONE_BLOCK, 16
_ONLY_SCALARS = 1, 1


class LoopLaunch:
    """Runs passes one after another on the current stream. Scalars `on_host` are passed by value, after the numbers."""

    def __init__(self, passes: Sequence[LoopPass], scratch: ScratchMemory, on_host: Collection[Slot] = ()) -> None:
        self.passes = back_to_back(passes)
        self._pick_vectorized = picker({position for each in self.passes for position in each.vectorized})
        self._pick_on_host = picker(slot.position for slot in on_host) if on_host else None
        self._item = item_reader(on_host)
        self._device = scratch.place.device
        self._launches: list[SizedLaunch | None] = [None] * VECTOR_BYTES  # by the low bits of the addresses
        self.launch = scratch.around(per_size(partial, self._launch, extents_of(self.passes)))

    @classmethod
    def of(cls, programs: Sequence[Graph], binding: Binding) -> "LoopLaunch":
        """For programs over elements."""
        slots = {name: slot for program in programs for name in program.inputs if (slot := binding.inputs.get(name))}
        on_host = {name: slot for name, slot in slots.items() if slot.meta.place == HOST}
        by_value = {**binding.numbers, **{name: len(binding.numbers) + index for index, name in enumerate(on_host)}}
        work = Passes(programs, binding, choose_tiling, rows_to_fold)
        return cls([_loop_pass(each, binding, by_value) for each in work.passes], work.scratch, on_host.values())

    def __call__(self, tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
        self.launch(tensors, addresses, numbers)

    def variant(self, alignment: int) -> list[LoopPass]:
        return [each._replace(spec=each.spec.aligned_to(alignment)) for each in self.passes]

    def load_for(self, addresses: tuple[int, ...]) -> None:
        """Compile ahead of a launch that has no numbers and no partial sums."""
        low_bits = reduce(or_, self._pick_vectorized(addresses), 0) % VECTOR_BYTES
        if self._launches[low_bits] is None:
            self._load(low_bits, len(addresses), 0)

    def _launch(
        self, extents: Extents, tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]
    ) -> None:
        if self._pick_on_host is not None:
            numbers = (*numbers, *map(self._item, self._pick_on_host(tensors)))
        low_bits = reduce(or_, self._pick_vectorized(addresses), 0) % VECTOR_BYTES
        launch = self._launches[low_bits] or self._load(low_bits, len(addresses), len(numbers))
        launch(extents, tensors, addresses, numbers)

    def _load(self, low_bits: int, addresses: int, numbers: int) -> SizedLaunch:
        """Every binary is built before the first is launched, so a failure to compile leaves no half-done step."""
        with loading_a_compiler():
            from phi.kernels.gpu.loops.launchers import load_passes  # imports Triton

        passes = self.variant(math.gcd(low_bits, VECTOR_BYTES))
        launch = self._launches[low_bits] = load_passes(passes, self._device, addresses, numbers)
        return launch


def _loop_pass(work: Pass, binding: Binding, by_value: Mapping[str, int]) -> LoopPass:
    program = work.program
    numbers = [name for name in program.inputs if name in by_value]
    in_memory = [name for name in program.inputs if name not in by_value and name not in work.inputs]
    cells = {name: slot for name in in_memory if (slot := binding.inputs[name])}
    cell_outputs = {name: binding.outputs[name] for name in program.output_names if name not in work.outputs}
    computed_by = dict(program.outputs)
    ordered = replace(program, outputs=tuple((name, computed_by[name]) for name in (*work.outputs, *cell_outputs)))

    shape: int | Nest
    if work.tiling is None:
        shape, warps = _ONLY_SCALARS if not work.outputs else _ONE_BLOCK if cell_outputs else _STREAMING
        geometry, integer = work.iteration.numel, "i64"
        blocks = ceil_div(geometry, shape)
    else:
        shape = nest_of(work, work.tiling)
        geometry, integer = geometry_of(work, work.tiling), "i64" if shape.wide else "i32"
        blocks, warps = math.prod(work.tiling.tasks), warps_of(shape)
    assert not cell_outputs or (blocks == 1 and not work.tiling), "a block could read a scalar that another has written"

    pointers = (
        [(stream.position, DataType.INT64 if stream.drawn else stream.dtype) for stream in work.inputs.values()],
        [(position, meta.dtype) for position, meta in cells.values()],
        [(stream.position, stream.dtype) for stream in work.outputs.values()],
        [(position, meta.dtype) for position, meta in cell_outputs.values()],
    )
    elements, scalars, outputs, scalar_outputs = (tuple(dtype for _, dtype in group) for group in pointers)
    names, types = (*work.inputs, *cells, *numbers), map_leaves(geometry, lambda _: integer)
    spec = LoopSpec(ordered, names, elements, scalars, outputs, scalar_outputs, len(numbers), types, shape, warps)
    groups = {name: tuple(at for at, _ in group) for name, group in zip(spec.pointer_groups, pointers, strict=True)}
    return LoopPass(spec, blocks, groups, tuple(by_value[name] for name in numbers), geometry)
