"""The activations of a gated MLP."""

from typing import Literal

from phi import functor as fn
from phi.functor import Value
from phi.kernels.define.elementwise import elementwise
from phi.ops.parts.activations import TANH_CUBIC, TANH_LINEAR


@elementwise(grad=True, yields=True)
def swiglu(gate: Value, up: Value) -> Value:
    """`silu(gate) * up`."""
    return gate * fn.sigmoid(gate) * up


@elementwise(grad=True, yields=True)
def geglu(gate: Value, up: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    """`gelu(gate, approximate) * up`."""
    if approximate == "tanh":
        return gate * fn.sigmoid(gate * fn.multiply_add(gate * gate, TANH_CUBIC, TANH_LINEAR)) * up
    return gate * fn.normal_cdf(gate) * up
