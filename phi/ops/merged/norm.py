"""`merged_norm`: the norm of a whole model's tensors in one call."""

from collections.abc import Sequence

from phi import functor as fn
from phi.compiler.graph import Level
from phi.compiler.primitives import summed
from phi.compiler.value import Value
from phi.core.dtype import FLOAT_TYPES, DataType
from phi.core.errors import item_name
from phi.core.meta import TensorMeta
from phi.core.support.distinct import distinct, distinct_members
from phi.kernels.define.inference import check_dtype
from phi.kernels.define.lists import prepare_reduction, register_over_lists
from phi.registry.define.table import register_op


@register_op("merged_norm", grad=False, yields=True)
def merged_norm(x: list[TensorMeta]) -> TensorMeta:
    """The 2-norm of all the elements in a list of tensors."""
    for first, *_ in distinct_members(x):
        check_dtype(item_name("x", first), x[first], *FLOAT_TYPES)
    return norm_meta(x, x[0])


def norm_meta(tensors: Sequence[TensorMeta], beside: TensorMeta) -> TensorMeta:
    is_double = any(meta.dtype is DataType.FLOAT64 for meta in distinct(tensors))
    return TensorMeta((), DataType.FLOAT64 if is_double else DataType.FLOAT32, beside.place)


@fn.functor(scalars=["out"])
def norm_math(x: Value) -> dict[str, Value]:
    return {"out": fn.sqrt(summed(x * x, Level.CALL))}


register_over_lists("merged_norm", norm_math, prepare_reduction)
