"""The parts that optimizers' functors share."""

from phi import functor as fn
from phi.functor import Value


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
