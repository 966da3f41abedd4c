"""`cast`, `contiguous` and their gradient."""

from phi import functor as fn
from phi.core.errors import InvalidArgumentError
from phi.core.meta import TensorMeta
from phi.functor import Value
from phi.ops.arithmetic_schema import DataTypeName, check_tensor, in_order_of
from phi.registry.table import register_op


@register_op("cast", grad="cast_grad", yields=True)
def cast(x: TensorMeta, *, dtype: DataTypeName) -> TensorMeta:
    """A copy of `x` in another dtype, in `x`'s memory order."""
    check_tensor(x=x)
    return in_order_of([x], x.dims, dtype)


@register_op("contiguous", grad="cast_grad", yields=True)
def contiguous(x: TensorMeta) -> TensorMeta:
    """A row-major copy of `x`."""
    check_tensor(x=x)
    return TensorMeta(x.dims, x.dtype, x.place)


@register_op("cast_grad", outputs="dx", key="dout", meta_only="x", yields=True)
def cast_grad(x: TensorMeta, dout: TensorMeta) -> TensorMeta:
    """`dout` in `x`'s dtype: the gradient of `cast` and of `contiguous`."""
    check_tensor(x=x, dout=dout)
    if dout.dims != x.dims:
        raise InvalidArgumentError(f"dout has dims {dout.dims}, but x has {x.dims}")
    return in_order_of([x, dout], x.dims, x.dtype)


@fn.functor()
def copy(x: Value) -> dict[str, Value]:
    return {"out": x}


@fn.functor()
def copy_gradient(dout: Value) -> dict[str, Value]:
    return {"dx": dout}
