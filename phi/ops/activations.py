"""The activations and their slopes, in the functor language. tools/fit_gelu.py makes the coefficients.

Both gelus are `z * gate(z)`, with `gate(z) = 1 - gate(-z)`. Only the tail below a half is computed, which never cancels.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from phi import functor as fn
from phi.core.dtype import DataType
from phi.functor import Value

# In float32, with a = |z|: the gate's tail is 2^P(a), and the slope's is (_LOWEST_AT - a) 2^Q(a).
_LOWEST_AT = 0.7517915246935645
# fmt: off
_TAIL = (
    -1, -1.15110822, -0.459172858, -0.052628829, 0.00728750155, -0.000329543399, -9.94832276e-05, 2.00905056e-05,
    -1.1778775e-06,
)
_SLOPE_TAIL = (
    -0.588404556, -0.383200406, -0.560578695, -0.0551337124, 0.0152084373, -0.00323736879, 0.000497747088,
    -5.01400526e-05, 2.81588429e-06, -6.10989769e-08,
)
# In float64 the gate's tail is exp(-a²/2) t R(2t - 1), where t = 4 / (4 + a).
_SCALED_TAIL = (
    0.18882128260393788, 0.1519741604929727, 0.09678435018555114, 0.04663046448994822, 0.015099143722840297,
    0.0018850472406463324, -0.0008699230934816021, -0.00040770459981863535, 3.333608915850936e-05,
    5.777362065177786e-05, -4.770918060319838e-07, -8.785644296052543e-06, 1.7910055071280622e-07,
    1.4785142176555249e-06, -1.5680116739838694e-07, -2.5263829790524516e-07, 6.615978979879574e-08,
    3.584335306466121e-08, -1.8710865880730205e-08, -1.8469027882951767e-09, 2.890749493186339e-09,
    -5.277312792866027e-10,
)
# fmt: on

# The tanh form's gate is the logistic function of _LINEAR z + _CUBIC z³.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_SATURATED = 30  # from here on its tail is 0 even in float64


class Activation(NamedTuple):
    forward: Callable[[Value], Value]
    backward: Callable[[Value, Value], Value]  # from z and the result's gradient


def _mirrored(z: Value, tail: Value) -> Value:
    return fn.where(z < 0, tail, 1 - tail)


def _scaled_tail(a: Value) -> Value:
    t = 4 / (4 + a)
    return t * fn.polynomial(2 * t - 1, _SCALED_TAIL)


def _gelu(z: Value) -> Value:
    a = abs(z)
    if z.instruction.dtype is DataType.FLOAT64:
        return z * _mirrored(z, fn.exp(-0.5 * a * a) * _scaled_tail(a))
    return z * _mirrored(z, fn.fast_exp2(fn.polynomial(a, _TAIL)))


def _gelu_backward(z: Value, gradient: Value) -> Value:
    a = abs(z)
    if z.instruction.dtype is DataType.FLOAT64:
        return gradient * _mirrored(z, fn.exp(-0.5 * a * a) * (_scaled_tail(a) - a * (2 * math.pi) ** -0.5))
    return gradient * _mirrored(z, (_LOWEST_AT - a) * fn.fast_exp2(fn.polynomial(a, _SLOPE_TAIL)))


def _logistic_tail(a: Value) -> Value:
    odds = fn.fast_exp2(a * fn.multiply_add(a * a, -_CUBIC / math.log(2), -_LINEAR / math.log(2)))
    return odds / (1 + odds)


def _fast_gelu(z: Value) -> Value:
    return z * _mirrored(z, _logistic_tail(abs(z)))


def _fast_gelu_backward(z: Value, gradient: Value) -> Value:
    a = fn.minimum(abs(z), _SATURATED)  # or a³ could overflow, and meet a tail of 0
    tail, steepness = _logistic_tail(a), a * fn.multiply_add(a * a, 3 * _CUBIC, _LINEAR)
    return gradient * _mirrored(z, tail * fn.multiply_add(tail - 1, steepness, 1))


ACTIVATIONS = {
    "gelu": Activation(_gelu, _gelu_backward),
    "fast_gelu": Activation(_fast_gelu, _fast_gelu_backward),
    "relu": Activation(lambda z: fn.maximum(z, 0), lambda z, gradient: fn.where(z <= 0, 0, gradient)),
    "identity": Activation(lambda z: z, lambda _, gradient: gradient),
}
