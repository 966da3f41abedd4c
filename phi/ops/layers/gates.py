"""The activations of a gated MLP."""

import math
from typing import Literal

from phi import functor as fn
from phi.functor import Value
from phi.kernels.define.elementwise import elementwise


@elementwise(grad=True, yields=True)
def swiglu(gate: Value, up: Value) -> Value:
    """`silu(gate) * up`."""
    return gate * fn.sigmoid(gate) * up


@elementwise(grad=True, yields=True)
def geglu(gate: Value, up: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    """`gelu(gate, approximate) * up`."""
    if approximate == "tanh":
        linear = 2 * math.sqrt(2 / math.pi)
        return gate * fn.sigmoid(gate * fn.multiply_add(gate * gate, 0.044715 * linear, linear)) * up
    return gate * fn.normal_cdf(gate) * up
