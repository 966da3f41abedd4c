"""Register the kernels of an optimizer's step on one tensor. A param that is a view is stepped where it lies."""

from typing import Any

from phi.core.dtype import FLOAT_TYPES, HALF_TYPES
from phi.core.layout import Layout
from phi.core.meta import TensorMeta
from phi.core.support.distinct import distinct
from phi.functor.tracing import Functor
from phi.kernels.cpu.generated import FlushRule
from phi.kernels.define.family import strided_compute_is_on
from phi.kernels.define.variant import Variant, register_pool, register_triton
from phi.registry.define.kernel import Arg
from phi.registry.define.key import KernelKey
from phi.registry.define.table import find_op

_CPU_INPUTS = {"learning_rate": Arg(("float64", "float32", *HALF_TYPES))}

# Idle weights' moments decay into denormals, which are many times slower. Their root, 1e-19, is lost beside this.
FLUSH = FlushRule("epsilon", at_least=1e-12)


def _has_a_view(**arguments: Any) -> bool | str:
    metas = (meta for each in arguments.values() for meta in (distinct(each) if isinstance(each, list) else (each,)))
    has_one = any(isinstance(meta, TensorMeta) and not meta.is_contiguous for meta in metas)
    return has_one or "every tensor is row-major, as the ALL_LAYOUT kernels take them"


ROW_MAJOR = Variant(reads_rows=True)
ON_VIEWS = Variant(Layout.STRIDED, conditions=(strided_compute_is_on, _has_a_view))


def register_optimizer(op: str, functor: Functor) -> None:
    flush = FLUSH if "epsilon" in find_op(op).attributes else None
    for variant in (ROW_MAJOR, ON_VIEWS):
        register_pool(op, functor, _CPU_INPUTS, flush, variant=variant)
        _register_on_gpu(op, functor, variant)


def _register_on_gpu(op: str, functor: Functor, variant: Variant) -> None:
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
