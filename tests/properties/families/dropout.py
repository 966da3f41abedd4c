"""`fused_dropout_act_bias` and its gradient."""

import math

import torch

from tests.dropout_support import FORWARD, GRADIENT, expected_mask
from tests.properties.bounded import Bounded, literal, where
from tests.properties.case import Case
from tests.properties.expected import Expected, Interval, ends, exactly, stored
from tests.support import FLOATS

DROPS_ALL_FROM = 1 - 1e-5


def forward(draw):
    dims, attributes = draw.dims(), _attributes(draw)
    src = draw.tensor(dims, draw.choice([*FLOATS, torch.int32]))
    dtype = src.dtype if src.dtype in FLOATS else draw.choice(FLOATS)
    bias = _bias(draw, dims, dtype)
    scales = None
    if src.dtype == torch.int32:
        scales, dtype = draw.tensor(_columns(draw, dims), torch.float32), bias.dtype if bias else torch.float32
    if quantises := draw.chance(0.25):
        attributes["quant_next_in_scale"] = draw.choice((1 / 128, 1 / 256, 0.05, 0.3, -0.1))
        bounds = {
            "quant_max_bound": draw.choice((64.0, 64.0, 100.0)),
            "quant_min_bound": draw.choice((-128.0, 0.0, -5.0)),
        }
        attributes |= draw.some(quant_round_type=0, quant_last_in_scale=3.0, **bounds)
    z = Bounded.of(src.values, literal(dtype))
    z = z * _row(scales, dims) if scales else z
    activated = _activated(z + _row(bias, dims) if bias else z, attributes, src.dtype.itemsize == 2 and not quantises)

    def expected_for(pair):
        mask = expected_mask(dims, attributes.get("dropout_prob", 0.5), *pair)
        dst = _dropped(activated * _factors(mask, attributes, dtype), attributes)
        results = {"dst": _quantised(dst, attributes) if quantises else stored(dst, dtype)}
        if attributes.get("is_test"):
            return results | {"mask": None, "seed_offset_out": None}
        return results | {
            "mask": exactly(mask * (not _drops_all(attributes))),
            "seed_offset_out": exactly(_signed(pair)),
        }

    pair, source = _pair(draw), draw.weighted({"numbers": 3, "tensor": 2, "generator": 1})
    if source == "numbers":
        offset = draw.some(0.7, offset=pair[1])
        attributes, pair = attributes | offset | {"seed": pair[0]}, (pair[0], offset.get("offset", 0))
    seed_offset = draw.holding(_signed(pair)) if source == "tensor" else None
    inputs = {"src": src, "bias": bias, "dequant_out_scale": scales, "seed_offset": seed_offset}
    case = Case(inputs, attributes, expected_for(pair), ordered_like={"dst": lambda src, *_: torch.empty_like(src)})
    if source == "generator" and not attributes.get("is_test"):
        case.needs, case.completed = ("seed_offset_out",), lambda got: expected_for(got["seed_offset_out"].tolist())
    return case


def gradient(draw):
    dims, attributes, dtype = draw.dims(), _attributes(draw), draw.choice(FLOATS)
    dout, src = draw.tensor(dims, draw.choice(FLOATS) if draw.chance(0.2) else dtype), draw.tensor(dims, dtype)
    inputs = {"dout": dout, "src": src, "bias": (bias := _bias(draw, dims, dtype)), "mask": None, "seed_offset": None}
    pair = _pair(draw)
    mask = expected_mask(dims, attributes.get("dropout_prob", 0.5), *pair)
    if draw.chance(0.5):
        inputs["seed_offset"] = draw.holding(_signed(pair))
    elif not attributes.get("is_test") or draw.chance(0.5):
        mask = draw.values(dims, torch.bool)
        inputs["mask"] = draw.holding(mask.to(draw.choice((torch.uint8, torch.bool))))
    compute = torch.promote_types(dout.dtype, dtype)
    z = Bounded.of(src.values, literal(compute))
    coarse = all(each.dtype.itemsize == 2 for each in (src, bias) if each)
    passed = _factors(mask, attributes, compute) * dout.values
    dx = _dropped(_times_slope(passed, z + _row(bias, dims) if bias else z, attributes, coarse), attributes)
    dbias = bias and stored(dx.sum_to_size(dims[-1:]), bias.dtype).reshaped(bias.dims)
    return Case(inputs, attributes, {"dx": stored(dx, dtype), "dbias": dbias}, sums=True)


