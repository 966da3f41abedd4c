"""Tensors that a kernel can only reach through a copy, such as NumPy arrays that torch cannot view."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from phi.core.dtype import dtype_of
from phi.core.errors import InvalidArgumentError
from phi.core.memory.footprint import Footprint
from phi.core.meta import TensorMeta
from phi.core.place import place_of


class Hindrance(NamedTuple):
    reason: str
    advice: str


class Foreign:
    """A call takes it in place of a tensor, and its plan has the copies."""

    requires_grad = False
    writable = True
    hindrance: Hindrance
    meta: TensorMeta
    footprint: Footprint

    def data_ptr(self) -> int:
        raise NotImplementedError

    def copy_to(self, target: torch.Tensor) -> None:
        raise NotImplementedError

    def copy_from(self, source: torch.Tensor) -> None:
        raise NotImplementedError


class ForeignTensor(Foreign):
    """One that only torch's own ops can read and write, such as a wrapper subclass."""

    hindrance = Hindrance("it has no memory of its own", "use the plain tensor that it wraps")
    footprint = Footprint((0,), (0,), 1)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    @property
    def meta(self) -> TensorMeta:  # type: ignore[override]
        return TensorMeta(self.tensor.shape, dtype_of(self.tensor.dtype), place_of(self.tensor))

    def data_ptr(self) -> int:
        """Any but 0, which would leave it out of a list."""
        return 1

    def copy_to(self, target: torch.Tensor) -> None:
        target.copy_(self.tensor)

    def copy_from(self, source: torch.Tensor) -> None:
        self.tensor.copy_(source)


class ForeignArray(Foreign):
    """A NumPy array that torch cannot view. `obstacle` says why."""

    def __init__(self, array: npt.NDArray[Any], obstacle: str) -> None:
        self.array = array
        self.obstacle, self.writable = obstacle, array.flags.writeable
        advice = "keep it in an array that torch can view: writable, aligned, in native byte order, not reversed"
        self.hindrance = Hindrance(f"the array {obstacle}", advice)
        self.meta = TensorMeta(array.shape, array.dtype)
        # Reversing an axis changes the order of the bytes, but not which ones they are.
        self.footprint = Footprint(array.shape, tuple(map(abs, array.strides)), array.itemsize)

    def data_ptr(self) -> int:
        """The lowest address that the array touches."""
        return np.lib.array_utils.byte_bounds(self.array)[0]

    def copy_to(self, target: torch.Tensor) -> None:
        np.copyto(target.numpy(), self.array)

    def copy_from(self, source: torch.Tensor) -> None:
        np.copyto(self.array, source.numpy())


def view_array(array: npt.NDArray[Any]) -> torch.Tensor | ForeignArray:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise InvalidArgumentError("a masked array would lose its mask; pass array.filled(...)")
    if not dtype_of(array.dtype).has_numpy_dtype:
        raise InvalidArgumentError(f"{array.dtype} is not one of NumPy's own dtypes; pass a torch tensor")
    obstacle = _obstacle(array)
    return torch.from_numpy(array) if obstacle is None else ForeignArray(array, obstacle)


def _obstacle(array: npt.NDArray[Any]) -> str | None:
    if any(stride < 0 for stride in array.strides):
        return "has negative strides"
    if not array.dtype.isnative:
        return "has a swapped byte order"
    if not array.flags.aligned or any(stride % array.itemsize for stride in array.strides):
        return "is not aligned to its elements"
    if not array.flags.writeable:
        return "is read-only"
    return None
