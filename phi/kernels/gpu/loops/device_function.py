"""A program as a Triton device function, for a loop to call."""

import functools
from typing import Any

import triton
import triton.language as tl

from phi.compiler.expansions import BY_1_TO_4
from phi.compiler.graph import Graph
from phi.compiler.printing import OPERATORS, print_function
from phi.core.support.printed_code import define_function
from phi.kernels.gpu.loops.conversions import narrowed, widened
from phi.kernels.gpu.loops.lists.blocks import block_max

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
    "fast_exp2": "tl.exp2({0})",
    "log": "tl.log({0})",
    "sin": "tl.sin({0})",
    "cos": "tl.cos({0})",
    "round": "widened(narrowed({0}, tl.{to})).to(tl.{dtype})",
    "floor": "tl.floor({0})",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "round_stochastically.float32": (
        "(({0}.to(tl.int32, bitcast=True) + {1}.to(tl.int32)) & -65536).to(tl.float32, bitcast=True)"
    ),
    "reinterpret": "{0}.to(tl.{dtype}, bitcast=True)",
    "block_max": "block_max({0})",
    "where": "tl.where({0}, {1}, {2})",
}
_IN_PTX = {
    # Triton's own takes three more instructions, to keep denormal results.
    "fast_exp2.float32": "tl.inline_asm_elementwise('ex2.approx.ftz.f32 $0, $1;', '=r,r', [{0}], tl.float32, True, 1)",
    # The bits of Triton's own, in two instructions and not nine.
    f"div.float32 {BY_1_TO_4}": (
        "{0} * tl.inline_asm_elementwise('rcp.approx.ftz.f32 $0, $1;', '=r,r', [{1}], tl.float32, True, 1)"
    ),
}


@functools.cache
def device_function(program: Graph, inputs: tuple[str, ...], has_ptx: bool = False) -> Any:
    templates = _TEMPLATES | _IN_PTX if has_ptx else _TEMPLATES
    names = {"tl": tl, "narrowed": narrowed, "widened": widened, "block_max": block_max}
    return triton.jit(define_function("functor", print_function(program, inputs, templates), names))
