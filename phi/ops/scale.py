"""`scale` and its gradient."""

from typing import Annotated, Any

import numpy as np
from pydantic import PlainValidator

from phi import functor as fn
from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.core.meta import TensorMeta
from phi.functor import Value
from phi.kernels.define.family import register_family
from phi.kernels.define.inference import NUMERIC_TYPES, check_integer_fits, check_tensor, in_order_of
from phi.registry.define.schema import Runtime
from phi.registry.define.table import register_op

_KINDS: tuple[tuple[Any, type], ...] = (
    (float | np.floating, float),
    (int | np.integer | np.bool_, int),
    (complex | np.complexfloating, complex),
)


def _python_number(value: object) -> object:
    """An int stays one, since a float cannot hold every int64."""
    for accepted, kind in _KINDS:
        if isinstance(value, accepted):
            return kind(value)
    raise ValueError("expected a number")


Number = Annotated[Runtime[complex], PlainValidator(_python_number)]


def _check_fits(name: str, number: Any, dtype: DataType) -> None:
    if type(number) is complex and not dtype.is_complex:
        raise InvalidArgumentError(f"{name} is {number}, but the tensor is {dtype}; expected a real number")
    if type(number) is float and dtype.is_integer:
        if not number.is_integer():
            raise InvalidArgumentError(f"{name} is {number}, but the tensor is {dtype}; expected a whole number")
        number = int(number)
    check_integer_fits(name, number, dtype)


@register_op("scale", inplace={"out": "x"}, grad="scale_grad", check_number=_check_fits, yields=True)
def scale_op(x: TensorMeta, *, scale: Number = 1.0, bias: Number = 0.0, bias_after_scale: bool = True) -> TensorMeta:
    """`x * scale + bias`, or `(x + bias) * scale`, in `x`'s dtype."""
    check_tensor(x=x)
    return in_order_of([x], x.dims, x.dtype)


@register_op("scale_grad", outputs="dx", check_number=_check_fits, yields=True)
def scale_grad_op(dout: TensorMeta, *, scale: Number = 1.0) -> TensorMeta:
    """`dout * conj(scale)`."""
    check_tensor(dout=dout)
    return in_order_of([dout], dout.dims, dout.dtype)


@fn.functor()
def scale(x: Value, *, scale: Value, bias: Value, bias_after_scale: bool) -> dict[str, Value]:
    return {"out": x * scale + bias if bias_after_scale else (x + bias) * scale}


@fn.functor()
def scale_grad(dout: Value, *, scale: Value) -> dict[str, Value]:
    return {"dx": dout * fn.conj(scale)}


register_family("scale", scale, NUMERIC_TYPES)
register_family("scale_grad", scale_grad, NUMERIC_TYPES, order=1)
