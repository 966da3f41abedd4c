"""The dropout ops in `torch.library`, for torch.compile and torch's other tracers.

Exported programs name them, so their names and schemas must stay.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from phi.core.errors import InvalidArgumentError
from phi.core.strides import same_walk
from phi.core.torch_internals import forward_ad_may_be_on, has_memory_budget
from phi.kernels.lowering.seeds import DRAWN_BELOW
from phi.nn.dropout_autograd import backward, forward, gradients, needs_backward
from phi.ops.dropout import FORWARD, GRADIENT
from phi.registry.run import run


def dropout_in_a_graph(x: Tensor, bias: Tensor | None, activation: str, p: float, draws: bool) -> Tensor:
    """The graph draws the seed, so that the compiler sees what is random, and the op itself is pure."""

    def dropout(x: Tensor, bias: Tensor | None) -> Any:
        # Inductor leaves this overload to torch's generator, so the mask is the eager call's.
        pair = torch.ops.aten.randint.generator(DRAWN_BELOW, (2,), generator=None, device=x.device) if draws else None
        return torch.ops.phi.fused_dropout_act_bias(x, bias, pair, activation, p)

    # To meet a budget the compiler may draw again in the backward pass. Only in a checkpoint does it draw the same.
    replayed = draws and needs_backward(x, bias) and torch.compiler.is_dynamo_compiling() and has_memory_budget()
    result: Tensor = checkpoint(dropout, x, bias, use_reentrant=False) if replayed else dropout(x, bias)
    return result


@torch.library.custom_op(f"phi::{FORWARD}", mutates_args=())
def _forward(x: Tensor, bias: Tensor | None, seed_offset: Tensor | None, activation: str, p: float) -> Tensor:
    _refuse_forward_mode()
    return _in_order_of(x, forward(x, bias, seed_offset, activation, p, seed_offset is not None)[0])


@torch.library.custom_op(f"phi::{GRADIENT}", mutates_args=())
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
    results = gradients(dout, x, bias, seed_offset, activation, p, wants_dx, wants_dbias)
    return [_in_order_of(x, results[0]), *results[1:]] if wants_dx else results


@_forward.register_fake
def _forward_shape(x: Tensor, *_: Any) -> Tensor:
    _refuse_forward_mode()
    return torch.empty_like(x)


@_gradients.register_fake
def _gradient_shapes(dout: Tensor, x: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    *_, wants_dx, wants_dbias = rest
    dx = [torch.empty_like(x)] if wants_dx else []
    return [*dx, x.new_empty(bias.shape, dtype=bias.dtype)] if wants_dbias and bias is not None else dx


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.attributes = inputs[3:]


_forward.register_autograd(partial(backward, _gradients), setup_context=_save)


def _refuse_forward_mode() -> None:
    """`torch.library` would give a tangent of zero."""
    if forward_ad_may_be_on():
        raise InvalidArgumentError(f"{FORWARD} has no forward-mode derivative")


def _in_order_of(x: Tensor, result: Tensor) -> Tensor:
    """As the compiler was told. Only a dense kernel gives another order, and a trace then shows this copy too."""
    if x.is_contiguous() or same_walk(x.shape, result.stride(), torch.empty_like(x, device="meta").stride()):
        return result
    return run("add_", torch.zeros_like(x), result)  # type: ignore[no-any-return]
