"""The ops as `torch.library` ones, for torch.compile and torch.export. Eager calls skip these, which cost time.

Exported programs name them, so their names and schemas must stay. Each is a pure function of its seed.
"""

from typing import Any

import torch

from phi.kernels.strided.seeds import DRAWN_BELOW
from phi.ops.dropout import FORWARD, GRADIENT
from phi.registry.run import run


def dropout_in_a_graph(
    x: torch.Tensor, bias: torch.Tensor | None, activation: str, p: float, draws: bool
) -> torch.Tensor:
    pair = torch.randint(DRAWN_BELOW, (2,), device=x.device) if draws else None
    return torch.ops.phi.fused_dropout_act_bias(x, bias, pair, activation, p)  # type: ignore[no-any-return]


def _options(seed_offset: torch.Tensor | None, activation: str, p: float) -> dict[str, Any]:
    return {"seed_offset": seed_offset, "act_method": activation, "dropout_prob": p, "is_test": seed_offset is None}


@torch.library.custom_op(f"phi::{FORWARD}", mutates_args=())
def _forward(
    x: torch.Tensor, bias: torch.Tensor | None, seed_offset: torch.Tensor | None, activation: str, p: float
) -> torch.Tensor:
    with torch.no_grad():
        return run(FORWARD, x, bias, **_options(seed_offset, activation, p), outputs="dst").dst  # type: ignore[no-any-return]


@torch.library.custom_op(f"phi::{GRADIENT}", mutates_args=())
def _gradient(
    dout: torch.Tensor,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    seed_offset: torch.Tensor | None,
    activation: str,
    p: float,
    wants_dx: bool,
    wants_dbias: bool,
) -> list[torch.Tensor]:
    """The wanted gradients."""
    outputs = ("dx",) * wants_dx + ("dbias",) * wants_dbias
    with torch.no_grad():
        gradients = run(GRADIENT, dout, x, bias, **_options(seed_offset, activation, p), outputs=outputs)
    return [each for each in gradients if each is not None]


@_forward.register_fake
def _forward_shape(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return torch.empty_like(x)


@_gradient.register_fake
def _gradient_shapes(dout: torch.Tensor, x: torch.Tensor, bias: torch.Tensor | None, *rest: Any) -> list[torch.Tensor]:
    *_, wants_dx, wants_dbias = rest
    dx = [torch.empty_like(x)] if wants_dx else []
    return [*dx, x.new_empty(bias.shape, dtype=bias.dtype)] if wants_dbias and bias is not None else dx


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.attributes = inputs[3:]


def _backward(ctx: Any, dout: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    gradients = iter(_gradient(dout, *ctx.saved_tensors, *ctx.attributes, *ctx.needs_input_grad[:2]))
    return tuple(next(gradients) if needed else None for needed in ctx.needs_input_grad)


_forward.register_autograd(_backward, setup_context=_save)
