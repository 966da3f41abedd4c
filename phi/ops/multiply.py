"""`multiply` and its gradient."""

from phi import functor as fn
from phi.compiler.value import Value
from phi.core.dtype import DataType
from phi.kernels.define.family import register_family
from phi.kernels.define.inference import NUMERIC_TYPES
from phi.ops.parts.binary import binary, binary_grad, over_dout, over_result, register_binary

register_binary("multiply", inplace={"out": "x"}, key=("x", "y"), grad="multiply_grad")(binary)
register_binary("multiply_grad", outputs=("dx", "dy"), key="dout", ignores={"dx": "x", "dy": "y"})(binary_grad)


@fn.functor()
def multiply(x: Value, y: Value) -> dict[str, Value]:
    return {"out": x * y}


@fn.functor()
def multiply_grad(x: Value, y: Value, dout: Value) -> dict[str, Value]:
    return {"dx": dout * fn.conj(y), "dy": dout * fn.conj(x)}


register_family("multiply", multiply, (*NUMERIC_TYPES, DataType.BOOL), over_result)
register_family("multiply_grad", multiply_grad, (*NUMERIC_TYPES, DataType.BOOL), over_dout, order=1)
