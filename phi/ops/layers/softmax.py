"""`softmax` and `log_softmax`."""

from phi import functor as fn
from phi.functor import Value
from phi.functor.rows import DimOrder
from phi.kernels.define.inference import DataTypeName
from phi.kernels.define.rowwise import rowwise


@rowwise(grad=True, yields=True)
def softmax(x: Value, *, dtype: DataTypeName | None = None, dim_order: DimOrder = None) -> Value:
    """`exp(x) / sum(exp(x))`, in `x`'s dtype or the given one."""
    powers = fn.exp(x - fn.stop_gradient(fn.amax(x)))
    return fn.round_to(powers * (1 / fn.sum(powers)), dtype or x)


@rowwise(grad=True, yields=True)
def log_softmax(x: Value, *, dtype: DataTypeName | None = None, dim_order: DimOrder = None) -> Value:
    """`x - logsumexp(x)`, in `x`'s dtype or the given one."""
    shifted = x - fn.stop_gradient(fn.amax(x))
    return fn.round_to(shifted - fn.log(fn.sum(fn.exp(shifted))), dtype or x)
