"""The Triton kernel."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def softcap_rows(
    x: tl.tensor, scale: tl.tensor, out: tl.tensor, cap: tl.tensor, columns: tl.tensor, block: tl.constexpr
) -> None:
    blocks = tl.cdiv(columns, block)
    column = tl.program_id(0) % blocks * block + tl.arange(0, block)
    at = (tl.program_id(0) // blocks).to(tl.int64) * columns + column
    inside = column < columns
    z = tl.load(x + at, inside).to(tl.float32) * tl.load(scale + column, inside) / cap
    small = tl.exp(-2 * tl.abs(z))
    far = (1 - small) / (1 + small)
    near = z * (1 + z * z * (-1 / 3 + z * z * (2 / 15)))  # where the quotient would cancel
    tl.store(out + at, cap * tl.where(tl.abs(z) < 0.1, near, tl.where(z < 0, -far, far)), inside)


def launch(x: torch.Tensor, scale: torch.Tensor, out: torch.Tensor, cap: float) -> None:
    columns = x.shape[-1]
    softcap_rows[(x.numel() // columns * triton.cdiv(columns, BLOCK),)](x, scale, out, cap, columns, BLOCK)
