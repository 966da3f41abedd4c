"""NumPy arrays that torch cannot view."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from phi.core.dtype import dtype_of
from phi.core.errors import InvalidArgumentError
from phi.core.memory.footprint import Footprint
from phi.core.meta import TensorMeta


class ForeignArray:
    """A NumPy array that a kernel can only reach through a copy. `obstacle` says why."""

    requires_grad = False

    def __init__(self, array: npt.NDArray[Any], obstacle: str) -> None:
        self.array = array
        self.obstacle = obstacle
        self.meta = TensorMeta(array.shape, array.dtype)
        # Reversing an axis changes the order of the bytes, but not which ones they are.
        self.footprint = Footprint(array.shape, tuple(map(abs, array.strides)), array.itemsize)

    def data_ptr(self) -> int:
        """The lowest address that the array touches."""
        return np.lib.array_utils.byte_bounds(self.array)[0]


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
