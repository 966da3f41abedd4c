"""Loads and stores that round half types the same way on a GPU and in Triton's interpreter."""

import triton
import triton.language as tl

from phi.kernels.gpu.loops.triton_internals import is_interpreting

INTERPRETED = tl.constexpr(is_interpreting())


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widened(tl.load(pointers, mask=mask))


@triton.jit
def widened(values: tl.tensor) -> tl.tensor:
    """The interpreter cannot convert from bfloat16."""
    if INTERPRETED and values.dtype == tl.bfloat16:
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def load_scalars(cells: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    """A cell is a tensor of one element."""
    scalars: tl.tuple = ()
    for i in tl.static_range(len(cells)):
        scalars += (load(cells[i], None),)
    for i in tl.static_range(len(numbers)):
        scalars += (tl.full((), numbers[i], tl.float64),)
    return scalars


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrowed(values, pointers.dtype.element_ty), mask=mask)


@triton.jit
def narrowed(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round once, to nearest even."""
    if dtype == tl.int1:
        values = values != 0
    if dtype == tl.bfloat16:
        values = _float32_rounded_to_odd(values) if values.dtype == tl.float64 else values.to(tl.float32)
        if INTERPRETED:  # it would truncate
            bits = values.to(tl.uint32, bitcast=True)
            rounded = tl.where(values != values, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
            values = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return values.to(dtype)


@triton.jit
def _float32_rounded_to_odd(values: tl.tensor) -> tl.tensor:
    """Keeps a second rounding from seeing a tie that was not there."""
    single = values.to(tl.float32)
    back = single.to(tl.float64)
    toward_zero = single.to(tl.int32, bitcast=True) - (tl.abs(back) > tl.abs(values)).to(tl.int32)
    return (toward_zero | (back != values).to(tl.int32)).to(tl.float32, bitcast=True)
