"""Scalars that one launch leaves in GPU memory for the next."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from phi.core.dtype import DataType
from phi.core.memory.allocation import allocate
from phi.core.meta import TensorMeta
from phi.registry.define.prepared import Binding, Slot

Arguments = tuple[Sequence[torch.Tensor], tuple[int, ...], tuple[Any, ...]]


class Scratch:
    """Named cells, which go in front of a call's tensors. `binding` has each as an input and as an output."""

    def __init__(self, names: Sequence[str], dtype: DataType, binding: Binding) -> None:
        self._meta = TensorMeta((len(names),), dtype, binding.lead.place)
        self._offsets = range(0, self._meta.nbytes, dtype.itemsize)
        cells = {name: Slot(at, TensorMeta((), dtype, binding.lead.place)) for at, name in enumerate(names)}
        rest = binding.shifted(len(cells))
        self.binding = replace(rest, inputs={**cells, **rest.inputs}, outputs={**cells, **rest.outputs})

    def allocate(
        self, tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]
    ) -> tuple[torch.Tensor, Arguments]:
        """New memory for each call, so that streams and captured graphs share none; and the launches' arguments."""
        memory = allocate(self._meta)
        cells = (memory,) * len(self._offsets)
        return memory, ((*cells, *tensors), (*map(memory.data_ptr().__add__, self._offsets), *addresses), numbers)
