"""Functions in terms of the primitives that every backend has."""

import math
from collections.abc import Sequence

from phi.compiler import gelu_tables
from phi.compiler.value import PRIMITIVES, Value, where
from phi.core.dtype import DataType

BY_1_TO_4 = "by 1 to 4"


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant comes first, and there are at least two."""
    result = PRIMITIVES["multiply_add"](x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = PRIMITIVES["multiply_add"](result, x, coefficient)
    return result


def sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, 0))


def sigmoid(x: Value) -> Value:
    small = _exp(-abs(x))  # never overflows, so the far left tail keeps its digits
    return _over_1_to_4(where(x < 0, small, 1), 1 + small)


def bell(x: Value) -> Value:
    small = _exp(-abs(x))
    return _over_1_to_4(small, (1 + small) ** 2)


def tanh(x: Value) -> Value:
    """Near 0 it is a series, since the quotient would cancel there."""
    small = _exp(-2 * abs(x))
    far = _over_1_to_4(1 - small, 1 + small)
    near = x * polynomial(x * x, _tanh_series(11 if _is_double(x) else 5))
    return where(abs(x) < 0.25, near, where(x < 0, -far, far))


def erf(x: Value) -> Value:
    terms = range(13 if _is_double(x) else 7)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in terms]
    far = 1 - 2 * normal_tail(math.sqrt(2) * abs(x))
    return where(abs(x) < 0.5, x * polynomial(x * x, series), where(x < 0, -far, far))


def normal_cdf(x: Value, coarse: bool = False) -> Value:
    return mirrored(x, normal_tail(abs(x), coarse))


def mirrored(x: Value, tail: Value) -> Value:
    """`f(x)` from `f(-abs(x))`, for a function with `f(x) + f(-x) = 1`."""
    return where(x < 0, tail, 1 - tail)


def normal_tail(a: Value, coarse: bool = False) -> Value:
    """The normal distribution function at `-a`. If `coarse`, a half type's precision will do."""
    if _is_double(a):
        return _exp(-0.5 * a * a) * scaled_normal_tail(a)
    return PRIMITIVES["fast_exp2"](polynomial(a, gelu_tables.COARSE_GATE if coarse else gelu_tables.GATE))


def scaled_normal_tail(a: Value) -> Value:
    t = 4 / (4 + a)
    return t * polynomial(2 * t - 1, gelu_tables.SCALED_GATE)


def log1p(x: Value) -> Value:
    """The quotient takes back what rounding `1 + x` has changed."""
    rounded = 1 + x
    correction = where(rounded > 2.0**60, 1, x / (rounded - 1))
    return where(rounded == 1, x, PRIMITIVES["log"](rounded) * correction)


def expm1(x: Value) -> Value:
    series = [1 / math.factorial(n + 1) for n in range(15 if _is_double(x) else 8)]
    return where(abs(x) < 0.5, x * polynomial(x, series), _exp(x) - 1)


def _over_1_to_4(x: Value, divisor: Value) -> Value:
    """A plain quotient, with a note that spares a GPU its care for huge and tiny divisors."""
    operands = x.tracer.unify((x, divisor))
    return x.tracer.emit("div", operands, operands[0].instruction.dtype, BY_1_TO_4)


def _exp(x: Value) -> Value:
    return PRIMITIVES["exp"](x)


def _is_double(x: Value) -> bool:
    return x.instruction.dtype is DataType.FLOAT64


def _tanh_series(terms: int) -> list[float]:
    """The coefficients of the odd powers, from tanh' = 1 - tanh^2."""
    series = [1.0]
    for n in range(1, terms):
        series.append(-sum(series[k] * series[n - 1 - k] for k in range(n)) / (2 * n + 1))
    return series
