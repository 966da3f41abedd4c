"""Each operation of the functor language as LLVM IR, on scalars and vectors alike."""

import operator
from collections.abc import Callable, Sequence

from phi.compiler.blocks import BLOCK
from phi.compiler.graph import Node
from phi.core.dtype import DataType
from phi.kernels.cpu.jit.arithmetic import elementary
from phi.kernels.cpu.jit.arithmetic.conversions import COMPUTED_AS, cast, from_memory, to_memory
from phi.kernels.cpu.jit.arithmetic.expression import F32, F64, I32, Expr, select
from phi.kernels.cpu.jit.llvm import Target


def _block_max(values: Expr) -> Expr:
    for distance in (BLOCK >> level for level in range(1, BLOCK.bit_length())):
        values = values.intrinsic("smax", values.shuffle([lane ^ distance for lane in range(values.lanes or 0)]))
    return values


_OPERATIONS: dict[str, Callable[..., Expr]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")
    },
    "spread": lambda x: x,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "div": operator.truediv,
    "div_rounded": operator.truediv,
    # Division and roots bound the speed in cache. But refining the hardware's estimates was no faster on a Zen 3 or
    # a Xeon, and would make results differ between CPUs.
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "sqrt_rounded": lambda x: x.intrinsic("sqrt"),
    "fma": lambda x, y, z: x.intrinsic("fma", y, z),  # SSE2 has none, and calls the C library for each lane
    "multiply_add": lambda x, y, z: x.intrinsic("fmuladd", y, z),
    "exp": elementary.exp,
    "fast_exp2": elementary.fast_exp2,
    "log": elementary.log,
    "sin": lambda x: x.intrinsic("sin"),  # the C library's, a lane at a time
    "cos": lambda x: x.intrinsic("cos"),
    "floor": elementary.floor,
    "power": lambda x, y: cast(cast(x, F64).intrinsic("pow", cast(y, F64)), x.element),
    "maximum": lambda x, y: select((x > y) | (x != x), x, y),
    "minimum": lambda x, y: select((x < y) | (x != x), x, y),
    "round_stochastically": lambda x, draw: ((x.bits() + cast(draw, I32)) & -65536).to("bitcast", F32),
    "reinterpret": lambda x: x.bits() if x.is_float else x.to("bitcast", F32),
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "shift_left": operator.lshift,
    "shift_right": lambda x, count: x.emit("ashr", count.value),
    "block_max": _block_max,
    "where": select,
}


def apply(step: Node, operands: Sequence[Expr], target: Target) -> Expr:
    """For any instruction but an input or a constant."""
    if step.operation == "cast":
        return cast(operands[0], COMPUTED_AS[step.dtype])
    if step.operation == "round":
        return from_memory(to_memory(operands[0], DataType(step.text), target), DataType(step.text), step.dtype, target)
    return _OPERATIONS[step.operation](*operands)
