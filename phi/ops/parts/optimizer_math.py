"""The parts that optimizers' functors share."""

from phi import functor as fn
from phi.functor import Value

NORM_EPSILON = 1e-6  # as in clip_grad_norm_
_SHIFT = 2.0**-64


def clipping_factor(norm: Value, max_norm: Value) -> Value:
    return fn.minimum(max_norm / (norm + NORM_EPSILON), 1)


def scaled_down(x: Value, factor: Value) -> Value:
    shift = fn.where(factor < _SHIFT, _SHIFT, 1)  # exact, and it keeps a tiny factor from vanishing in float32
    return x * shift * (factor / shift)


def with_decay(grad: Value, param: Value, weight_decay: Value, exact: bool = False) -> Value:
    """A decay of 0 adds nothing, even of an infinite param. So groups with and without one share a launch."""
    return fn.where(
        fn.narrow(weight_decay) != 0, (fn.fma if exact else fn.multiply_add)(param, weight_decay, grad), grad
    )


def moving_averages(grad: Value, moment1: Value, moment2: Value, beta1: Value, beta2: Value) -> tuple[Value, Value]:
    return (
        fn.multiply_add(beta1, moment1, (1 - beta1) * grad),
        fn.multiply_add(beta2, moment2, (1 - beta2) * grad * grad),
    )


def keep_if_unmoved(old: Value, new: Value) -> Value:
    """While a CPU flushes denormal moments, a denormal weight counts as zero too. This keeps its bits."""
    return fn.where(new == old, old, new)


def step_number(beta: Value, power: Value) -> Value:
    """t, from beta^t. A power holds it only while it is a normal number."""
    return fn.floor(fn.log(power) / fn.log(beta) + 0.5)
