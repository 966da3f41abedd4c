"""The rotary position embedding."""

import torch

from phi.core.errors import InvalidArgumentError
from phi.nn.arguments import check_beside, check_floats
from phi.registry.run import run

Tensor = torch.Tensor


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """`q` and `k`, each turned by its tokens' angles, and in its own dtype and memory order.

    They are (batch, heads, tokens, dim). `cos` and `sin` are (batch or 1, tokens, rotated), and `cos[..., i]`
    multiplies element `i`; elements from `rotated` on stay as they are. A pair is two neighbours if `interleaved`, and
    else two elements that lie `rotated / 2` apart.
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
