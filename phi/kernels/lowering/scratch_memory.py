"""Memory in which one pass of a call leaves values for a later one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from phi.core.dtype import DataType
from phi.core.memory.allocation import allocator
from phi.core.meta import TensorMeta
from phi.core.place import Place
from phi.core.sizes import per_size
from phi.kernels.lowering.tiling import ceil_div
from phi.registry.define.prepared import Launch

_ALIGNMENT = 128


class ScratchMemory:
    def __init__(self, place: Place) -> None:
        self.place = place
        self._offsets: list[int] = []  # of each buffer, the latest first
        self.nbytes = 0

    def reserve(self, size: int) -> int:
        """The position of a buffer of so many bytes. It is below 0, since its address goes after the call's."""
        self._offsets.insert(0, self.nbytes)
        self.nbytes += ceil_div(size, _ALIGNMENT) * _ALIGNMENT
        return -len(self._offsets)

    def around(self, launch: Launch) -> Launch:
        """New memory for each call, so that threads, streams and captured graphs share none."""
        if not self._offsets:
            return launch
        allocate = allocator(TensorMeta((self.nbytes,), DataType.UINT8, self.place))
        return per_size(partial, _with_scratch, launch, allocate, self._offsets)


def _with_scratch(
    launch: Launch,
    allocate: Callable[[], torch.Tensor],
    offsets: Sequence[int],
    tensors: Sequence[torch.Tensor],
    addresses: tuple[int, ...],
    numbers: tuple[Any, ...],
) -> None:
    memory = allocate()
    launch(tensors, (*addresses, *map(memory.data_ptr().__add__, offsets)), numbers)
