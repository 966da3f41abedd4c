"""`add` and its gradient."""

from collections.abc import Mapping, Sequence

from phi import functor as fn
from phi.compiler.value import Value
from phi.core.meta import NumberMeta, TensorMeta
from phi.kernels.define.family import register_family
from phi.kernels.define.inference import NUMERIC_TYPES
from phi.ops.parts.binary import binary, binary_grad, over_dout, over_result, register_binary

register_binary("add", inplace={"out": "x"}, key=("x", "y"), grad="add_grad")(binary)
register_binary("add_grad", outputs=("dx", "dy"), inplace={"dx": "dout"}, key="dout", meta_only=("x", "y"))(binary_grad)


@fn.functor()
def add(x: Value, y: Value) -> dict[str, Value]:
    return {"out": x + y}


@fn.functor()
def add_grad(dout: Value) -> dict[str, Value]:
    return {"dx": dout, "dy": dout}


def _aliases(metas: Mapping[str, TensorMeta], wanted: Sequence[str]) -> dict[str, str]:
    tensors = {f"d{name}": metas[name] for name in "xy" if not isinstance(metas[name], NumberMeta)}
    computed = [name for name in wanted if name in tensors]
    one_dtype = len({meta.dtype for meta in tensors.values()}) == 1
    return {computed[0]: "dout"} if len(computed) == 1 and one_dtype else {}


register_family("add", add, NUMERIC_TYPES, over_result)
register_family("add_grad", add_grad, NUMERIC_TYPES, over_dout, _aliases, order=1)
