"""The functors of `fused_dropout_act_bias` and its gradient."""

from phi import functor as fn
from phi.core.dtype import HALF_TYPES, DataType
from phi.functor import Value
from phi.ops.activations import ACTIVATIONS

_DRAW_VALUES = 1 << 16
DROPS_ALL_FROM = 1 - 1e-5


def threshold_and_factor(rate: float, is_upscale_in_train: bool, is_test: bool) -> tuple[int, float]:
    """The lowest draw that is kept, and what a kept value is multiplied by. On the host, to spare each thread."""
    if is_test:
        return 0, 1.0 if is_upscale_in_train else 1 - rate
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
    coarse = src.stored_as in HALF_TYPES and quant_factor is None
    dst = _times(ACTIVATIONS[act_method].forward(z if bias is None else z + bias, coarse), kept, factor)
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
    coarse = all(each.stored_as in HALF_TYPES for each in (src, bias) if each is not None)
    dx = ACTIVATIONS[act_method].backward(src if bias is None else src + bias, _times(dout, kept, factor), coarse)
    return {"dx": dx, "dbias": dx}


@fn.functor()
def all_dropped() -> dict[str, float]:
    """For either op, in training from DROPS_ALL_FROM on."""
    return dict.fromkeys(("dst", "mask", "dx", "dbias"), 0)


def _times(value: Value, kept: Value | None, factor: Value) -> Value:
    """A product, as in torch, so that a dropped NaN or inf still shows."""
    return value * (factor if kept is None else fn.where(kept, factor, 0))


def _rounded(value: Value, ties_away: bool) -> Value:
    """Exact well beyond int8's range."""
    rounder = 1.5 * 2 ** (52 if value.instruction.dtype is DataType.FLOAT64 else 23)  # its last place is 1
    even = (value + rounder) - rounder
    if not ties_away:
        return even
    return fn.where(abs(value - even) == 0.5, fn.where(value < 0, value - 0.5, value + 0.5), even)
