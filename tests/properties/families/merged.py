"""`merged_adam`, `merged_adamw`, `merged_radam`, `merged_norm` and `merged_clip`."""

import math
from functools import partial, reduce
from operator import add

import torch

from tests.properties.bounded import Bounded, compute_type, computed_in, literal, where
from tests.properties.case import Case
from tests.properties.expected import Interval, exactly, nearest, stored, stored_stochastically, unchanged
from tests.properties.families import updates
from tests.properties.operands import number_in
from tests.support import EMULATED, FLOATS

STATE = ("param", "moment1", "moment2", "moment2_max", "step", "master_param")
STEP_TYPES = (torch.float32, torch.float64, torch.int32, torch.int64)
SCALAR_TYPES = (None, torch.float32, torch.float64)


def norm(draw):
    dtypes = [draw.choice(FLOATS) for _ in range(draw.choice((1, 1, 2, 3)))]
    x = [draw.tensor(dims, draw.choice(dtypes)) for dims in _list_of_dims(draw)]
    return Case({"x": x}, {}, {"out": stored(*_norm(x))}, sums=True)


def clip(draw):
    in_place, dtypes = draw.chance(0.7), [draw.choice(FLOATS) for _ in range(2)]
    x = [draw.tensor(dims, draw.choice(dtypes), written=in_place) for dims in _list_of_dims(draw)]
    norm, max_norm = (draw.scalar(draw.data.choice((0.0, 0.5, 2.0, 500.0)), SCALAR_TYPES) for _ in range(2))
    factor = min(1.0, number_in(max_norm) / (number_in(norm) + 1e-6))
    out = [stored(computed_in(each.dtype, each.values) * computed_in(each.dtype, factor), each.dtype) for each in x]
    return Case({"x": x, "norm": norm, "max_norm": max_norm}, {}, {"out": out}, {"out": "x"} if in_place else {})


def step(op, draw):
    in_place, attributes = draw.chance(0.7), _attributes(op, draw)
    names = ["param", "grad", "moment1", "moment2"]
    names += ["moment2_max"] * (op != "merged_radam" and updates.with_maximum(draw, attributes))
    names += ["master_param"] * updates.with_master(draw, attributes)
    mixes = [_dtypes(draw, names) for _ in range(draw.choice((1, 1, 1, 2)))]
    items = []
    for dims in _list_of_dims(draw):
        dtypes, step_type = draw.choice(mixes)
        taken = torch.full(draw.choice(((), (1,))), updates.steps_taken(draw), dtype=step_type)
        items.append(updates.state_of(draw, dims, dtypes, in_place) | {"step": draw.holding(taken, in_place)})
    if "stochastic_rounding" in attributes:
        attributes |= draw.some(seeds=[draw.form.getrandbits(63) for _ in items])
    lists = {name: [item[name] for item in items] if name in items[0] else None for name in ("grad", *STATE)}
    if op == "merged_radam":
        del lists["moment2_max"]
    rate, scalars = updates.learning_rate(draw), _scalars(draw)
    numbers = {name: number_in(each) for name, each in scalars.items() if each is not None}
    numbers["learning_rate"] = number_in(rate)

    expected = {f"{name}_out": lists[name] and [] for name in STATE if name in lists} | {"grad_norm_out": None}
    grad_norm = updates.scalar(numbers.get("grad_norm", 0.0))
    if "grad_norm" not in numbers and ("max_grad_norm" in numbers or "skip_nonfinite" in attributes):
        grad_norm, dtype = _norm(lists["grad"])
        expected["grad_norm_out"] = stored(grad_norm, dtype)
    may_skip = "skip_nonfinite" in attributes and not numbers.get("skip_update")
    skips = numbers.get("skip_update") or (may_skip and not grad_norm.value.isfinite())
    for item in items:
        new = _updated(op, item, attributes, numbers, grad_norm.within(updates.SCALARS), draw.compatible)
        for name in filter(item.__contains__, STATE):
            old = item[name].values
            each = unchanged(old) if name not in new else exactly(old) if skips else new[name]
            if name.startswith("moment") and (skips or name not in new):
                each = _or_narrowed(each, compute_type(item["param"].dtype))
            if may_skip and grad_norm.unknown and name in new:  # the norm may have overflowed, or not
                each = each._replace(parts=[Interval(*each.parts[0][:2], True)])
            expected[f"{name}_out"].append(each)
    inputs = {"param": lists["param"], "grad": lists["grad"], "learning_rate": rate} | lists | scalars
    targets = {f"{name}_out": name for name in STATE} if in_place else {}
    sums, stochastic = expected["grad_norm_out"] is not None, "stochastic_rounding" in attributes
    return Case(inputs, attributes, expected, targets, sums=sums, rounds_stochastically=stochastic)


