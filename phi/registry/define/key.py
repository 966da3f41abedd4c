"""The key that a call is dispatched on."""

from typing import NamedTuple

import torch

from phi.core.dtype import DataType, dtype_of
from phi.core.errors import InvalidArgumentError
from phi.core.layout import Layout
from phi.core.meta import NumberMeta, TensorMeta
from phi.core.place import Backend

_COMPLEX_OF = {
    DataType.FLOAT16: DataType.COMPLEX32,
    DataType.BFLOAT16: DataType.COMPLEX64,
    DataType.FLOAT32: DataType.COMPLEX64,
    DataType.FLOAT64: DataType.COMPLEX128,
}


class KernelKey(NamedTuple):
    """What a kernel is chosen by: the op, and the backend, layout and dtype of the call."""

    op: str
    backend: Backend
    layout: Layout
    dtype: DataType

    def __str__(self) -> str:
        return f"({', '.join(self)})"


def promoted_dtype(metas: list[TensorMeta]) -> DataType:
    """As in torch: numbers yield to 0-d tensors, and those to the rest, unless they are of a wider kind.

    `torch.result_type` would need tensors, whose making a tracer would record.
    """
    tensors = sorted((meta for meta in metas if not isinstance(meta, NumberMeta)), key=lambda meta: not meta.dims)
    dtype, has_dims = (tensors[0].dtype, bool(tensors[0].dims)) if tensors else (DataType.BOOL, False)
    default = dtype_of(torch.get_default_dtype())
    of_numbers = {DataType.FLOAT64: default, DataType.COMPLEX128: _COMPLEX_OF[default]}
    others = [(meta.dtype, has_dims and not meta.dims) for meta in tensors[1:]]
    others += [(of_numbers.get(meta.dtype, meta.dtype), True) for meta in metas if isinstance(meta, NumberMeta)]
    try:
        for other, yields in others:
            dtype = _promoted(dtype, other, yields)
    except RuntimeError as error:
        raise InvalidArgumentError(f"{' and '.join(meta.dtype for meta in metas)} have no common dtype") from error
    return dtype


def _promoted(dtype: DataType, other: DataType, yields: bool) -> DataType:
    if other is dtype or (yields and _kind(other) <= _kind(dtype)):
        return dtype
    if yields and other.is_complex:
        return _COMPLEX_OF.get(dtype, other)
    return dtype_of(torch.promote_types(dtype.torch_dtype, other.torch_dtype))


def _kind(dtype: DataType) -> int:
    return dtype.is_integer + 2 * dtype.is_floating + 3 * dtype.is_complex
