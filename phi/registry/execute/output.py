"""The DenseTensor that a kernel writes."""

import torch

from phi.core.dense_tensor import DenseTensor
from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.core.memory.allocation import allocate
from phi.core.meta import TensorMeta
from phi.core.strides import Dims


class OutputTensor(DenseTensor):
    """An output. `data` allocates on first use, and `share` takes another tensor's memory instead."""

    __slots__ = ("_label", "_planned", "_target", "memory")

    def __init__(self, label: str, planned: TensorMeta, memory: torch.Tensor | None, in_place: bool) -> None:
        self._label = label
        self._planned = planned
        self._place = planned.place
        self._target = memory if in_place else None  # the memory that must be written
        self.memory = memory

    @property
    def data(self) -> torch.Tensor:
        if self.memory is None:
            self.memory = allocate(self._planned)
        return self.memory

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value is not self.memory:  # `out.data += x` has written already, and sets the same tensor
            raise InvalidArgumentError(f"{self._label} cannot be assigned; use .data.copy_(result), or .share(result)")

    @property
    def dims(self) -> Dims:
        return self._planned.dims

    @property
    def dtype(self) -> DataType:
        return self._planned.dtype

    @property
    def strides(self) -> Dims:
        return self._planned.strides if self.memory is None else self.memory.stride()

    @property
    def offset(self) -> int:
        return 0 if self.memory is None else int(self.memory.storage_offset())

    def written(self, name: str) -> torch.Tensor:
        """The memory, once the kernel has run."""
        if self.memory is None and self._planned.numel:
            raise InvalidArgumentError(f"{self._label} was never written; write into {name}.data, or call {name}.share")
        return self.data

    def share(self, source: DenseTensor | torch.Tensor) -> None:
        """Make this output a view of `source`, with its strides, storage and version counter."""
        view, planned = DenseTensor(source), self._planned
        if (view.dims, view.dtype, view.data.device) != (planned.dims, planned.dtype, planned.place.device):
            raise InvalidArgumentError(f"{self._label} is {planned}, so it cannot share {view}")
        if self._target is None:
            self.memory = view.data.detach()
        elif not view.data.is_set_to(self._target):
            raise InvalidArgumentError(f"{self._label} is written in place, so it can share only its own target")
