"""The functions of the functor language."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.functor.complex_value import Complex
from phi.functor.value import Operand, Value, arithmetic, where

_Number = TypeVar("_Number", Value, Complex)


def sqrt(x: Value) -> Value:
    """In float32 on a GPU this, like `/`, may be two units in the last place off."""
    return arithmetic("sqrt", x)


def sqrt_rounded(x: Value) -> Value:
    """The square root, rounded as IEEE 754 prescribes."""
    return arithmetic("sqrt_rounded", x)


def divide_rounded(x: Operand, y: Operand) -> Value:
    """`x / y`, rounded as IEEE 754 prescribes."""
    return arithmetic("div_rounded", x, y)


def fma(x: Operand, y: Operand, z: Operand) -> Value:
    """`x * y + z` as one operation."""
    return arithmetic("fma", x, y, z)


def multiply_add(x: Operand, y: Operand, z: Operand) -> Value:
    """`x * y + z`, as one operation where the hardware has one."""
    return arithmetic("multiply_add", x, y, z)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant comes first, and there are at least two."""
    result = multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = multiply_add(result, x, coefficient)
    return result


def exp(x: Value) -> Value:
    return arithmetic("exp", x)


def fast_exp2(x: Value) -> Value:
    """`2 ** x`, within two units in the last place. Near the ends of the normal range it may already be 0 or inf."""
    return arithmetic("fast_exp2", x)


def log(x: Value) -> Value:
    return arithmetic("log", x)


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def sigmoid(x: Value) -> Value:
    small = exp(-abs(x))  # never overflows, so the far left tail keeps its digits
    return where(x < 0, small, 1) / (1 + small)


def tanh(x: Value) -> Value:
    """Near 0 it is a series, since the quotient would cancel there."""
    terms = 11 if x.instruction.dtype is DataType.FLOAT64 else 5
    small = exp(-2 * abs(x))
    far = (1 - small) / (1 + small)
    return where(abs(x) < 0.25, x * polynomial(x * x, _tanh_series(terms)), where(x < 0, -far, far))


def _tanh_series(terms: int) -> list[float]:
    """The coefficients of the odd powers, from tanh' = 1 - tanh^2."""
    series = [1.0]
    for n in range(1, terms):
        series.append(-sum(series[k] * series[n - 1 - k] for k in range(n)) / (2 * n + 1))
    return series


def floor(x: Value) -> Value:
    return arithmetic("floor", x)


def maximum(x: Operand, y: Operand) -> Value:
    """NaN if either is NaN, as in torch."""
    return arithmetic("maximum", x, y)


def minimum(x: Operand, y: Operand) -> Value:
    """NaN if either is NaN, as in torch."""
    return arithmetic("minimum", x, y)


def power(base: Operand, exponent: Operand) -> Value:
    """`base ** exponent` for per-call scalars. On a GPU it has the bits of `torch.pow`, and costs two launches."""
    result = arithmetic("power", base, exponent)
    if result.instruction.per_element:
        raise InvalidArgumentError("phi.functor.power takes per-call scalars; on elements, use exp and log")
    return result


def round_stochastically(x: Value, draw: Value) -> Value:
    """One of the two bfloat16 numbers around a float32, the nearer the likelier. `draw` is uniform on 0 to 65,535."""
    return where(x != x, x, arithmetic("round_stochastically", x, draw))


def conj(x: _Number) -> _Number:
    return Complex(x.real, -x.imag) if isinstance(x, Complex) else x


def narrow(x: _Number) -> _Number:
    """Bring a float64 scalar or a condition to the compute type now, and not when it first meets an element."""
    if isinstance(x, Complex):
        return Complex(narrow(x.real), narrow(x.imag))
    return x.tracer.convert(x, x.tracer.compute_type)


def is_normal(x: Value, like: Value | None = None) -> Value:
    """Whether `x` is not zero, denormal, infinite or NaN in the dtype that it is stored in, or that `like` is."""
    limits = torch.finfo((x if like is None else like).stored_as.torch_dtype)
    return (abs(x) >= limits.smallest_normal) & (abs(x) <= limits.max)
