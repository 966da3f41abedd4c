"""Have Inductor write a fused op's gradients side by side in one pass, where its inputs were chunks of one tensor.

Left alone, it inlines them into the `cat`, and works out every one, under a mask, for each element of the whole.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from phi.interop.library import LIBRARY
from phi.interop.torch_internals import feeds_a_stored_cat, lower_as_a_clone


def kept_out_of_cats(gradients: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return tuple(map(_marker(), gradients))


@cache
def _marker() -> Any:
    """An op that changes no value. It is made on first use, since Inductor takes seconds to import."""
    LIBRARY.define("gradient(Tensor x) -> Tensor", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.pointwise))
    LIBRARY.impl("gradient", torch.clone, "CompositeExplicitAutograd")
    lower_as_a_clone(torch.ops.phi.gradient.default, is_stored=feeds_a_stored_cat)
    return torch.ops.phi.gradient.default
