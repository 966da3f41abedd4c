"""Move data between its dtype in memory and the compute type, with NumPy."""

from typing import Any

import numpy as np
import numpy.typing as npt

from phi.core.dtype import DataType
from phi.core.memory.footprint import array_at
from phi.core.strides import Dims

Array = npt.NDArray[Any]
_BFLOAT16_NAN = 0x7FC0


def view_at(address: int, dims: Dims, strides: Dims, dtype: DataType) -> Array:
    """bfloat16 comes as its bits. `Tensor.numpy` would pin the storage's size for good."""
    steps = tuple(stride * dtype.itemsize for stride in strides)
    return array_at(address, dims, "uint16" if dtype is DataType.BFLOAT16 else dtype.value, steps)


def widened(stored: Array, dtype: DataType, compute_type: DataType) -> Array:
    """Always a copy, so that storing one output cannot change the value of another."""
    if dtype is DataType.BFLOAT16:
        stored = (stored.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(all="ignore"):
        return stored.astype(compute_type.value)


def store(target: Array, values: Array | float, dtype: DataType) -> None:
    """Round once, to nearest even."""
    with np.errstate(all="ignore"):
        target[...] = _bfloat16_bits(np.asarray(values)) if dtype is DataType.BFLOAT16 else np.asarray(values)


def _bfloat16_bits(values: Array) -> Array:
    single = values.astype(np.float32, copy=False)
    bits = single.view(np.uint32)
    if values.dtype == np.float64:
        # Rounding to odd on the way keeps the second rounding from seeing a tie that was not there.
        bits = (bits - (np.abs(single) > np.abs(values))) | (single != values)
    return np.where(np.isnan(single), _BFLOAT16_NAN, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


def rounded(values: Array | float, name: str) -> Array:
    """As they would come back from memory of the named dtype."""
    dtype = DataType(name)
    stored = np.empty(np.shape(values) or 1, "uint16" if dtype is DataType.BFLOAT16 else name)
    store(stored, np.atleast_1d(values), dtype)
    return widened(stored, dtype, DataType.FLOAT64).reshape(np.shape(values))
