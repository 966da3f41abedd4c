"""The rotary position embedding."""

from phi import functor as fn
from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.functor import Value
from phi.functor.rows import Prefix
from phi.kernels.define.inference import DataTypeName
from phi.kernels.define.rowwise import rowwise
from phi.ops.layers.norms import rms_norm


@rowwise(grad=True, yields=True)
def rope(x: Value, cos: Prefix, sin: Prefix, *, interleaved: bool = False, dtype: DataTypeName | None = None) -> Value:
    """Turns pairs among the columns that `cos` covers: neighbours, or those that lie half its length apart."""
    rotated = fn.length(cos)
    if rotated % 2 or rotated != fn.length(sin):
        raise InvalidArgumentError(f"cos has {rotated} columns and sin has {fn.length(sin)}; expected one even number")
    distance = 1 if interleaved else max(rotated // 2, 1)
    is_first = fn.column() < fn.swap(fn.column(), distance)
    turned = x * cos + fn.swap(x, distance) * fn.where(is_first, -sin, sin)
    return fn.round_to(fn.where(fn.column() < rotated, turned, x), dtype or x)


@rowwise(grad=True, yields=True)
def rms_norm_rope(
    x: Value,
    cos: Prefix,
    sin: Prefix,
    weight: Value | None = None,
    *,
    epsilon: float = 1e-6,
    zero_centered: bool = False,
    interleaved: bool = False,
    dtype: DataTypeName | None = None,
) -> Value:
    """The `rope` of each head's `rms_norm`, which is not rounded in between."""
    wide = DataType.FLOAT64 if DataType.FLOAT64 in (x.stored_as, dtype) else DataType.FLOAT32
    normed = rms_norm(x, weight, epsilon=epsilon, dtype=wide, zero_centered=zero_centered)
    return rope(normed, cos, sin, interleaved=interleaved, dtype=dtype or x.stored_as)  # type: ignore[no-any-return]
