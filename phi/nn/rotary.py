"""The rotary position embedding."""

import torch

from phi.core.errors import InvalidArgumentError
from phi.nn.arguments import check_beside, check_floats
from phi.registry.run import run

Tensor = torch.Tensor


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """Apply a rotary position embedding, and return the new `(q, k)`. Each keeps its dtype and memory order.

    `q` and `k` are (batch, heads, tokens, dim), and may have different numbers of heads. `cos` and `sin` are (batch or
    1, tokens, rotated). `cos[..., i]` multiplies element `i`. Elements from index `rotated` on do not change.

    - By default, element `i` pairs with element `i + rotated / 2`. Build the tables from `torch.cat((angles, angles),
      -1)`.
    - With `interleaved=True`, element `2i` pairs with element `2i + 1`. Build the tables from
      `angles.repeat_interleave(2, -1)`.
    """
    check_floats("rope", "q", q)
    check_beside("rope", "k", k, q)
    check_beside("rope", "cos", cos, q)
    check_beside("rope", "sin", sin, q, cos.shape)
    for name, x in (("q", q), ("k", k)):
        if x.ndim != 4:
            raise InvalidArgumentError(f"rope: {name} has dims {tuple(x.shape)}; expected (batch, heads, tokens, dim)")
        batch, _, tokens, dim = x.shape
        if (
            cos.ndim != 3
            or (cos.shape[0] != 1 and cos.shape[0] != batch)
            or cos.shape[1] != tokens
            or cos.shape[2] > dim
        ):
            expected = f"({batch} or 1, {tokens}, at most {dim})"
            raise InvalidArgumentError(f"rope: cos has dims {tuple(cos.shape)}; for {name} expected {expected}")
    cos, sin, interleaved = cos.unsqueeze(1), sin.unsqueeze(1), bool(interleaved)
    return run("phi::rope", q, cos, sin, interleaved=interleaved), run(
        "phi::rope", k, cos, sin, interleaved=interleaved
    )


torch.fx.wrap("rope")  # a leaf for symbolic_trace
