"""The scalar language in which the math of an op is written once, for every backend.

A functor is a plain function over `Value`s. Python's arithmetic and comparison operators work on them, as do
`&`, `|` and `~` on conditions, and the functions here.
"""

from phi.functor.complex_value import Complex
from phi.functor.functions import (
    conj,
    divide_rounded,
    exp,
    fast_exp2,
    floor,
    fma,
    is_normal,
    log,
    maximum,
    minimum,
    multiply_add,
    narrow,
    polynomial,
    power,
    round_stochastically,
    rsqrt,
    sigmoid,
    sqrt,
    sqrt_rounded,
    tanh,
)
from phi.functor.program import Instruction, Program
from phi.functor.tracing import Functor, Input, Output, functor
from phi.functor.value import Value, where

__all__ = [
    "Complex",
    "Functor",
    "Input",
    "Instruction",
    "Output",
    "Program",
    "Value",
    "conj",
    "divide_rounded",
    "exp",
    "fast_exp2",
    "floor",
    "fma",
    "functor",
    "is_normal",
    "log",
    "maximum",
    "minimum",
    "multiply_add",
    "narrow",
    "polynomial",
    "power",
    "round_stochastically",
    "rsqrt",
    "sigmoid",
    "sqrt",
    "sqrt_rounded",
    "tanh",
    "where",
]
