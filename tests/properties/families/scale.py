"""`scale` and its gradient."""

import torch

from tests.properties.bounded import computed_in, conj
from tests.properties.case import Case
from tests.properties.expected import stored
from tests.view_support import NUMERIC


def forward(draw):
    in_place = draw.chance(0.4)
    x = draw.tensor(draw.dims(), draw.choice(NUMERIC), written=in_place)
    numbers = draw.some(0.8, scale=_number(draw, x.dtype), bias=_number(draw, x.dtype))
    attributes = numbers | draw.some(bias_after_scale=False)
    wide, scale, bias = (
        computed_in(x.dtype, each) for each in (x.values, numbers.get("scale", 1), numbers.get("bias", 0))
    )
    out = (wide + bias) * scale if "bias_after_scale" in attributes else wide * scale + bias
    targets = {"out": "x"} if in_place else {}
    return Case({"x": x}, attributes, {"out": stored(out, x.dtype)}, targets, ordered_like={"out": torch.empty_like})


def gradient(draw):
    dout = draw.tensor(draw.dims(), draw.choice(NUMERIC))
    attributes = draw.some(0.9, scale=_number(draw, dout.dtype))
    dx = computed_in(dout.dtype, dout.values) * conj(computed_in(dout.dtype, attributes.get("scale", 1)))
    return Case({"dout": dout}, attributes, {"dx": stored(dx, dout.dtype)}, ordered_like={"dx": torch.empty_like})


def _number(draw, dtype):
    if dtype.is_floating_point or dtype.is_complex:
        return draw.number(draw.choice((float, float, int, *[complex] * 3 * dtype.is_complex)))
    return draw.number(int) if draw.chance(0.7) else float(draw.data.randint(-(2**40), 2**40))


GENERATORS = {"scale": forward, "scale_grad": gradient}
