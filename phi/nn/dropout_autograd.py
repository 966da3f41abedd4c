"""The dropout ops as a node of autograd's graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from phi.core.errors import InvalidArgumentError
from phi.core.torch_internals import func_transform_is_on, is_lazy_zeros
from phi.ops.dropout import FORWARD, GRADIENT
from phi.registry.run import run


def dropout_eagerly(x: Tensor, bias: Tensor | None, activation: str, p: float, draws: bool) -> Tensor:
    """Takes far less host time than `torch.library`, or than `phi.run`'s own way into autograd."""
    if func_transform_is_on():
        raise InvalidArgumentError(f"{FORWARD} does not work under the transforms of torch.func")
    if needs_backward(x, bias):
        return PhiDropout.apply(x, bias, activation, p, draws)  # type: ignore[no-any-return,no-untyped-call]
    return forward(x, bias, None, activation, p, draws)[0]


def needs_backward(x: Tensor, bias: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))


def forward(
    x: Tensor, bias: Tensor | None, pair: Tensor | None, activation: str, p: float, draws: bool
) -> tuple[Tensor, Tensor | None]:
    """The result, and the seed and offset if it drew them."""
    outputs = ("dst", "seed_offset_out") if pair is None else "dst"
    dst, _, drawn = run(
        FORWARD, x, bias, None, pair, act_method=activation, dropout_prob=p, is_test=not draws, outputs=outputs
    )
    return dst, drawn


def gradients(
    dout: Tensor,
    x: Tensor,
    bias: Tensor | None,
    pair: Tensor | None,
    activation: str,
    p: float,
    wants_dx: bool,
    wants_dbias: bool,
) -> list[Tensor]:
    """Only the wanted ones."""
    options = {"act_method": activation, "dropout_prob": p, "is_test": pair is None}
    results = run(GRADIENT, dout, x, bias, None, pair, **options, outputs=("dx",) * wants_dx + ("dbias",) * wants_dbias)
    return [each for each in results if each is not None]


def backward(compute: Callable[..., list[Tensor]], ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    """`compute` is like `gradients`."""
    if torch.is_grad_enabled():
        raise InvalidArgumentError(f"{FORWARD} has no second derivative; leave create_graph off")
    if is_lazy_zeros(dout):
        dout = torch.zeros((), dtype=dout.dtype, device=dout.device).expand(dout.shape)
    wanted = iter(compute(dout, *ctx.saved_tensors, *ctx.attributes, *ctx.needs_input_grad[:2]))
    return tuple([next(wanted) if needed else None for needed in ctx.needs_input_grad])


class PhiDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, activation: str, p: float, draws: bool) -> Tensor:
        dst, pair = forward(x, bias, None, activation, p, draws)
        ctx.save_for_backward(x, bias, pair)
        ctx.attributes = activation, p
        return dst

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return backward(gradients, ctx, dout)
