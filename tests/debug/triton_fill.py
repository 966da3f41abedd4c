"""A user's own Triton kernel."""

import triton
import triton.language as tl


@triton.jit
def fill(out, block: tl.constexpr):
    tl.store(out + tl.arange(0, block), 1.0)