def _list_of_dims(draw):
    """A few of any size, or more small ones than one block of a kernel's scalar pass takes."""
    if not EMULATED and draw.chance(0.04):
        return draw.form.choices([draw.dims(most=0) for _ in range(3)], k=draw.choice((31, 33, 65)))
    count = draw.choice((1, 2, 2, 3, 5))
    return [draw.dims(updates.MOST_ELEMENTS // count**2) for _ in range(count)]


def _attributes(op, draw):
    attributes = updates.hyper_parameters(draw, decoupled=op == "merged_adamw")
    attributes |= draw.some(0.25, maximize=True, follow_param=True, skip_nonfinite=True, stochastic_rounding=True)
    if op != "merged_adamw":
        attributes |= draw.some(coeff=draw.data.choice((0.0, 0.1, 0.5)))
    return attributes | draw.some(0.5 * (op == "merged_radam"), decoupled_weight_decay=True)


def _dtypes(draw, names):
    dtype, at_will = draw.choice(FLOATS), draw.chance(0.25)
    moments = draw.choice((compute_type(dtype), torch.bfloat16, dtype))
    dtypes = {name: draw.choice(FLOATS) if at_will else dtype if name == "grad" else moments for name in names}
    fixed = {"param": dtype, "master_param": compute_type(dtype)}
    return {name: fixed.get(name, each) for name, each in dtypes.items()}, draw.choice(STEP_TYPES)


def _scalars(draw):
    pick = draw.data.choice
    options = {
        "skip_update": draw.scalar(pick((False, False, True)), (None, torch.bool, *STEP_TYPES)),
        "grad_scale": draw.scalar(pick((0.25, 3.0, 1024.0)), SCALAR_TYPES),
        "max_grad_norm": draw.scalar(pick((0.0, 0.5, 1.0, 30.0, 1e6, math.inf)), SCALAR_TYPES),
        "grad_norm": draw.scalar(pick((0.0, 0.1, 2.0, 2.0, 500.0, math.inf, math.nan)), SCALAR_TYPES),
        "beta1_tensor": draw.scalar(pick((0.0, 0.7, 0.95)), SCALAR_TYPES),
        "beta2_tensor": draw.scalar(pick((0.0, 0.9, 0.9995)), SCALAR_TYPES),
    }
    return {
        name: each if draw.chance(0.4 if name in ("grad_scale", "max_grad_norm") else 0.2) else None
        for name, each in options.items()
    }


def _norm(operands):
    """And its dtype. Each item's squares are in its own compute type."""
    wide = [Bounded.of(each.values, literal(each.dtype)) for each in operands]
    total = reduce(add, ((each * each).sum_to_size(()) for each in wide))
    return total.sqrt(), torch.float64 if any(each.dtype == torch.float64 for each in operands) else torch.float32


def _or_narrowed(kept, dtype):
    """A float64 moment beside a narrower param is read as float32, even if it is only handed on."""
    old = kept.parts[0].low
    return kept._replace(parts=[Interval(old.minimum(old.to(dtype)), old.maximum(old.to(dtype)))])


def _followed(master, param, dtype):
    """The master where it rounds to the param. A tie may count either way, and so may a master that rounds to inf."""
    below, above = (nearest(master.value * (1 + way * 2**-50), dtype) == param.value for way in (-1, 1))
    kept = nearest(master.value, dtype) == param.value
    return where(kept, master, param).unless((below != above) | kept & param.value.isinf())


def _updated(op, item, attributes, numbers, grad_norm, compatible):
    """What is expected of each piece of one item's state that a step writes."""
    get, wide = (updates.DEFAULTS | attributes | numbers).get, updates.widened_state(item)
    p, param = wide["master_param" if get("multi_precision") else "param"], item["param"].values
    if get("multi_precision") and get("follow_param"):
        p = _followed(wide["master_param"], wide["param"], param.dtype)
    g, scale = wide["grad"], updates.scalar(get("grad_scale", 1.0))
    if "grad_scale" in numbers:
        g = g / scale
    if "max_grad_norm" in numbers:
        g = g * (updates.scalar(get("max_grad_norm")) / (grad_norm / scale + 1e-6)).minimum(1.0)
    g = -g if get("maximize") else g
    coeff = get("coeff", 0.01 if op == "merged_adamw" else 0.0) * get("with_decay", True)
    if coeff and op != "merged_adamw" and not get("decoupled_weight_decay"):
        g, coeff = g + p * coeff, 0.0
    betas, t = (get("beta1_tensor", get("beta1")), get("beta2_tensor", get("beta2"))), number_in(item["step"]) + 1
    hyper = updates.Hyper(get("learning_rate") * get("lr_ratio"), *betas, get("epsilon"), coeff)
    narrows = compatible and op != "merged_radam"
    powers = [updates.power_of(beta, t, p.precision if narrows else None) for beta in betas]
    if op == "merged_radam":
        new = updates.radam_update(p, g, wide, hyper, powers, updates.rho_of(betas[1], t))
    else:
        new = updates.adam_update(p, g, wide, hyper, powers, get("amsgrad"), compatible)
    if get("multi_precision"):
        new["master_param"] = new["param"]
    new |= {
        name: updates.flushable(value, item[name].dtype) for name, value in new.items() if name.startswith("moment")
    }
    expected = {name: stored(value, item[name].dtype) for name, value in new.items()}
    if get("stochastic_rounding") and param.dtype != torch.float64:
        drawn = ("moment1", "moment2") if get("multi_precision") else ("param", "moment1", "moment2")
        expected |= {name: stored_stochastically(new[name]) for name in drawn if item[name].dtype == torch.bfloat16}
    return expected | {"step": exactly(item["step"].values + 1)}


GENERATORS = {op: partial(step, op) for op in ("merged_adam", "merged_adamw", "merged_radam")} | {
    "merged_norm": norm,
    "merged_clip": clip,
}
