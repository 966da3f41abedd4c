"""A frozen `Linear` and its low-rank adapter as one node of autograd.

The adapter's term is written first, and the large product adds to it. That product is bound by arithmetic, so the sum
costs no pass over memory.

PEFT keeps float32 adapters beside bfloat16 weights, and so makes float32 copies of every input and result. Here each
thin factor is cut into a high and a low bfloat16 piece instead, side by side along the rank. The products then keep 16
of its bits, twice the result's 8. They are as fast as plain ones, since the wide factor's bytes set their time.
"""

import functools
from typing import Any

import torch

from phi.core.torch_internals import autocast_is_on
from phi.interop.autograd import without_functorch
from phi.interop.torch_internals import has_storage
from phi.nn.arguments import autocast_of, flattened, under_autocast
from phi.registry.run import run

Tensor = torch.Tensor
_PIECE = "phi::bfloat16_piece"
# Which pieces are low. Paired off, they give high * high + high * low + low * high.
_OF_A_WEIGHT, _OF_A_HIDDEN = (0, 0, 1), (0, 1, 0)


def can_multiply(dtype: torch.dtype, of_adapter: torch.dtype) -> bool:
    return dtype is of_adapter or (dtype is torch.bfloat16 and of_adapter is torch.float32)


@functools.cache
def _selector(are_low: tuple[int, ...], device: torch.device, rank: int) -> Tensor:
    with torch.inference_mode(False):  # later calls share it
        return torch.tensor(are_low, dtype=torch.float32, device=device).view(3, *[1] * (rank - 1))


def _in_pieces(down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """With three times the rank."""
    (rank, inputs), outputs, device = down.shape, up.shape[0], down.device
    down = run(_PIECE, down, _selector(_OF_A_WEIGHT, device, 3))
    up = run(_PIECE, up.unsqueeze(1), _selector(_OF_A_WEIGHT, device, 2))
    return down.view(3 * rank, inputs), up.view(outputs, 3 * rank)


def _in_float32(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda:
        return torch.mm(left, right, out_dtype=torch.float32)
    left, right = (run("phi::cast", each, dtype=torch.float32) for each in (left, right))  # a CPU has no such product
    return torch.mm(left, right)


def _hidden(rows: Tensor, matrix: Tensor, scale: float, is_cut: bool) -> Tensor:
    """`scale * rows @ matrix`, which is as narrow as the rank."""
    if not is_cut:
        return rows.mm(matrix) if scale == 1 else rows.mm(matrix) * scale
    tokens, rank = rows.shape[0], matrix.shape[1] // 3
    high, low = _in_float32(rows, matrix.narrow(1, rank, 2 * rank)).view(tokens, 2, 1, rank).unbind(1)
    pieces: Tensor = run(_PIECE, high, _selector(_OF_A_HIDDEN, rows.device, 2), low, scale=scale)
    return pieces.view(tokens, 3 * rank)


def _over_tokens(left: Tensor, right: Tensor, cut_axis: int | None) -> Tensor:
    """`left.T @ right`, the gradient of an adapter's matrix. The result has the rank on `cut_axis`."""
    if cut_axis is None:
        return left.t().mm(right)
    factors = [left, right]
    factors[cut_axis] = factors[cut_axis].narrow(1, 0, factors[cut_axis].shape[1] // 3 * 2)
    return torch.add(*_in_float32(factors[0].t(), factors[1]).chunk(2, cut_axis))


class _LowRank(torch.autograd.Function):
    """`linear(x, weight, bias) + scale * linear(linear(dropped, down), up)`, where None for `dropped` means `x`."""

    @staticmethod
    def forward(
        context: Any, scale: float, x: Tensor, dropped: Any, weight: Tensor, bias: Any, *adapter: Tensor
    ) -> Any:
        (down, up), taken, is_cut = adapter, x if dropped is None else dropped, adapter[0].dtype is not x.dtype
        if is_cut:
            down, up = _in_pieces(down, up)
        hidden = _hidden(taken.flatten(0, -2), down.t(), scale, is_cut)
        out = x.new_empty(*x.shape[:-1], weight.shape[0])  # and no view, which nobody could change in place
        rows = out.flatten(0, -2)
        torch.mm(hidden, up.t(), out=rows) if bias is None else torch.addmm(bias, hidden, up.t(), out=rows)
        rows.addmm_(x.flatten(0, -2), weight.t())
        context.call = scale, dropped is None, is_cut
        context.save_for_backward(taken, weight, *adapter, down, up, hidden)
        return out

    @staticmethod
    def backward(context: Any, dout: Tensor) -> Any:
        if autocast_is_on() and autocast_of(dout):
            with under_autocast(dout.device, None):
                return _LowRank.backward(context, dout)
        (taken, weight, *adapter, down, up, hidden), (scale, takes_x, is_cut) = context.saved_tensors, context.call
        _, needs_x, needs_dropped, _, needs_bias, needs_down, needs_up = context.needs_input_grad
        rows, is_batched = taken.flatten(0, -2), not has_storage(dout)
        if is_batched or dout.is_contiguous():  # `is_grads_batched` cannot flatten
            wide = dout = dout.reshape(rows.shape[0], weight.shape[0])
        else:
            wide = dout = flattened(dout, 0, dout.ndim - 2)
        if torch.is_grad_enabled() or is_batched:  # a second derivative needs their history, and a batch torch's ops
            (down, up), is_cut = adapter, False
            rows, wide = rows.to(down.dtype), dout.to(down.dtype)
            hidden = _hidden(rows, down.t(), scale, is_cut)
        dhidden = _hidden(wide, up, scale, is_cut)
        ddropped = dhidden.mm(down).to(dout.dtype) if needs_dropped else None
        dx = None
        if needs_x:
            dx = dhidden.mm(down).to(dout.dtype).addmm_(dout, weight) if takes_x else dout.mm(weight)
        return (
            None,
            None if dx is None else dx.view(taken.shape),
            None if ddropped is None else ddropped.view(taken.shape),
            None,
            dout.sum(0) if needs_bias else None,
            _over_tokens(dhidden, rows, 0 if is_cut else None) if needs_down else None,
            _over_tokens(wide, hidden, 1 if is_cut else None) if needs_up else None,
        )


linear_with_adapter = without_functorch(_LowRank)
