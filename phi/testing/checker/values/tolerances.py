"""How close two results must be, and how far apart they are."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from phi.core.dtype import DataType, dtype_of
from phi.testing.checker.guarded import Outputs

TOLERANCES = {DataType.FLOAT64: 1e-11, DataType.FLOAT32: 1e-5, DataType.FLOAT16: 3e-3, DataType.BFLOAT16: 2.4e-2}
_OF_8_BIT_FLOATS = 0.13

Array = npt.NDArray[Any]


def tolerance_of(dtype: torch.dtype) -> float:
    real = dtype_of(dtype).real_type
    return TOLERANCES.get(real, _OF_8_BIT_FLOATS) if real.is_floating else 0.0


def are_equal(first: Outputs, second: Outputs) -> bool:
    return all(np.array_equal(as_array(first[name]), as_array(second[name]), equal_nan=True) for name in first)


def underflow(dtype: torch.dtype) -> float:
    """A kernel may flush what is next to nothing, but the denormals of float16 are of an everyday size."""
    return (2.0**-23 if dtype is torch.float16 else 1e-25) if dtype.is_floating_point else 0


def error_of(output: torch.Tensor, exact: Array) -> float:
    """The largest, as a share of the largest element. Only those count that the output's dtype can hold."""
    held = np.abs(exact) <= torch.finfo(output.dtype).max
    with np.errstate(all="ignore"):
        distances = np.nan_to_num(np.abs(as_array(output) - exact)[held], nan=np.inf, posinf=np.inf)
    return float(distances.max(initial=0) / (np.abs(exact[held]).max(initial=0) or 1))


def allowed_around(exact: Array, rtol: float) -> Array:
    """An element may be off by `rtol` of its own size and of a typical one's."""
    sizes = np.abs(exact)
    finite = np.isfinite(sizes)
    typical = np.median(sizes[finite]) if finite.any() else 0
    return np.asarray(rtol * (np.where(finite, sizes, 0) + typical))


def differs(got: Array, wanted: Array, allowed: Array) -> Array:
    with np.errstate(all="ignore"):
        close = (got == wanted) | ((np.abs(got - wanted) <= allowed) & (allowed > 0))
    return np.asarray(~(close | (np.isnan(got) & np.isnan(wanted))))


def as_array(tensor: torch.Tensor) -> Array:
    wide = torch.complex128 if tensor.is_complex() else torch.float64 if tensor.is_floating_point() else torch.int64
    return tensor.resolve_conj().resolve_neg().to(wide).numpy()
