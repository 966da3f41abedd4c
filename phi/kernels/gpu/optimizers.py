"""The optimizers on the GPU."""

from phi.core.dtype import FLOAT_TYPES, HALF_TYPES
from phi.functor import Functor
from phi.kernels.gpu.functor_kernel import register_triton
from phi.kernels.variant import DENSE, Variant
from phi.ops import OPTIMIZERS
from phi.registry.kernel import Arg
from phi.registry.key import KernelKey
from phi.registry.table import find_op


def _register(op: str, functor: Functor, variant: Variant) -> None:
    """Scalars are used and written where they are, and a half param's state is float32 unless it is given otherwise."""
    schema = find_op(op)
    scalars = [name for name in schema.outputs if name in functor.scalars]
    inputs = {name: Arg(backend="ALL_BACKEND") for name in schema.inputs if name in functor.scalars}
    inputs["learning_rate"] = Arg("float64", "ALL_BACKEND")

    def outputs(key: KernelKey) -> dict[str, Arg]:
        if key.dtype not in HALF_TYPES:
            return dict.fromkeys(scalars, Arg(backend="UNDEFINED"))
        return {
            **{name: Arg(("float32", "bfloat16", key.dtype)) for name in schema.outputs if name.startswith("moment")},
            **dict.fromkeys(scalars, Arg(("float32", "float64"), backend="UNDEFINED")),
            **{name: Arg("float32") for name in schema.outputs if name == "master_param_out"},
        }

    register_triton(op, functor, FLOAT_TYPES, variant, inputs=inputs, outputs=outputs)


def register_optimizers(variant: Variant) -> None:
    for op, functor in OPTIMIZERS.items():
        _register(op, functor, variant)


register_optimizers(DENSE)
