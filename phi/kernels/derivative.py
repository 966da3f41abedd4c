"""Differentiate a functor while it is traced.

It works forwards from one input, so that an inf or NaN on the side that `where` does not take stays out of the result.
"""

import math
from collections.abc import Callable, Sequence
from operator import mul, truediv

from phi.functor import Value, exp, sigmoid, where
from phi.functor.value import Operand, UntraceableError

Slope = Operand | None
"""None for a value that does not depend on the input."""

_STEPWISE = frozenset(("floor", "lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not"))


def derivative(result: Value, by: Value) -> Operand:
    tracer = result.tracer
    values = [Value(tracer, step, at) for step, at in tracer.indices.items() if at <= result.index]
    # `sigmoid` goes through abs(x), whose slope at 0 is taken to be 0. Traced again, it gives the very same value.
    under_abs = (values[each.instruction.operands[0]] for each in values if each.instruction.operation == "abs")
    sigmoids = {sigmoid(x).index: x for x in under_abs if x.instruction.per_element}
    slopes: list[Slope] = []
    for value in values:
        operands = value.instruction.operands
        if value.index == by.index:
            slopes.append(1)
        elif all(slopes[at] is None for at in operands) or value.instruction.operation in _STEPWISE:
            slopes.append(None)
        elif (x := sigmoids.get(value.index)) is not None:
            small = exp(-abs(x))
            slopes.append(_times(slopes[x.index], small / (1 + small) ** 2))
        else:
            slopes.append(_slope(value, [values[at] for at in operands], [slopes[at] for at in operands]))
    return _or_zero(slopes[-1])


def _slope(value: Value, operands: Sequence[Value], slopes: Sequence[Slope]) -> Slope:
    x, y, dx, dy = operands[0], operands[-1], slopes[0], slopes[-1]
    match value.instruction.operation:
        case "add":
            return _plus(dx, dy)
        case "sub":
            return _plus(dx, _negated(dy))
        case "neg":
            return _negated(dx)
        case "mul":
            return _plus(_times(dx, y), _times(dy, x))
        case "fma" | "multiply_add":
            return _plus(_plus(_times(dx, operands[1]), _times(slopes[1], x)), slopes[2])
        case "div" | "div_rounded":
            return _times(_plus(dx, _negated(_times(dy, value))), y, truediv)
        case "sqrt" | "sqrt_rounded":
            return _times(dx, 0.5 / value)
        case "exp":
            return _times(dx, value)
        case "fast_exp2":
            return _times(dx, math.log(2) * value)
        case "log":
            return _times(dx, x, truediv)
        case "abs":
            return _times(dx, where(x > 0, 1, where(x < 0, -1, 0)))
        case "maximum" | "minimum" as operation:
            above, below = map(_or_zero, (dx, dy) if operation == "maximum" else (dy, dx))
            return where(x > y, above, where(x < y, below, (above + below) * 0.5))
        case "where":
            return where(x, _or_zero(slopes[1]), _or_zero(slopes[2]))
        case operation:
            raise UntraceableError(f"grad=True has no derivative for {operation}; write a gradient op, and name it")


def _times(slope: Slope, factor: Value, scale: Callable[[Operand, Value], Value] = mul) -> Slope:
    """0 times inf is 0 here: the root of a clamped value is flat, and so is a quotient whose divisor has overflowed.

    To divide, give `truediv`: the reciprocal of a denormal would overflow.
    """
    if not isinstance(slope, Value):
        return None if slope is None else scale(slope, factor)
    product = scale(slope, factor)
    return where((product != product) & (slope == slope) & (factor == factor), 0, product)


def _plus(first: Slope, second: Slope) -> Slope:
    return second if first is None else first if second is None else first + second


def _negated(slope: Slope) -> Slope:
    return None if slope is None else -slope


def _or_zero(slope: Slope) -> Operand:
    return 0 if slope is None else slope
