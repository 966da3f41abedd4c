"""The steps of the loop over rows that are the same for every program."""

import functools
from typing import Any

import triton
import triton.language as tl

from phi.core.support.printed_code import define_function
from phi.kernels.gpu.loops.conversions import INTERPRETED


@triton.jit
def larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def neighbours(values: tl.tensor) -> tl.tensor:
    """Each even column exchanged with the next, in registers."""
    even, odd = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
    return tl.reshape(tl.join(odd, even), values.shape)


@triton.jit
def loaded_again(halves: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """The same values, but no compiler can tell. So it holds them two to a register, and not all that came of them."""
    if halves.dtype == tl.bfloat16:  # as a part of widening them, which is due anyway
        code: tl.constexpr = "mad.lo.u32 $0, $2, 65536, $3; prmt.b32 $1, $2, $4, 0x3244;"
        again = tl.inline_asm_elementwise(code, "=r,=r,r,r,r", [halves, zero], tl.float32, True, 2)
    else:
        again = tl.inline_asm_elementwise("xor.b32 $0, $1, $2;", "=r,r,r,r", [halves, zero], halves.dtype, True, 2)
    return again


@triton.jit
def _largest_in_numpy(values: tl.tensor) -> tl.tensor:
    """`tl.max` passes over NaN."""
    has_nan = tl.sum((values != values).to(tl.int32), 1, keep_dims=True) > 0
    return tl.where(has_nan, float("nan"), tl.max(tl.where(values != values, 0, values), 1, keep_dims=True))


@functools.cache
def reduction(kinds: tuple[str, ...]) -> Any:
    """`reduce(terms)` along the rows, with "sum" or "max" for each of the terms. On a GPU they share their barriers."""
    indices = range(len(kinds))
    if INTERPRETED:  # its general reduction calls Python for each element
        each = {"sum": "tl.sum(terms[{}], 1, keep_dims=True)", "max": "largest(terms[{}])"}
        result = f"({''.join(f'{each[kind].format(at)}, ' for at, kind in enumerate(kinds))})"
        names = {"tl": tl, "largest": _largest_in_numpy}
    else:
        each = {"sum": "a{0} + b{0}", "max": "larger(a{0}, b{0})"}
        parameters = ", ".join(f"{side}{at}" for side in "ab" for at in indices)
        combined = ", ".join(each[kind].format(at) for at, kind in enumerate(kinds))
        combine = "_and_".join(kinds)  # Triton takes functions with the same source for one, whatever they call
        source = f"def {combine}({parameters}):\n    return {combined}\n"
        names = {"tl": tl, combine: triton.jit(define_function(combine, source, {"larger": larger}))}
        terms = ", ".join(f"terms[{at}]" for at in indices)
        result = f"tl.reduce(({terms}), 1, {combine}, keep_dims=True)" + "," * (len(kinds) == 1)
    source = f"def reduce(terms):\n    return {result}\n"
    return triton.jit(define_function("reduce", source, names))
