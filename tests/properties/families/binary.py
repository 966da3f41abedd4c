"""`add`, `subtract`, `multiply` and their gradients."""

import operator
from functools import partial, reduce

import torch

from tests.properties.bounded import computed_in, conj
from tests.properties.case import Case
from tests.properties.expected import stored
from tests.properties.operands import Operand, values_of
from tests.view_support import BINARY, NUMERIC

OPERATORS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
OPERAND_TYPES = [*NUMERIC, torch.bool, torch.uint8, torch.int8, torch.int16]


def forward(op, draw):
    in_place = draw.chance(0.35)
    while True:
        x, y, axis, dims = _operands(op, draw, in_place)
        dtype = _promoted(x, y)
        if dtype in _key_types(op) and (not in_place or dtype == x.dtype):
            break
    out = OPERATORS[op](*(computed_in(dtype, _lined_up(each, axis, dims)) for each in (x, y)))
    expected = {"out": stored(out, dtype, signed_zeros=not dtype.is_complex)}
    case = Case({"x": x, "y": y}, _attributes(axis), expected, {"out": "x"} if in_place else {})
    if axis == -1 and all(isinstance(each, Operand) and each.dtype == dtype for each in (x, y)):
        case.ordered_like["out"] = BINARY[op]
    return case


def gradient(op, draw):
    in_place = op != "multiply" and draw.chance(0.25)
    while True:
        x, y, axis, dims = _operands(op, draw, in_place)
        dtype = x.dtype if in_place else draw.choice(_key_types(op)) if draw.chance(0.15) else _promoted(x, y)
        if dtype not in _key_types(op):
            continue
        dout = draw.tensor(dims, dtype, written=in_place)
        compute = _promoted(x, y, dout)
        tensors = {name: each for name, each in (("dx", x), ("dy", y)) if isinstance(each, Operand)}
        # The manual does not say in which type the int64 gradient of a 0-d tensor wraps beside int32 ones.
        if compute != torch.int32 or all(each.dtype != torch.int64 for each in tensors.values()):
            break
    wide_x, wide_y, wide = (computed_in(compute, _lined_up(each, axis, dims)) for each in (x, y, dout))
    if op == "multiply":
        terms = {"dx": wide * conj(wide_y), "dy": wide * conj(wide_x)}
    else:
        terms = {"dx": wide, "dy": -wide if op == "subtract" else wide}
    expected = dict.fromkeys(terms)
    for name, each in tensors.items():
        total = terms[name].sum_to_size(_lined_up(each, axis, dims).shape)
        total = total.real if compute.is_complex and not each.dtype.is_complex else total
        expected[name] = stored(total.to(compute) if torch.is_tensor(total) else total, each.dtype).reshaped(each.dims)
    if in_place:
        expected["dx"] = expected["dx"]._replace(unchanged=True)

    def aliases(wanted):
        wanted = [name for name in wanted if name in tensors]
        alone = len(wanted) == len({each.dtype for each in tensors.values()}) == 1
        allowed = {"add": wanted * alone, "subtract": {"dx"} & set(wanted), "multiply": ()}[op]
        return [name for name in allowed if (tensors[name].dims, tensors[name].dtype) == (dims, dtype)]

    inputs = {"x": x, "y": y, "dout": dout}
    return Case(inputs, _attributes(axis), expected, {"dx": "dout"} if in_place else {}, sums=True, aliases=aliases)


def _key_types(op):
    return [*NUMERIC, torch.bool] if op == "multiply" else NUMERIC


def _attributes(axis):
    return {} if axis == -1 else {"axis": axis}


def _operands(op, draw, in_place):
    """x, y, the axis, and the dims to which they broadcast."""
    dims, axis = draw.dims(), -1
    full = dims if in_place or draw.chance(0.75) else _with_ones(draw, dims)
    other = dims if draw.chance(0.5) else _with_ones(draw, dims)
    if draw.chance(0.4):
        start = draw.form.randint(0, len(dims))
        other, axis = (
            (other[start : draw.form.randint(start, len(dims))], start) if draw.chance(0.4) else (other[start:], -1)
        )
    dtype = draw.choice(_key_types(op))
    x = draw.tensor(full, dtype, written=in_place)
    y = draw.tensor(other, draw.choice(OPERAND_TYPES) if draw.chance(0.3) else dtype)
    if draw.chance(0.12):
        y, axis = draw.number(draw.choice((float, float, int, int, bool, complex))), -1
    elif draw.chance(0.05) and x.kind != "reversed numpy":
        y, axis = x, -1
    elif draw.chance(0.08):
        y, axis = draw.holding(draw.values((), draw.choice(OPERAND_TYPES)), on_host=0.7), -1
    shapes = [_lined_up(each, axis, full).shape for each in (x, y) if isinstance(each, Operand)]
    x, y = (y, x) if not in_place and draw.chance(0.4) else (x, y)
    return x, y, axis, tuple(torch.broadcast_shapes(*shapes))


def _with_ones(draw, dims):
    return tuple(1 if draw.chance(0.4) else size for size in dims)


def _lined_up(operand, axis, dims):
    """At the result's rank."""
    if not isinstance(operand, Operand):
        return operand
    spare = len(dims) - len(operand.dims)
    before = spare if axis == -1 or not spare else axis
    return operand.values[(*[None] * before, ..., *[None] * (spare - before))]


def _promoted(*operands):
    """By torch's rule for two, with dimensions before 0-d tensors, and those before numbers."""

    def promote(first, second):
        return torch.empty((1,) * first.ndim, dtype=torch.result_type(first, second))

    return reduce(promote, sorted(map(values_of, operands), key=lambda each: -getattr(each, "ndim", -1))).dtype


GENERATORS = {op: partial(forward, op) for op in OPERATORS} | {f"{op}_grad": partial(gradient, op) for op in OPERATORS}
