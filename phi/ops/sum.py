"""`sum` and its gradient."""

from phi import functor as fn
from phi.core.dtype import DataType, check_computable
from phi.core.errors import InvalidArgumentError
from phi.core.meta import TensorMeta
from phi.core.strides import Dims
from phi.functor import Value
from phi.kernels.define.family import converting, meta_of, register_family
from phi.kernels.define.inference import NUMERIC_TYPES, DataTypeName, check_tensor, in_order_of, restated
from phi.ops.copies import copy_gradient
from phi.registry.define.prepared import Binding
from phi.registry.define.table import register_op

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


def _with_kept_dims(binding: Binding) -> Binding:
    x = meta_of(binding, "x")
    source = meta_of(binding, "dout").dtype if "dout" in binding.inputs else x.dtype
    target = next((slot.meta.dtype for slot in binding.outputs.values()), source)
    kept = summed_dims(x.dims, binding.attributes["axis"], keepdim=True)
    return restated(binding, x.dims, converting(source, target), {"out": kept, "dout": kept})


register_family("sum", summand, (*NUMERIC_TYPES, DataType.BOOL), _with_kept_dims)
register_family("sum_grad", copy_gradient, (*NUMERIC_TYPES, DataType.COMPLEX32), _with_kept_dims, order=1)
