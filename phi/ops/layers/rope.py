"""The rotary position embedding."""

from phi import functor as fn
from phi.core.errors import InvalidArgumentError
from phi.functor import Value
from phi.functor.rows import Prefix
from phi.kernels.define.inference import DataTypeName
from phi.kernels.define.rowwise import rowwise
from phi.ops.layers.norms import rms_normed


def _from_partner(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    rotated = fn.length(cos)
    if rotated % 2 or rotated != fn.length(sin):
        raise InvalidArgumentError(f"cos has {rotated} columns and sin has {fn.length(sin)}; expected one even number")
    distance = 1 if interleaved else max(rotated // 2, 1)
    is_first = fn.column() < fn.swap(fn.column(), distance)
    return fn.swap(x, distance) * fn.where(is_first, -sin, sin)


@rowwise(grad=True, yields=True)
def rope(x: Value, cos: Prefix, sin: Prefix, *, interleaved: bool = False, dtype: DataTypeName | None = None) -> Value:
    """Turns pairs among the columns that `cos` covers: neighbours, or those that lie half its length apart."""
    turned = x * cos + _from_partner(x, cos, sin, interleaved)
    return fn.round_to(fn.where(fn.column() < fn.length(cos), turned, x), dtype or x)


@rowwise(grad=True, yields=True, recomputes=True)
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
    normed = rms_normed(x, weight, epsilon, zero_centered)
    # A `where` around the result would about double the gradient's time, to guard a NaN that the norm spreads anyway.
    own = normed * fn.where(fn.column() < fn.length(cos), cos, 1)
    return fn.round_to(own + _from_partner(normed, cos, sin, interleaved), dtype or x)
