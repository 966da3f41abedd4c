"""Launch the flat loop for one plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

import torch

from phi.core.picking import picker
from phi.core.place import HOST
from phi.functor import Program
from phi.kernels.cpu.scalars import item_reader
from phi.kernels.gpu.flat_spec import VECTOR_BYTES, FlatPass, FlatSpec
from phi.registry.prepared import Binding, Launch, Slot

# Elements and warps. The best of a sweep on an H200 for float32, bfloat16 and their mix; 2,048 elements lose up to 4%.
_STREAMING = 1024, 4
# One block can also write the scalar outputs, which saves a small tensor the second launch.
ONE_BLOCK = 4096
_ONE_BLOCK = ONE_BLOCK, 16
_ONLY_SCALARS = 1, 1


class FlatLaunch:
    """Runs programs one after another on the current stream. Scalars on the host are passed by value."""

    def __init__(self, programs: Sequence[Program], binding: Binding) -> None:
        slots = {name: slot for program in programs for name in program.inputs if (slot := binding.inputs.get(name))}
        on_host = {name: slot for name, slot in slots.items() if slot.meta.place == HOST}
        by_value = {**binding.numbers, **{name: len(binding.numbers) + index for index, name in enumerate(on_host)}}
        self.passes = [_flat_pass(program, binding, by_value) for program in programs]
        self._pick_streamed = picker({position for each in self.passes for position in each.streamed})
        self._pick_on_host = picker(slot.position for slot in on_host.values()) if on_host else None
        self._item = item_reader(on_host.values())
        self._device = binding.lead.place.device
        self._launches: list[Launch | None] = [None, None]  # unaligned, aligned

    def launch(self, tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
        if self._pick_on_host is not None:
            numbers = (*numbers, *map(self._item, self._pick_on_host(tensors)))
        aligned = not reduce(or_, self._pick_streamed(addresses), 0) % VECTOR_BYTES
        (self._launches[aligned] or self._load(aligned, len(addresses), len(numbers)))(tensors, addresses, numbers)

    def variant(self, aligned: bool) -> list[FlatPass]:
        return [
            each._replace(spec=each.spec._replace(aligned=aligned and bool(each.spec.outputs))) for each in self.passes
        ]

    def _load(self, aligned: bool, addresses: int, numbers: int) -> Launch:
        """Every binary is built before the first is launched, so a failure to compile leaves no half-done step."""
        from phi.kernels.gpu.loops.launchers import load_passes  # imports Triton

        launch = self._launches[aligned] = load_passes(self.variant(aligned), self._device, addresses, numbers)
        return launch


def _flat_pass(program: Program, binding: Binding, by_value: Mapping[str, int]) -> FlatPass:
    inputs = program.inputs
    numbers = [name for name in inputs if name in by_value]
    slots = {name: slot for name in inputs if name not in by_value and (slot := binding.inputs[name])}
    elements = {name: slot for name, slot in slots.items() if inputs[name].per_element}
    cells = {name: slot for name, slot in slots.items() if name not in elements}
    outputs: dict[str, Slot] = {}
    cell_outputs: dict[str, Slot] = {}
    for name, index in program.outputs:
        slot = binding.outputs[name]
        (outputs if program.instructions[index].per_element or slot.meta.numel > 1 else cell_outputs)[name] = slot
    computed_by = dict(program.outputs)
    ordered = replace(program, outputs=tuple((name, computed_by[name]) for name in (*outputs, *cell_outputs)))

    groups = [group.values() for group in (elements, cells, outputs, cell_outputs)]
    dtypes = [tuple(slot.meta.dtype for slot in group) for group in groups]
    block, warps = _ONLY_SCALARS if not outputs else _ONE_BLOCK if cell_outputs else _STREAMING
    names = (*elements, *cells, *numbers)
    spec = FlatSpec(ordered, names, dtypes[0], dtypes[1], dtypes[2], dtypes[3], len(numbers), block, warps, False)
    numel = max((slot.meta.numel for slot in outputs.values()), default=1)
    assert numel <= block or not cell_outputs, "a block could read a scalar that another has overwritten"
    positions = tuple(tuple(slot.position for slot in group) for group in groups)
    return FlatPass(spec, numel, positions, tuple(by_value[name] for name in numbers))
