"""`merged_clip`: scale a whole model's tensors down to a norm, in one call."""

from phi import functor as fn
from phi.core.dtype import FLOAT_TYPES
from phi.core.errors import item_name
from phi.core.meta import TensorMeta
from phi.core.support.distinct import distinct_members
from phi.functor import Value
from phi.kernels.define.inference import check_dtype
from phi.kernels.define.lists import prepare_members, register_over_lists
from phi.ops.parts.merged_schema import Tensors, check_scalars
from phi.ops.parts.optimizer_math import clipping_factor, scaled_down
from phi.registry.define.table import register_op


@register_op("merged_clip", inplace={"out": "x"}, grad=False, yields=True)
def merged_clip(x: Tensors, norm: TensorMeta, max_norm: TensorMeta) -> Tensors:
    """Each tensor times `min(1, max_norm / (norm + 1e-6))`. In place, a factor of 1 writes nothing."""
    for first, *_ in distinct_members(x):
        check_dtype(item_name("x", first), x[first], *FLOAT_TYPES)
    check_scalars(norm=norm, max_norm=max_norm)
    return x


@fn.functor()
def clip_math(x: Value, norm: Value, max_norm: Value) -> dict[str, Value]:
    factor = clipping_factor(norm, max_norm)
    return {"out": fn.where(factor == 1, x, scaled_down(x, factor))}


register_over_lists("merged_clip", clip_math, prepare_members)
