"""`subtract` and its gradient."""

from phi import functor as fn
from phi.compiler.value import Value
from phi.kernels.define.family import register_family
from phi.kernels.define.inference import NUMERIC_TYPES
from phi.ops.parts.binary import binary, binary_grad, over_dout, over_result, register_binary

register_binary("subtract", inplace={"out": "x"}, key=("x", "y"), grad="subtract_grad")(binary)
register_binary("subtract_grad", outputs=("dx", "dy"), inplace={"dx": "dout"}, key="dout", meta_only=("x", "y"))(
    binary_grad
)


@fn.functor()
def subtract(x: Value, y: Value) -> dict[str, Value]:
    return {"out": x - y}


@fn.functor()
def subtract_grad(dout: Value) -> dict[str, Value]:
    return {"dx": dout, "dy": -dout}


register_family("subtract", subtract, NUMERIC_TYPES, over_result)
register_family("subtract_grad", subtract_grad, NUMERIC_TYPES, over_dout, lambda *_: {"dx": "dout"}, order=1)
