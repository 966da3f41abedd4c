"""The optimizers' formulas, their hyper-parameters and their state, for the single and the merged ops."""

import math
from typing import NamedTuple

import torch

from tests.properties.bounded import Bounded, compute_type, rearranged, where

MOST_ELEMENTS = 2**20  # the formulas have dozens of steps, which the reference takes one by one
SCALARS = rearranged(torch.float64)
DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, "lr_ratio": 1.0}


class Hyper(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    epsilon: float
    decay: float = 0.0  # decoupled


def hyper_parameters(draw, decoupled):
    pick = draw.data.choice
    attributes = draw.some(
        beta1=pick((0.0, 0.5, 0.8, 0.95, 0.9995, 0.99 * draw.data.random())),
        beta2=pick((0.0, 0.5, 0.9, 0.95, 0.99, 0.9999, 0.99 * draw.data.random())),
        epsilon=pick((0.0, 1e-15, 1e-6, 1e-3, 0.5)),
    )
    if decoupled:
        attributes |= draw.some(lr_ratio=pick((0.0, 0.3, 2.0, 7.0)), coeff=pick((0.0, 0.1, 0.5, 3.0)))
        attributes |= draw.some(0.2, with_decay=False)
    return attributes


def learning_rate(draw):
    rate = draw.data.choice((0.0, 1e-3, 0.05, 0.05, 1.0, draw.data.random()))
    return draw.scalar(rate, (None, None, torch.float32, torch.float64, torch.float16, torch.bfloat16))


def steps_taken(draw):
    """Often around RAdam's first rectified step, and sometimes past the end of a power's normal range."""
    return draw.data.choice((0, 0, 1, 2, 3, 4, 5, 6, 9, 100, 830, 900, 10_000, 100_000))


def state_of(draw, dims, dtypes, in_place):
    """The tensors named in `dtypes`. Most of a param is its master, rounded."""
    values = {name: draw.values(dims, dtype) for name, dtype in dtypes.items() if name != "grad"}
    if "master_param" in values:
        rounded = values["master_param"].to(dtypes["param"])
        values["param"] = torch.where(draw.uniform(dims) < 0.8, rounded, values["param"])
    state = {name: draw.holding(each.abs() if "moment2" in name else each, in_place) for name, each in values.items()}
    return state | {"grad": draw.tensor(dims, dtypes["grad"])}


def with_master(draw, attributes):
    """Whether a call has `master_param`. It may have one and not use it."""
    attributes |= draw.some(0.35, multi_precision=True)
    return "multi_precision" in attributes or draw.chance(0.1)


def with_maximum(draw, attributes):
    attributes |= draw.some(0.3, amsgrad=True)
    return "amsgrad" in attributes or draw.chance(0.1)


def widened_state(state):
    precision = rearranged(compute_type(state["param"].dtype))
    return {name: flushable(Bounded.of(each.values, precision), each.dtype) for name, each in state.items()}


def flushable(value, dtype):
    """A CPU kernel may take what is denormal in float32 or bfloat16 as zero, even where it computes in float64."""
    if dtype not in (torch.float32, torch.bfloat16):
        return value
    is_denormal = value.value.abs() - value.error < torch.finfo(dtype).tiny
    return Bounded(value.value, value.error + torch.where(is_denormal, value.value.abs(), 0), value.precision)


def power_of(beta, t, narrowed_to=None):
    """The error of a narrowed beta grows with t, and that of `exp(t * log(beta))` with its argument."""
    precision = narrowed_to or SCALARS
    growth = 2 + t * (abs(math.log(beta)) + bool(narrowed_to)) if beta else 0
    value = torch.tensor(beta**t, dtype=torch.float64)
    return Bounded(value, value * math.expm1(growth * precision.relative), precision)


def scalar(number):
    return Bounded.of(number, SCALARS)


def adam_update(p, g, state, hyper, powers, amsgrad, compatible):
    """The new state by name. In the compatible mode every scalar is narrowed first."""
    lr, beta1, beta2, epsilon, decay = (Bounded.of(each, p.precision if compatible else SCALARS) for each in hyper)
    if compatible:
        p = p - lr * decay * p if hyper.decay else p
        m, v = beta1 * state["moment1"] + (g - beta1 * g), beta2 * state["moment2"] + (g * g - beta2 * (g * g))
    else:
        p, (m, v) = p * (1 - lr * decay), _averages(g, state, beta1, beta2)
    new, u = {"moment1": m, "moment2": v}, v
    if amsgrad:  # torch's fused kernel keeps the old maximum beside a NaN
        held = state["moment2_max"]
        held = held if compatible else where(held.value.isnan(), v, held)  # as in Paddle, a stored NaN is dropped
        u = new["moment2_max"] = v.maximum(held).unless(v.value.isnan() & compatible)
    size, correction = lr / (1 - powers[0]), (1 - powers[1]).sqrt()
    denominator = u.sqrt() / correction + epsilon
    # Either order may overflow first.
    step = (size * m / denominator).unless((m / denominator).unknown)
    return new | {"param": p - step}


def rho_of(beta2, t):
    power = power_of(beta2, t)
    return power * t / (1 - power)


def radam_update(p, g, state, hyper, powers, rho):
    lr, beta1, beta2, epsilon, decay = map(scalar, hyper)
    m, v = _averages(g, state, beta1, beta2)
    size, direction = lr / (1 - powers[0]), m
    rho_inf = scalar(2) / (1 - beta2) - 1
    rho_t = rho_inf - rho * 2
    if rho_t.value > 5:
        rectifier = ((rho_t - 4) * (rho_t - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho_t)).sqrt()
        size, direction = size * rectifier * (1 - powers[1]).sqrt(), m / (v.sqrt() + epsilon)
    return {"param": p * (1 - lr * decay) - size * direction, "moment1": m, "moment2": v}


def _averages(g, state, beta1, beta2):
    return beta1 * state["moment1"] + (1 - beta1) * g, beta2 * state["moment2"] + (1 - beta2) * (g * g)
