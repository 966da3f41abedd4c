"""What `add`, `subtract` and `multiply` share: how two operands line up. A loop sums a gradient to its dims."""

from dataclasses import replace
from functools import partial

from phi.core.dtype import DataType, check_computable
from phi.core.errors import InvalidArgumentError
from phi.core.meta import NumberMeta, TensorMeta
from phi.core.strides import Dims
from phi.kernels.define.family import meta_of
from phi.kernels.define.inference import (
    check_integer_fits,
    check_tensor,
    gradient_like,
    in_order_of,
    restated,
    with_dims,
)
from phi.registry.define.key import promoted_dtype
from phi.registry.define.prepared import Binding
from phi.registry.define.table import register_op

Gradients = tuple[TensorMeta | None, TensorMeta | None]

register_binary = partial(register_op, pointwise=True, check_number=check_integer_fits, yields=True)


def lined_up(x: Dims, y: Dims, axis: int) -> tuple[Dims, Dims, Dims]:
    """Both operands' dims, padded with 1s to one rank, and the result's."""
    spare = abs(len(x) - len(y))
    if not -1 <= axis <= spare:
        raise InvalidArgumentError(f"axis is {axis}; for x {x} and y {y} expected -1, or 0 to {spare}")
    before = spare if axis == -1 else axis
    wide_x, wide_y = (
        (*[1] * before, *dims, *[1] * (spare - before)) if len(dims) < max(len(x), len(y)) else dims for dims in (x, y)
    )
    for dim, (first, second) in enumerate(zip(wide_x, wide_y, strict=True)):
        if first != second and 1 not in (first, second):
            how = "" if axis == -1 else f" with axis={axis}"
            raise InvalidArgumentError(
                f"x {x} and y {y} do not broadcast{how}: dimension {dim} is {first} in x, but {second} in y"
            )
    return wide_x, wide_y, tuple(first if second == 1 else second for first, second in zip(wide_x, wide_y, strict=True))


def binary(x: TensorMeta, y: TensorMeta, *, axis: int = -1) -> TensorMeta:
    """The sum, difference or product of `x` and `y`, which broadcast and promote."""
    check_computable(x=x.dtype, y=y.dtype)
    x_dims, y_dims, dims = lined_up(x.dims, y.dims, axis)
    views = (x, y) if axis == -1 else (with_dims(x, x_dims), with_dims(y, y_dims))
    return in_order_of(views, dims, promoted_dtype([x, y]))


def binary_grad(x: TensorMeta, y: TensorMeta, dout: TensorMeta, *, axis: int = -1) -> Gradients:
    """The gradients of `x` and `y`, each summed over the dimensions along which it was broadcast."""
    check_tensor(dout=dout)
    check_computable(x=x.dtype, y=y.dtype, dout=dout.dtype)
    x_dims, y_dims, dims = lined_up(x.dims, y.dims, axis)
    if dout.dims != dims:
        raise InvalidArgumentError(f"dout has dims {dout.dims}, but x {x.dims} and y {y.dims} broadcast to {dims}")
    dx, dy = (
        None if isinstance(each, NumberMeta) else gradient_like(each, dout, own)
        for each, own in ((x, x_dims), (y, y_dims))
    )
    return dx, dy


def over_result(binding: Binding, dtype: DataType | None = None) -> Binding:
    x, y, dims = lined_up(meta_of(binding, "x").dims, meta_of(binding, "y").dims, binding.attributes["axis"])
    return restated(binding, dims, dtype or binding.lead.dtype, {"x": x, "y": y, "dx": x, "dy": y})


def over_dout(binding: Binding) -> Binding:
    """`dout` may be of a narrower type than `x` or `y`. In place, it already is `dx`."""
    dout = binding.inputs["dout"]
    to_write = {name: slot for name, slot in binding.outputs.items() if slot != dout}
    dtype = promoted_dtype([meta_of(binding, name) for name in ("x", "y", "dout")])
    return over_result(replace(binding, outputs=to_write), dtype)
