"""The dtypes, checks and memory order that ops share."""

import sys
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator

from phi.core.dtype import FLOAT8_TYPES, FLOAT_TYPES, DataType
from phi.core.errors import InvalidArgumentError
from phi.core.meta import NumberMeta, TensorMeta
from phi.core.strides import Dims, broadcast_strides, memory_order, packed

NUMERIC_TYPES = (*FLOAT_TYPES, DataType.INT32, DataType.INT64, DataType.COMPLEX64, DataType.COMPLEX128)

# So that a typo gets DataType's own hint.
DataTypeName = Annotated[DataType, BeforeValidator(lambda name: DataType(name))]


def check_tensor(**inputs: TensorMeta | None) -> None:
    for name, meta in inputs.items():
        if isinstance(meta, NumberMeta):
            raise InvalidArgumentError(f"{name} must be a tensor, not a Python number")


def check_dtype(name: str, meta: TensorMeta | None, *allowed: DataType) -> None:
    if meta is not None and meta.dtype not in allowed:
        raise InvalidArgumentError(f"{name} is {meta.dtype}; expected {' or '.join(dict.fromkeys(allowed))}")


def check_dims_like(name: str, meta: TensorMeta | None, other_name: str, other: TensorMeta) -> None:
    if meta is not None and meta.dims != other.dims:
        raise InvalidArgumentError(f"{name} has dims {meta.dims}, but {other_name} has {other.dims}")


def check_computable(**dtypes: DataType) -> None:
    for name, dtype in dtypes.items():
        if dtype in FLOAT8_TYPES:
            raise InvalidArgumentError(f"{name} is {dtype}, which has no arithmetic; cast it first")


def check_integer_fits(name: str, number: Any, dtype: DataType) -> None:
    if type(number) is int and not -(2**63) <= number < 2**63:
        holder = "float64" if dtype.real_type.is_floating else "int64"
        if holder == "int64" or abs(number) > sys.float_info.max:
            raise InvalidArgumentError(
                f"{name} is an integer of {number.bit_length()} bits, which {holder} cannot hold"
            )


def in_order_of(inputs: Iterable[TensorMeta], dims: Dims, dtype: DataType) -> TensorMeta:
    """A new tensor in the memory order of these, which broadcast to `dims`."""
    metas = list(inputs)
    order = memory_order(dims, [broadcast_strides(meta.dims, meta.strides, dims) for meta in metas])
    return TensorMeta(dims, dtype, metas[0].place, packed(dims, order))


def with_dims(meta: TensorMeta, dims: Dims) -> TensorMeta:
    """The same view, with dimensions of size 1 added or dropped."""
    if dims == meta.dims:
        return meta
    strides = iter([stride for size, stride in zip(meta.dims, meta.strides, strict=True) if size != 1])
    return TensorMeta(dims, meta.dtype, meta.place, [0 if size == 1 else next(strides) for size in dims])
