"""The dtypes, checks and memory orders that ops' shape inference shares."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator

from phi.core.dtype import FLOAT_TYPES, DataType
from phi.core.errors import InvalidArgumentError
from phi.core.meta import NumberMeta, TensorMeta
from phi.core.place import Place
from phi.core.strides import Dims, broadcast_strides, memory_order, packed
from phi.registry.define.prepared import Binding, Slot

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


def check_integer_fits(name: str, number: Any, dtype: DataType) -> None:
    if type(number) is int and not -(2**63) <= number < 2**63:
        holder = "float64" if dtype.real_type.is_floating else "int64"
        if holder == "int64" or abs(number) > sys.float_info.max:
            raise InvalidArgumentError(
                f"{name} is an integer of {number.bit_length()} bits, which {holder} cannot hold"
            )


def broadcast(shapes: Mapping[str, Dims], shown: Mapping[str, Any] | None = None) -> Dims:
    """An error has the dims that are `shown`, if those are given."""
    result = [1] * max(map(len, shapes.values()))
    for dims in shapes.values():
        for axis, size in enumerate(dims, start=-len(dims)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                listed = " and ".join(f"{name} {(shown or shapes)[name]}" for name in shapes)
                raise InvalidArgumentError(f"{listed} do not broadcast")
    return tuple(result)


def in_order_of(inputs: Iterable[TensorMeta], dims: Dims, dtype: DataType, place: Place | None = None) -> TensorMeta:
    """A new tensor in the memory order of these, which broadcast to `dims`."""
    metas = list(inputs)
    order = memory_order(dims, [broadcast_strides(meta.dims, meta.strides, dims) for meta in metas])
    return TensorMeta(dims, dtype, place or metas[0].place, packed(dims, order))


def with_dims(meta: TensorMeta, dims: Dims) -> TensorMeta:
    """The same view, with dimensions of size 1 added or dropped."""
    if dims == meta.dims:
        return meta
    strides = iter([stride for size, stride in zip(meta.dims, meta.strides, strict=True) if size != 1])
    return TensorMeta(dims, meta.dtype, meta.place, [0 if size == 1 else next(strides) for size in dims])


def gradient_like(x: TensorMeta, dout: TensorMeta, lined_up: Dims | None = None) -> TensorMeta:
    """In `x`'s memory order, which autograd would otherwise copy it into; failing that, in dout's.

    `lined_up` is `x`'s dims at dout's rank, if they do not line up at the end.
    """
    dims = lined_up or (1,) * (len(dout.dims) - len(x.dims)) + x.dims
    if len(dims) > len(dout.dims):
        return in_order_of([x], x.dims, x.dtype, dout.place)
    own = broadcast_strides(dims, with_dims(x, dims).strides, dout.dims)
    strides = packed(dims, memory_order(dout.dims, [own, dout.strides]))
    return with_dims(TensorMeta(dims, x.dtype, dout.place, strides), x.dims)


def declared(
    function: Callable[..., Any], like: Callable[..., Any], signature: inspect.Signature, annotations: dict[str, Any]
) -> Callable[..., Any]:
    """`function`, with this signature, and with the name and source line of `like`."""
    functools.update_wrapper(function, like, updated=())
    function.__dict__["__signature__"], function.__annotations__ = signature, annotations
    return function


def restated(binding: Binding, dims: Dims, dtype: DataType, shapes: Mapping[str, Dims]) -> Binding:
    """The call as one over `dims`, in `dtype`'s compute type. `shapes` adds dimensions of size 1 to some arguments."""

    def reshaped(name: str, slot: Slot) -> Slot:
        return Slot(slot.position, with_dims(slot.meta, shapes.get(name, slot.meta.dims)))

    return replace(
        binding,
        inputs={name: slot and reshaped(name, slot) for name, slot in binding.inputs.items()},
        outputs={name: reshaped(name, slot) for name, slot in binding.outputs.items()},
        lead=TensorMeta(dims, dtype, binding.lead.place),
    )
