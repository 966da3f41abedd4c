"""A program as a Triton device function, for a loop to call."""

import functools
from typing import Any

import triton
import triton.language as tl

from phi.functor import Program
from phi.functor.printing import OPERATORS, define_function, print_function

_TEMPLATES = {
    **OPERATORS,
    "input": "{0}.to(tl.{dtype})",
    "input.bool": "{0} != 0",
    "constant": "tl.full((), {0}, tl.{dtype})",
    "constant.bool": "tl.full((), {0}, tl.int1)",
    "cast": "{0}.to(tl.{dtype})",
    "cast.bool": "{0} != 0",
    "neg": "-{0}",
    **dict.fromkeys(("neg.float32", "neg.float64"), "{0} * -1.0"),  # Triton's -x is 0 - x, which loses the sign of zero
    "abs": "tl.abs({0})",
    "not": "{0} == 0",
    # The interpreter spreads a comparison of scalars as floats, on which `&` and `|` fail.
    "and": "tl.where({0}, {1}, False)",
    "or": "tl.where({0}, True, {1})",
    "div": "{0} / {1}",
    "div_rounded": "tl.div_rn({0}, {1})",
    "div_rounded.float64": "{0} / {1}",
    "sqrt": "tl.sqrt({0})",
    "sqrt_rounded": "tl.sqrt_rn({0})",
    "sqrt_rounded.float64": "tl.sqrt({0})",
    "fma": "tl.fma({0}, {1}, {2})",
    "multiply_add": "tl.fma({0}, {1}, {2})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "floor": "tl.floor({0})",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "where": "tl.where({0}, {1}, {2})",
}


@functools.cache
def device_function(program: Program, inputs: tuple[str, ...]) -> Any:
    return triton.jit(define_function(print_function(program, inputs, _TEMPLATES), {"tl": tl}))
