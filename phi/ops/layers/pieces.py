"""A float32 number as two bfloat16 numbers, so that a GPU's fast matrix products keep 16 of its bits."""

from phi import functor as fn
from phi.functor import Value
from phi.kernels.define.elementwise import elementwise


@elementwise(yields=True)
def bfloat16_piece(x: Value, is_low: Value, y: Value | None = None, *, scale: float = 1.0) -> Value:
    """`scale * (x + y)` rounded to bfloat16; or, where `is_low` is not 0, what that rounding has lost."""
    whole = scale * (x if y is None else x + y)
    return fn.round_to(fn.where(is_low != 0, whole - fn.round_to(whole, "bfloat16"), whole), "bfloat16")
