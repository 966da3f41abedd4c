"""The dropout ops as a node of autograd's graph, and as `torch.library` ops for torch.compile and torch.export."""

from typing import Any

import torch

from phi.core.errors import InvalidArgumentError
from phi.core.torch_internals import is_lazy_zeros
from phi.kernels.strided.seeds import DRAWN_BELOW
from phi.ops.dropout import FORWARD, GRADIENT
from phi.registry.run import run

Tensor = torch.Tensor


def dropout_eagerly(x: Tensor, bias: Tensor | None, activation: str, p: float, draws: bool) -> Tensor:
    """Takes far less host time than `torch.library`, or than `phi.run`'s own way into autograd."""
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return FusedDropoutActBias.apply(x, bias, activation, p, draws)  # type: ignore[no-any-return,no-untyped-call]
    return _forward(x, bias, None, activation, p, draws)[0]


def dropout_in_a_graph(x: Tensor, bias: Tensor | None, activation: str, p: float, draws: bool) -> Tensor:
    """The graph draws the seed, so that the compiler sees what is random, and the op itself is pure."""
    pair = torch.randint(DRAWN_BELOW, (2,), device=x.device) if draws else None
    return torch.ops.phi.fused_dropout_act_bias(x, bias, pair, activation, p)  # type: ignore[no-any-return]


def _forward(
    x: Tensor, bias: Tensor | None, pair: Tensor | None, activation: str, p: float, draws: bool
) -> tuple[Tensor, Tensor | None]:
    outputs = ("dst", "seed_offset_out") if pair is None else "dst"
    dst, _, drawn = run(
        FORWARD, x, bias, None, pair, act_method=activation, dropout_prob=p, is_test=not draws, outputs=outputs
    )
    return dst, drawn


def _gradients(
    dout: Tensor,
    x: Tensor,
    bias: Tensor | None,
    seed_offset: Tensor | None,
    activation: str,
    p: float,
    wants_dx: bool,
    wants_dbias: bool,
) -> list[Tensor]:
    """Only the wanted ones."""
    options = {"act_method": activation, "dropout_prob": p, "is_test": seed_offset is None}
    outputs = ("dx",) * wants_dx + ("dbias",) * wants_dbias
    return [
        each for each in run(GRADIENT, dout, x, bias, None, seed_offset, **options, outputs=outputs) if each is not None
    ]


def _backward(gradients: Any, ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise InvalidArgumentError(f"{FORWARD} has no second derivative; leave create_graph off")
    if is_lazy_zeros(dout):
        dout = torch.zeros((), dtype=dout.dtype, device=dout.device).expand(dout.shape)
    wanted = iter(gradients(dout, *ctx.saved_tensors, *ctx.attributes, *ctx.needs_input_grad[:2]))
    return tuple([next(wanted) if needed else None for needed in ctx.needs_input_grad])


class FusedDropoutActBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, activation: str, p: float, draws: bool) -> Tensor:
        dst, pair = _forward(x, bias, None, activation, p, draws)
        ctx.save_for_backward(x, bias, pair)
        ctx.attributes = activation, p
        return dst

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(_gradients, ctx, dout)


# Exported programs name these two, so their names and schemas must stay.


@torch.library.custom_op(f"phi::{FORWARD}", mutates_args=())
def _forward_op(x: Tensor, bias: Tensor | None, seed_offset: Tensor | None, activation: str, p: float) -> Tensor:
    return _forward(x, bias, seed_offset, activation, p, seed_offset is not None)[0]


_gradient_op = torch.library.custom_op(f"phi::{GRADIENT}", _gradients, mutates_args=())


@_forward_op.register_fake
def _forward_shape(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


@_gradient_op.register_fake
def _gradient_shapes(dout: Tensor, x: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    *_, wants_dx, wants_dbias = rest
    dx = [torch.empty_like(x)] if wants_dx else []
    return [*dx, x.new_empty(bias.shape, dtype=bias.dtype)] if wants_dbias and bias is not None else dx


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.attributes = inputs[3:]


_forward_op.register_autograd(lambda ctx, dout: _backward(_gradient_op, ctx, dout), setup_context=_save)
