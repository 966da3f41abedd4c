"""`adam`, `adamw` and `radam`."""

import math
from functools import partial

import torch

from tests import adam_support, radam_support
from tests.properties.bounded import Bounded, compute_type
from tests.properties.case import Case
from tests.properties.expected import exactly, stored, unchanged
from tests.properties.families import updates
from tests.properties.operands import Operand, number_in
from tests.support import FLOATS

ADAM_INPUTS = ("param", "grad", "learning_rate", *adam_support.STATE[1:], "skip_update")
RADAM_INPUTS = ("param", "grad", "learning_rate", *radam_support.STATE[1:])
SCALAR_TYPES = (None, torch.float32, torch.float32, torch.float64)


def adam(op, draw):
    in_place, attributes = draw.chance(0.6), updates.hyper_parameters(draw, decoupled=op == "adamw")
    attributes |= draw.some(0.2, use_global_beta_pow=True, lazy_mode=True, min_row_size_to_use_multithread=1)
    state = _state(draw, attributes, in_place, updates.with_maximum(draw, attributes))
    inputs = state | {"learning_rate": updates.learning_rate(draw)}
    if draw.chance(0.3):
        inputs["skip_update"] = draw.scalar(draw.data.random() < 0.5, (None, torch.bool, torch.bool))
    hyper = _hyper(inputs, attributes, 0.01 if op == "adamw" else 0.0)
    betas, t = {"beta1_pow": hyper.beta1, "beta2_pow": hyper.beta2}, updates.steps_taken(draw) + 1
    advances = "use_global_beta_pow" not in attributes
    for name, beta in betas.items():
        halves = FLOATS[2:] if draw.chance(0.1) and not in_place and not draw.compatible and beta < 0.99 else ()
        inputs[name] = draw.scalar(beta**t, halves or SCALAR_TYPES, written=in_place and advances)

    wide = updates.widened_state(state)
    p = wide["master_param" if "multi_precision" in attributes else "param"]
    if draw.compatible:
        powers = [updates.power_of(beta, t, p.precision) for beta in betas.values()]
    else:
        powers = [updates.scalar(number_in(inputs[name])) for name in betas]
    new = updates.adam_update(p, wide["grad"], wide, hyper, powers, "amsgrad" in attributes, draw.compatible)
    if advances:
        new |= {name: _exact(beta * number_in(inputs[name])) for name, beta in betas.items()}
    skips = number_in(inputs.get("skip_update"))
    return _case(ADAM_INPUTS, adam_support.STATE, inputs, attributes, new, in_place, skips)


def radam(draw):
    in_place, attributes = draw.chance(0.6), updates.hyper_parameters(draw, decoupled=False)
    state = _state(draw, attributes, in_place)
    inputs = state | {"learning_rate": updates.learning_rate(draw)}
    hyper, taken, dims = _hyper(inputs, attributes), updates.steps_taken(draw), state["param"].dims
    starts = hyper.beta1**taken, hyper.beta2**taken, draw.data.uniform(-9, 9)
    for name, start in zip(radam_support.SCALARS, starts, strict=True):
        inputs[name] = draw.scalar(start, SCALAR_TYPES, written=in_place)
        if math.prod(dims) and draw.chance(0.25):
            values = draw.uniform(dims)
            values.view(-1)[0] = start  # only the first element counts
            inputs[name] = draw.holding(values.to(draw.choice(SCALAR_TYPES[1:])), in_place)

    b1, b2 = number_in(inputs["beta1_pow"]) * hyper.beta1, number_in(inputs["beta2_pow"]) * hyper.beta2
    holds_the_step = b2 >= torch.finfo(_as_tensor(inputs["beta2_pow"]).dtype).tiny
    rho = updates.rho_of(hyper.beta2, taken + 1) if holds_the_step else updates.scalar(0.0)
    wide = updates.widened_state(state)
    p = wide["master_param" if "multi_precision" in attributes else "param"]
    new = updates.radam_update(p, wide["grad"], wide, hyper, [updates.scalar(b1), updates.scalar(b2)], rho)
    new |= {"beta1_pow": _exact(b1), "beta2_pow": _exact(b2), "rho": rho}
    return _case(RADAM_INPUTS, radam_support.STATE, inputs, attributes, new, in_place)


def _state(draw, attributes, in_place, has_maximum=False):
    dtype = draw.choice(FLOATS)
    moments = draw.choice((compute_type(dtype), compute_type(dtype), torch.bfloat16, dtype))
    dtypes = {
        "param": dtype,
        "grad": draw.choice((dtype, dtype, torch.float32)),
        "moment1": moments,
        "moment2": moments,
    }
    if has_maximum:
        dtypes["moment2_max"] = moments
    if updates.with_master(draw, attributes):
        dtypes["master_param"] = compute_type(dtype)
    return updates.state_of(draw, draw.dims(updates.MOST_ELEMENTS), dtypes, in_place)


def _hyper(inputs, attributes, coeff=0.0):
    get = (updates.DEFAULTS | attributes).get
    lr, decay = number_in(inputs["learning_rate"]) * get("lr_ratio"), get("coeff", coeff) * get("with_decay", True)
    return updates.Hyper(lr, get("beta1"), get("beta2"), get("epsilon"), decay)


def _exact(number):
    return Bounded(torch.tensor(number, dtype=torch.float64), 0, updates.SCALARS)


def _as_tensor(argument):
    return argument.values if isinstance(argument, Operand) else torch.tensor(argument, dtype=torch.float64)


def _case(input_names, state_names, inputs, attributes, new, in_place, skips=False):
    if "multi_precision" in attributes:
        new["master_param"] = new["param"]
    expected = {f"{name}_out": None for name in state_names}
    for name in filter(inputs.__contains__, state_names):
        old = _as_tensor(inputs[name])
        old = old.to(compute_type(old.dtype)) if name in radam_support.SCALARS else old
        if name not in new or skips:
            expected[f"{name}_out"] = exactly(old) if name in new else unchanged(old)
        else:
            value = Bounded(new[name].value.expand(old.shape), new[name].error, new[name].precision)
            value = updates.flushable(value, old.dtype) if name.startswith("moment") else value
            expected[f"{name}_out"] = stored(value, old.dtype)
    targets = {f"{name}_out": name for name in state_names} if in_place else {}
    return Case({name: inputs.get(name) for name in input_names}, attributes, expected, targets)


GENERATORS = {"adam": partial(adam, "adam"), "adamw": partial(adam, "adamw"), "radam": radam}
