"""What the loops over lists and over a sparse grad's rows know of each argument. See `gpu/lists/spec.py`."""

from typing import Any

import triton
import triton.language as tl

from phi.kernels.gpu.lists import spec as list_spec
from phi.kernels.gpu.loops.conversions import load, store
from phi.kernels.gpu.loops.lists.blocks import to_blocks, to_elements

SIZES, FIRST_BLOCKS = tl.constexpr(list_spec.SIZES), tl.constexpr(list_spec.FIRST_BLOCKS)
WIDTHS, GUIDES, SEEDS = map(tl.constexpr, (list_spec.WIDTHS, list_spec.GUIDES, list_spec.SEEDS))
DRAWN, LANES = tl.constexpr(list_spec.DRAWN), tl.constexpr(list_spec.LANES)


@triton.constexpr_function
def count_of(shape: list_spec.Members, field: str) -> int:
    return len(getattr(shape, field))


@triton.constexpr_function
def number_of(shape: list_spec.Members, field: str, index: int) -> Any:
    """Of a column or a slot."""
    found = getattr(shape, field)[index]
    return getattr(found, "number", found)


@triton.constexpr_function
def has_scales(shape: list_spec.Members, field: str, index: int) -> Any:
    return getattr(shape, field)[index].has_scales


@triton.constexpr_function
def pointer_type(shape: list_spec.Members, field: str, index: int) -> Any:
    return tl.pointer_type(getattr(tl, getattr(shape, field)[index].dtype))


@triton.jit
def load_column(pointers: tl.tensor, mask: tl.tensor, scale_mask: tl.tensor, are_scales: tl.constexpr) -> tl.tensor:
    return to_elements(tl.load(pointers, mask=scale_mask)) if are_scales else load(pointers, mask)


@triton.jit
def store_column(
    pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, scale_mask: tl.tensor, are_scales: tl.constexpr
) -> None:
    if are_scales:
        store(pointers, to_blocks(values), scale_mask)
    else:
        store(pointers, values, mask)
