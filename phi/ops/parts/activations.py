"""The activations and their slopes, in the functor language.

Both gelus are `z * gate(z)`, where `gate(z) = 1 - gate(-z)`, and their slopes have the same symmetry. Each is computed
at `-a = -abs(z)`, where nothing cancels.

In float32 that tail is 2 to the power of a polynomial, so no `erf` is needed. See `compiler/gelu_tables.py`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from phi import functor as fn
from phi.compiler import gelu_tables as tables
from phi.compiler.expansions import mirrored, normal_cdf, scaled_normal_tail
from phi.core.dtype import DataType
from phi.functor import Value

# The tanh form's gate is the logistic function of TANH_LINEAR z + TANH_CUBIC z³.
TANH_LINEAR = 2 * math.sqrt(2 / math.pi)
TANH_CUBIC = 0.044715 * TANH_LINEAR
_SATURATED = 30  # from here on it is 0 or 1, even in float64


class Activation(NamedTuple):
    """Each function's last argument says whether a half type's precision will do."""

    forward: Callable[[Value, bool], Value]
    backward: Callable[[Value, Value, bool], Value]  # from z and the result's gradient


def _gelu(z: Value, coarse: bool) -> Value:
    return z * normal_cdf(z, coarse)


def _gelu_backward(z: Value, gradient: Value, coarse: bool) -> Value:
    a = abs(z)
    if z.instruction.dtype is DataType.FLOAT64:
        tail = fn.exp(-0.5 * a * a) * (scaled_normal_tail(a) - a * (2 * math.pi) ** -0.5)
    else:
        tail = (tables.LOWEST_AT - a) * fn.fast_exp2(fn.polynomial(a, tables.COARSE_SLOPE if coarse else tables.SLOPE))
    return gradient * mirrored(z, tail)


def _logistic_gate(a: Value) -> Value:
    odds = fn.fast_exp2(a * fn.multiply_add(a * a, -TANH_CUBIC / math.log(2), -TANH_LINEAR / math.log(2)))
    return odds / (1 + odds)


def _fast_gelu(z: Value, _: bool) -> Value:
    return z * mirrored(z, _logistic_gate(abs(z)))


def _fast_gelu_backward(z: Value, gradient: Value, _: bool) -> Value:
    a = fn.minimum(abs(z), _SATURATED)  # or a³ could overflow, and meet a gate of 0
    gate, steepness = _logistic_gate(a), a * fn.multiply_add(a * a, 3 * TANH_CUBIC, TANH_LINEAR)
    return gradient * mirrored(z, gate * fn.multiply_add(gate - 1, steepness, 1))


ACTIVATIONS = {
    "gelu": Activation(_gelu, _gelu_backward),
    "fast_gelu": Activation(_fast_gelu, _fast_gelu_backward),
    "relu": Activation(lambda z, _: fn.maximum(z, 0), lambda z, gradient, _: fn.where(z <= 0, 0, gradient)),
    "identity": Activation(lambda z, _: z, lambda z, gradient, _: gradient),
}
