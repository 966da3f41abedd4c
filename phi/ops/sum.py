"""`sum` and its gradient."""

from phi import functor as fn
from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.core.meta import TensorMeta
from phi.core.strides import Dims
from phi.functor import Value
from phi.ops.arithmetic_schema import DataTypeName, check_computable, check_tensor, in_order_of
from phi.registry.table import register_op

Axes = int | tuple[int, ...] | None


def summed_dims(dims: Dims, axis: Axes, keepdim: bool) -> Dims:
    listed = (axis,) if isinstance(axis, int) else axis or range(len(dims))  # none means all, as in Paddle and torch
    rank = max(len(dims), 1)
    if not all(-rank <= each < rank for each in listed):
        raise InvalidArgumentError(f"axis is {axis!r:.100}; for x {dims} expected {-rank} to {rank - 1}")
    axes = {each % rank for each in listed}
    if len(axes) < len(listed):
        raise InvalidArgumentError(f"axis is {axis!r:.100}, which names a dimension twice")
    return tuple(1 if at in axes else size for at, size in enumerate(dims) if keepdim or at not in axes)


@register_op("sum", grad="sum_grad", yields=True)
def sum_op(x: TensorMeta, *, axis: Axes = None, dtype: DataTypeName | None = None, keepdim: bool = False) -> TensorMeta:
    """The sum of `x` over one axis, several, or all."""
    check_tensor(x=x)
    dtype = dtype or (x.dtype if x.dtype.is_floating or x.dtype.is_complex else DataType.INT64)
    check_computable(dtype=dtype)
    return TensorMeta(summed_dims(x.dims, axis, keepdim), dtype, x.place)


@register_op("sum_grad", outputs="dx", key="dout", meta_only="x", yields=True)
def sum_grad_op(x: TensorMeta, dout: TensorMeta, *, axis: Axes = None, keepdim: bool = False) -> TensorMeta:
    """`dout`, repeated along the axes that were summed."""
    check_tensor(x=x, dout=dout)
    check_computable(x=x.dtype)
    if dout.dims != (dims := summed_dims(x.dims, axis, keepdim)):
        raise InvalidArgumentError(f"dout has dims {dout.dims}, but the sum of x {x.dims} has {dims}")
    return in_order_of([x], x.dims, x.dtype)


@fn.functor()
def summand(x: Value) -> dict[str, Value]:
    return {"out": fn.narrow(x)}
