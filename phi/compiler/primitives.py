"""Every operation of the IR, with its type rule and its derivative. Each backend's table has a line for those
that have no expansion.

A slope rule takes the result, the operands, and their slopes.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from operator import mul, truediv
from typing import NoReturn

from phi.compiler import expansions
from phi.compiler.graph import Graph, Level, Node
from phi.compiler.value import PRIMITIVES, Numeric, Primitive, Slope, Tracer, UntraceableError, Value, where
from phi.core.dtype import DataType


def _times(slope: Slope, factor: Value, scale: Callable[[Numeric, Value], Value] = mul) -> Slope:
    """0 times inf is 0 here: the root of a clamped value is flat, and so is a quotient whose divisor has overflowed.

    To divide, give `truediv`: the reciprocal of a denormal would overflow.
    """
    if slope is None:
        return None
    if not isinstance(slope, Value):
        return factor if slope == 1 and scale is mul else scale(slope, factor)
    product = scale(slope, factor)
    if _is_ordinary_constant(slope) or _is_ordinary_constant(factor):
        return product
    return where((product != product) & (slope == slope) & (factor == factor), 0, product)


def _is_ordinary_constant(value: Value) -> bool:
    """Neither 0 nor infinite, even in float32."""
    return value.instruction.operation == "constant" and 2.0**-126 <= abs(value.instruction.number) <= 2.0**127


def _plus(first: Slope, second: Slope) -> Slope:
    return second if first is None else first if second is None else first + second


def _negated(slope: Slope) -> Slope:
    return None if slope is None else -slope


def _or_zero(slope: Slope) -> Numeric:
    return 0 if slope is None else slope


def _unchanged(result: Value, x: Value, dx: Slope) -> Slope:
    return dx


def _of_product(result: Value, x: Value, y: Value, dx: Slope, dy: Slope) -> Slope:
    return _plus(_times(dx, y), _times(dy, x))


def _of_product_and_sum(result: Value, x: Value, y: Value, z: Value, dx: Slope, dy: Slope, dz: Slope) -> Slope:
    return _plus(_of_product(result, x, y, dx, dy), dz)


def _of_quotient(result: Value, x: Value, y: Value, dx: Slope, dy: Slope) -> Slope:
    return _times(_plus(dx, _negated(_times(dy, result))), y, truediv)


def _of_root(result: Value, x: Value, dx: Slope) -> Slope:
    return _times(dx, 0.5 / result)


def _of_choice(x: Value, y: Value, if_above: Slope, if_below: Slope) -> Slope:
    above, below = _or_zero(if_above), _or_zero(if_below)
    return where(x > y, above, where(x < y, below, (above + below) * 0.5))


def _refused(result: Value, *_: object) -> NoReturn:
    operation = result.instruction.operation
    raise UntraceableError(f"grad=True has no derivative for {operation}; write a gradient op, and name it")


Primitive("add", lambda _, x, y, dx, dy: _plus(dx, dy), on_integers=True, on_bools="or")
Primitive("sub", lambda _, x, y, dx, dy: _plus(dx, _negated(dy)), on_integers=True)
Primitive("mul", _of_product, on_integers=True, on_bools="and")
Primitive("neg", lambda _, x, dx: _negated(dx), on_integers=True)
Primitive("div", _of_quotient)
Primitive("abs", lambda _, x, dx: _times(dx, expansions.sign(x)))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    Primitive(_name, on_integers=True, is_condition=True)

# The tracer emits these with types of their own.
for _name in ("input", "constant", "and", "or", "not"):
    Primitive(_name)
for _name in ("reinterpret", "bit_and", "bit_or", "shift_left", "shift_right", "block_max"):  # a `Word`'s
    Primitive(_name)
Primitive("cast", lambda result, x, dx: dx if result.instruction.dtype.is_floating else None)
Primitive("spread", _unchanged)
Primitive("round", _unchanged)
Primitive("where", lambda _, test, x, y, _dtest, dx, dy: where(test, _or_zero(dx), _or_zero(dy)))
# Reverse mode has rules of its own for these, since they join elements.
total, largest, swap = Primitive("sum"), Primitive("max"), Primitive("swap")

divide_rounded = Primitive("div_rounded", _of_quotient)
fma = Primitive("fma", _of_product_and_sum)
multiply_add = Primitive("multiply_add", _of_product_and_sum)
sqrt = Primitive("sqrt", _of_root)
sqrt_rounded = Primitive("sqrt_rounded", _of_root)
exp = Primitive("exp", lambda result, x, dx: _times(dx, result))
fast_exp2 = Primitive("fast_exp2", lambda result, x, dx: _times(dx, math.log(2) * result))
log = Primitive("log", lambda _, x, dx: _times(dx, x, truediv))
sin: Primitive = Primitive("sin", lambda _, x, dx: _times(dx, cos(x)))
cos: Primitive = Primitive("cos", lambda _, x, dx: _times(dx, -sin(x)))
floor = Primitive("floor")
maximum = Primitive("maximum", lambda _, x, y, dx, dy: _of_choice(x, y, dx, dy))
minimum = Primitive("minimum", lambda _, x, y, dx, dy: _of_choice(x, y, dy, dx))
power = Primitive("power", _refused)
round_stochastically = Primitive("round_stochastically", _refused)

stop_gradient = Primitive("stop_gradient", None, lambda x: x, on_integers=True)
requirement = Primitive("require", None, lambda x: x)  # 1 where it is met, and else NaN

# The slope of the sigmoid, which keeps its digits in both tails.
bell: Primitive = Primitive("bell", lambda result, x, dx: _times(dx, -result * tanh(0.5 * x)), expansions.bell)
sigmoid = Primitive("sigmoid", lambda _, x, dx: _times(dx, bell(x)), expansions.sigmoid)
tanh: Primitive = Primitive("tanh", lambda _, x, dx: _times(dx, 4 * bell(2 * x)), expansions.tanh)
erf = Primitive("erf", lambda _, x, dx: _times(dx, 2 / math.sqrt(math.pi) * exp(-x * x)), expansions.erf)
normal_cdf = Primitive(
    "normal_cdf", lambda _, x, dx: _times(dx, exp(-0.5 * x * x) * (2 * math.pi) ** -0.5), expansions.normal_cdf
)
log1p = Primitive("log1p", lambda _, x, dx: _times(dx, 1 + x, truediv), expansions.log1p)
expm1 = Primitive("expm1", lambda _, x, dx: _times(dx, exp(x)), expansions.expm1)


def reduced(reduction: Primitive, value: Value, level: Level, text: str = "") -> Value:
    """Over all that share one row, one tensor or the call."""
    terms = value.tracer.spread(value)
    return value.tracer.record(Node(reduction.name, (terms.index,), terms.instruction.dtype, level, text))


def summed(value: Value, level: Level) -> Value:
    return reduced(total, value, level)


@lru_cache(maxsize=1024)
def expanded(graph: Graph, compute_type: DataType, kept: frozenset[str]) -> Graph:
    """With each primitive that has an expansion replaced by it, unless it is `kept`."""

    def rule(at: int, operands: list[Value]) -> Value | None:
        primitive = PRIMITIVES[graph.instructions[at].operation]
        return None if primitive.expansion is None or primitive.name in kept else primitive.expansion(*operands)

    tracer = Tracer(compute_type)
    values = tracer.copy(graph.instructions, rule)
    return tracer.graph({name: values[at] for name, at in graph.outputs})
