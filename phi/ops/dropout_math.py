"""The functors of `fused_dropout_act_bias` and its gradient."""

from phi import functor as fn
from phi.core.dtype import DataType
from phi.functor import Value
from phi.ops.activations import ACTIVATIONS

_DRAW_VALUES = 1 << 16
_DROPS_ALL_FROM = 1 - 1e-5


def threshold_and_factor(rate: float, is_upscale_in_train: bool, is_test: bool) -> tuple[int, float]:
    """The lowest draw that is kept, and what a kept value is multiplied by. The host does this, to spare each thread."""
    if is_test:
        return 0, 1.0 if is_upscale_in_train else 1 - rate
    if rate >= _DROPS_ALL_FROM:
        return _DRAW_VALUES, 0.0
    return round(rate * _DRAW_VALUES), 1 / (1 - rate) if is_upscale_in_train else 1.0


@fn.functor()
def forward(
    src: Value,
    bias: Value | None,
    dequant_out_scale: Value | None,
    threshold: Value,
    factor: Value,
    act_method: str,
    quant_round_type: int,
    draws: Value | None = None,
    quant_factor: Value | None = None,
    quant_lowest: Value | None = None,
    quant_highest: Value | None = None,
) -> dict[str, Value | None]:
    z = src if dequant_out_scale is None else src * dequant_out_scale
    kept = None if draws is None else draws >= threshold
    dst = _dropped(ACTIVATIONS[act_method].forward(z if bias is None else z + bias), kept, threshold, factor)
    if quant_factor is not None and quant_lowest is not None and quant_highest is not None:
        scaled = dst * quant_factor
        whole = _rounded(fn.where(scaled != scaled, 0, scaled), ties_away=quant_round_type == 1)
        dst = fn.minimum(fn.maximum(whole, quant_lowest), quant_highest)
    return {"dst": dst, "mask": kept}


@fn.functor()
def gradient(
    dout: Value,
    src: Value,
    bias: Value | None,
    mask: Value | None,
    threshold: Value,
    factor: Value,
    act_method: str,
    is_test: bool,
    draws: Value | None = None,
) -> dict[str, Value]:
    kept = None if draws is None else draws >= threshold
    if mask is not None and not is_test:
        kept = mask != 0
    dx = ACTIVATIONS[act_method].backward(src if bias is None else src + bias, _times(dout, kept, factor))
    dx = dx if kept is None else _unless_all_dropped(dx, threshold)
    return {"dx": dx, "dbias": dx}


def _dropped(value: Value, kept: Value | None, threshold: Value, factor: Value) -> Value:
    value = _times(value, kept, factor)
    return value if kept is None else _unless_all_dropped(value, threshold)


def _times(value: Value, kept: Value | None, factor: Value) -> Value:
    """A product, as in torch, so that a dropped NaN or inf still shows."""
    return value * (factor if kept is None else fn.where(kept, factor, 0))


def _unless_all_dropped(value: Value, threshold: Value) -> Value:
    return fn.where(fn.narrow(threshold) < _DRAW_VALUES, value, 0)


def _rounded(value: Value, ties_away: bool) -> Value:
    """Exact well beyond int8's range."""
    rounder = 1.5 * 2 ** (52 if value.instruction.dtype is DataType.FLOAT64 else 23)  # its last place is 1
    even = (value + rounder) - rounder
    if not ties_away:
        return even
    return fn.where(abs(value - even) == 0.5, fn.where(value < 0, value - 0.5, value + 0.5), even)