def _attributes(draw):
    rate = draw.data.choice((0.0, 0.1, 0.5, 0.5, 0.75, 0.999, 1 - 1e-6, 1.0, *[draw.data.random()] * 5))
    attributes = draw.some(0.85, act_method=draw.choice(("gelu", "fast_gelu", "relu", "identity")), dropout_prob=rate)
    return attributes | draw.some(0.3, is_upscale_in_train=False) | draw.some(0.2, is_test=True)


def _columns(draw, dims):
    return (*[1] * draw.chance(0.3), dims[-1] if dims else 1)


def _bias(draw, dims, dtype):
    if draw.chance(0.2):
        return None
    return draw.tensor(_columns(draw, dims), draw.choice(FLOATS) if draw.chance(0.3) else dtype)


def _row(operand, dims):
    return operand.values.reshape(dims[-1:])


def _pair(draw):
    edges = (0, 1, -1, 2**32 - 1, 2**32, -(2**63), 2**63, 2**64 - 1)
    return [draw.data.choice((*edges, *[draw.data.getrandbits(64)] * 8)) for _ in range(2)]


def _signed(pair):
    return torch.tensor([(each + 2**63) % 2**64 - 2**63 for each in pair])


def _factors(mask, attributes, dtype):
    rate, upscales = attributes.get("dropout_prob", 0.5), attributes.get("is_upscale_in_train", True)
    if attributes.get("is_test"):
        return Bounded.of(1.0 if upscales else 1 - rate, literal(dtype))
    return Bounded.of(mask.double() / (1 - rate if upscales and rate < 1 else 1), literal(dtype))


def _drops_all(attributes):
    return not attributes.get("is_test") and attributes.get("dropout_prob", 0.5) >= DROPS_ALL_FROM


def _dropped(value, attributes):
    return Bounded(torch.zeros(value.value.shape).double(), 0, value.precision) if _drops_all(attributes) else value


def _gate(z, method):
    """What a gelu multiplies z by, and the derivative of that."""
    if method == "gelu":
        return torch.erfc(-z / math.sqrt(2)) / 2, torch.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    z, steepness = z.clamp(-40, 40), 2 * math.sqrt(2 / math.pi)
    inner = steepness * (z + 0.044715 * z**3)
    return inner.sigmoid(), inner.sigmoid() * (-inner).sigmoid() * steepness * (1 + 3 * 0.044715 * z**2)


def _approximated(value, z, coarse):
    """To the manual's accuracy. Neither a gelu nor its slope is steeper than 1.2."""
    absolute = 3e-14 if z.precision.dtype == torch.float64 and not coarse else 5e-7
    error = 1.2 * z.error + absolute + (2**-11 if coarse else 2 * z.precision.relative) * value.abs()
    return Bounded(value, torch.where(value.isfinite(), error, 0), z.precision).unless(z.unknown)


def _activated(z, attributes, coarse):
    method = attributes.get("act_method", "gelu")
    if method in ("relu", "identity"):
        return z.maximum(0.0) if method == "relu" else z
    return _approximated(z.value * _gate(z.value, method)[0], z, coarse)


def _times_slope(passed, z, attributes, coarse):
    method = attributes.get("act_method", "gelu")
    if method == "identity":
        return passed
    if method == "relu":
        return where(z.value <= 0, Bounded.of(0.0, z.precision), passed).unless(z.sign_in_doubt | z.unknown)
    gate, derivative = _gate(z.value, method)
    # At an infinite z the slope's limit is as good as torch's NaN.
    return passed * _approximated(gate + z.value * derivative, z, coarse).unless(z.value.isinf())


def _quantised(value, attributes):
    lowest, highest = attributes.get("quant_min_bound", -127), attributes.get("quant_max_bound", 127)

    def convert(scaled):
        away = scaled.trunc() + scaled.sign() * (scaled.frac().abs() >= 0.5)
        whole = away if attributes.get("quant_round_type", 1) else scaled.round()
        return whole.nan_to_num(0).clamp(lowest, highest)

    low, high, unknown = ends(value * (highest * attributes["quant_next_in_scale"]), convert)
    return Expected(torch.int8, [Interval(torch.where(unknown, lowest, low), torch.where(unknown, highest, high))])


GENERATORS = {FORWARD: forward, GRADIENT: gradient}
