"""`add`, `subtract`, `multiply` and their gradients."""

from dataclasses import replace

from phi.core.dtype import DataType
from phi.core.meta import NumberMeta
from phi.kernels.strided.family import meta_of, register_family, restated
from phi.ops import binary
from phi.ops.arithmetic_schema import NUMERIC_TYPES
from phi.registry.call import Call
from phi.registry.key import promoted_dtype
from phi.registry.prepared import Binding

_WITH_BOOL = (*NUMERIC_TYPES, DataType.BOOL)


def _lined_up(binding: Binding, dtype: DataType | None = None) -> Binding:
    x, y, dims = binary.lined_up(meta_of(binding, "x").dims, meta_of(binding, "y").dims, binding.attributes["axis"])
    return restated(binding, dims, dtype or binding.lead.dtype, {"x": x, "y": y, "dx": x, "dy": y})


def _gradient(binding: Binding) -> Binding:
    """`dout` may be of a narrower type than `x` or `y`. In place, it already is `dx`."""
    dout = binding.inputs["dout"]
    to_write = {name: slot for name, slot in binding.outputs.items() if slot != dout}
    dtype = promoted_dtype([meta_of(binding, name) for name in ("x", "y", "dout")])
    return _lined_up(replace(binding, outputs=to_write), dtype)


def _add_grad_aliases(call: Call) -> dict[str, str]:
    tensors = {f"d{name}": each.meta for name in "xy" if not isinstance((each := call.operands[name]).meta, NumberMeta)}
    wanted = [name for name in call.wanted if name in tensors]
    one_dtype = len({meta.dtype for meta in tensors.values()}) == 1
    return {wanted[0]: "dout"} if len(wanted) == 1 and one_dtype else {}


register_family("add", binary.add, NUMERIC_TYPES, _lined_up)
register_family("subtract", binary.subtract, NUMERIC_TYPES, _lined_up)
register_family("multiply", binary.multiply, _WITH_BOOL, _lined_up)
register_family("add_grad", binary.add_grad, NUMERIC_TYPES, _gradient, _add_grad_aliases)
register_family("subtract_grad", binary.subtract_grad, NUMERIC_TYPES, _gradient, lambda _: {"dx": "dout"})
register_family("multiply_grad", binary.multiply_grad, _WITH_BOOL, _gradient)
