"""RMS norm and layer norm, by themselves and after a residual add."""

from typing import Annotated

from pydantic import Field

from phi import functor as fn
from phi.functor import Value
from phi.functor.rows import DimOrder, Draws
from phi.kernels.define.inference import DataTypeName
from phi.kernels.define.rowwise import rowwise

_DRAW_VALUES = 1 << 16


def _affine(normed: Value, weight: Value | None, bias: Value | None, zero_centered: bool) -> Value:
    """A weight that is `zero_centered` is stored as its distance from 1."""
    scaled = normed if weight is None else normed * (1 + weight if zero_centered else weight)
    return scaled if bias is None else scaled + bias


def rms_normed(x: Value, weight: Value | None, epsilon: Value | float, zero_centered: bool) -> Value:
    return _affine(x * fn.rsqrt(fn.mean(x * x) + epsilon), weight, None, zero_centered)


def _standardised(x: Value, epsilon: Value | float) -> Value:
    """The second mean takes back the rounding of the first, so a row far from 0 keeps its digits."""
    shifted = x - fn.stop_gradient(fn.mean(x))
    rest = fn.mean(shifted)
    return (shifted - rest) * fn.rsqrt(fn.clamp(fn.mean(shifted * shifted) - rest * rest, 0) + epsilon)


@rowwise(grad=True, yields=True)
def rms_norm(
    x: Value,
    weight: Value | None = None,
    *,
    epsilon: float = 1e-6,
    dtype: DataTypeName | None = None,
    dim_order: DimOrder = None,
    zero_centered: bool = False,
) -> Value:
    """`x / sqrt(mean(x²) + epsilon) * weight`, in `x`'s dtype or the given one."""
    return fn.round_to(rms_normed(x, weight, epsilon, zero_centered), dtype or x)


@rowwise(grad=True, yields=True)
def layer_norm(
    x: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
    dtype: DataTypeName | None = None,
    dim_order: DimOrder = None,
    zero_centered: bool = False,
) -> Value:
    """`(x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias`, in `x`'s dtype or the given one."""
    return fn.round_to(_affine(_standardised(x, epsilon), weight, bias, zero_centered), dtype or x)


@rowwise(grad=True, yields=True, saves={"total": ("x", "residual")}, recomputes=True)
def add_rms_norm(
    x: Value,
    residual: Value,
    weight: Value | None = None,
    *,
    epsilon: float = 1e-6,
    dtype: DataTypeName | None = None,
    zero_centered: bool = False,
) -> dict[str, Value]:
    """The `rms_norm` of `x + residual`, and that sum."""
    total = fn.round_to(x + residual, (x, residual))
    normed = rms_normed(total, weight, epsilon, zero_centered)
    return {"out": fn.round_to(normed, dtype or (x, residual)), "total": total}


@rowwise(grad=True, yields=True, saves={"total": ("x", "residual")})
def dropout_add_layer_norm(
    x: Value,
    residual: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    seed_offset: Draws | None = None,
    *,
    dropout_prob: Annotated[float, Field(ge=0, le=1)] = 0.5,
    epsilon: float = 1e-5,
    dtype: DataTypeName | None = None,
    zero_centered: bool = False,
) -> dict[str, Value]:
    """The `layer_norm` of `dropout(x) + residual`, and that sum. Without `seed_offset` nothing is dropped."""
    kept = x
    if seed_offset is not None:
        threshold = fn.floor(dropout_prob * _DRAW_VALUES + 0.5)  # type: ignore[arg-type]
        kept = x * fn.where(seed_offset >= threshold, 1 / (1 - dropout_prob), 0)
    total = fn.round_to(kept + residual, (x, residual))
    normed = _affine(_standardised(total, epsilon), weight, bias, zero_centered)
    return {"out": fn.round_to(normed, dtype or (x, residual)), "total": total}
