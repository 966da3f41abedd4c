"""`add`, `subtract`, `multiply` and their gradients."""

from functools import partial

from phi import functor as fn
from phi.core.errors import InvalidArgumentError
from phi.core.meta import NumberMeta, TensorMeta
from phi.core.strides import Dims, broadcast_strides, memory_order, packed
from phi.functor import Value
from phi.ops.arithmetic_schema import check_computable, check_integer_fits, check_tensor, in_order_of, with_dims
from phi.registry.key import promoted_dtype
from phi.registry.table import register_op

Gradients = tuple[TensorMeta | None, TensorMeta | None]

_register = partial(register_op, pointwise=True, check_number=check_integer_fits, yields=True)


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
    return _gradient_of(x, x_dims, dout), _gradient_of(y, y_dims, dout)


def _gradient_of(operand: TensorMeta, dims: Dims, dout: TensorMeta) -> TensorMeta | None:
    """In its operand's memory order, which autograd would otherwise copy it into; failing that, in dout's."""
    if isinstance(operand, NumberMeta):
        return None
    own = broadcast_strides(dims, with_dims(operand, dims).strides, dout.dims)
    strides = packed(dims, memory_order(dout.dims, [own, dout.strides]))
    return with_dims(TensorMeta(dims, operand.dtype, dout.place, strides), operand.dims)


for _name in ("add", "subtract", "multiply"):
    _register(_name, inplace={"out": "x"}, key=("x", "y"), grad=f"{_name}_grad")(binary)
for _name in ("add_grad", "subtract_grad"):
    _register(_name, outputs=("dx", "dy"), inplace={"dx": "dout"}, key="dout", meta_only=("x", "y"))(binary_grad)
_register("multiply_grad", outputs=("dx", "dy"), key="dout", ignores={"dx": "x", "dy": "y"})(binary_grad)


@fn.functor()
def add(x: Value, y: Value) -> dict[str, Value]:
    return {"out": x + y}


@fn.functor()
def subtract(x: Value, y: Value) -> dict[str, Value]:
    return {"out": x - y}


@fn.functor()
def multiply(x: Value, y: Value) -> dict[str, Value]:
    return {"out": x * y}


# A loop sums an output over the dimensions that it lacks.


@fn.functor()
def add_grad(dout: Value) -> dict[str, Value]:
    return {"dx": dout, "dy": dout}


@fn.functor()
def subtract_grad(dout: Value) -> dict[str, Value]:
    return {"dx": dout, "dy": -dout}


@fn.functor()
def multiply_grad(x: Value, y: Value, dout: Value) -> dict[str, Value]:
    return {"dx": dout * fn.conj(y), "dy": dout * fn.conj(x)}
