"""The scalar language in which the math of an op is written once, for every backend.

A functor is a plain function over `Value`s. Python's arithmetic and comparison operators work on them, as do
`&`, `|` and `~` on conditions, and the functions here. So do torch's usual functions and a tensor's methods.
"""

from phi.compiler.complex_value import Complex
from phi.compiler.tracing import Input, Output
from phi.compiler.value import Value, where
from phi.functor.functions import (
    clamp,
    conj,
    cos,
    divide_rounded,
    erf,
    exp,
    expm1,
    fast_exp2,
    floor,
    fma,
    is_normal,
    log,
    log1p,
    maximum,
    minimum,
    multiply_add,
    narrow,
    normal_cdf,
    polynomial,
    power,
    round_stochastically,
    round_to,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sqrt,
    sqrt_rounded,
    stop_gradient,
    tanh,
)
from phi.functor.program import Instruction, Program
from phi.functor.rows import amax, amin, column, length, logsumexp, mean, require, swap, width
from phi.functor.rows import sum as sum  # not in `__all__`, since it would shadow Python's
from phi.functor.torch_spelling import teach_values
from phi.functor.tracing import Functor, functor

teach_values()

__all__ = [
    "Complex",
    "Functor",
    "Input",
    "Instruction",
    "Output",
    "Program",
    "Value",
    "amax",
    "amin",
    "clamp",
    "column",
    "conj",
    "cos",
    "divide_rounded",
    "erf",
    "exp",
    "expm1",
    "fast_exp2",
    "floor",
    "fma",
    "functor",
    "is_normal",
    "length",
    "log",
    "log1p",
    "logsumexp",
    "maximum",
    "mean",
    "minimum",
    "multiply_add",
    "narrow",
    "normal_cdf",
    "polynomial",
    "power",
    "require",
    "round_stochastically",
    "round_to",
    "rsqrt",
    "sigmoid",
    "sign",
    "sin",
    "sqrt",
    "sqrt_rounded",
    "stop_gradient",
    "swap",
    "tanh",
    "where",
    "width",
]
