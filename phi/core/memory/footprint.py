"""Which bytes a view touches, and whether two views touch the same ones."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from phi.core.meta import TensorMeta
from phi.core.strides import Dims, same_walk

# Exact overlap is NP-hard. Views that NumPy cannot tell apart in this many steps count as overlapping.
_SOLVER_STEPS = 100_000
_ANY_ADDRESS = 4096


class Footprint(NamedTuple):
    """The bytes of a view, relative to its lowest address."""

    dims: Dims
    byte_strides: Dims
    itemsize: int

    @classmethod
    def of(cls, meta: TensorMeta) -> "Footprint":
        itemsize = meta.dtype.itemsize
        return cls(meta.dims, tuple(stride * itemsize for stride in meta.strides), itemsize)

    @classmethod
    def of_tensor(cls, tensor: torch.Tensor) -> "Footprint":
        return cls(tensor.shape, tuple(stride * tensor.itemsize for stride in tensor.stride()), tensor.itemsize)

    @property
    def span(self) -> int:
        """The distance from the first byte to just past the last."""
        if 0 in self.dims:
            return 0
        return self.itemsize + sum((size - 1) * step for size, step in zip(self.dims, self.byte_strides, strict=True))

    def is_same_view(self, other: "Footprint") -> bool:
        """Whether, from one address, both have each element in the same bytes."""
        alike = (self.dims, self.itemsize) == (other.dims, other.itemsize)
        return alike and same_walk(self.dims, self.byte_strides, other.byte_strides)

    def overlaps(self, address: int, other: "Footprint", other_address: int) -> bool:
        return _share_bytes(self._at(address), other._at(other_address))

    def overlaps_itself(self) -> bool:
        if 0 in self.dims or self._is_nested():
            return False
        # Two elements that collide first differ along some axis; shift one of them to index 0 there.
        view = self._at(_ANY_ADDRESS)
        for _ in self.dims:
            if _share_bytes(view[:1], view[1:]):
                return True
            view = view[0, ...]
        return False

    def _is_nested(self) -> bool:
        """Whether each stride steps over all that the smaller ones reach, which needs no search."""
        reach = self.itemsize
        for step, size in sorted(zip(self.byte_strides, self.dims, strict=True)):
            if size > 1 and step < reach:
                return False
            reach += (size - 1) * step
        return True

    def _at(self, address: int) -> npt.NDArray[Any]:
        return array_at(address or _ANY_ADDRESS, self.dims, f"V{self.itemsize}", self.byte_strides)


def array_at(address: int, dims: Dims, dtype: npt.DTypeLike, byte_strides: Dims | None = None) -> npt.NDArray[Any]:
    """An array over raw memory, which the caller keeps alive. Building it reads nothing."""
    interface = {
        "data": (address, False),
        "shape": dims,
        "strides": byte_strides,
        "typestr": np.dtype(dtype).str,
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share_bytes(first: npt.NDArray[Any], second: npt.NDArray[Any]) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=_SOLVER_STEPS))  # type: ignore[arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True
