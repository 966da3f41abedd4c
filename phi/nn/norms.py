"""RMS norm and layer norm, as functions and as modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from phi.core.dtensor import as_on_first_rank
from phi.core.errors import InvalidArgumentError
from phi.core.torch_internals import AUTOCAST_WIDENS_RMS_NORM, has_memory_budget
from phi.kernels.lowering.seeds import DRAWN_BELOW
from phi.nn.arguments import as_number, check_beside, check_floats, checked_rate, flattened, is_widened_by_autocast
from phi.registry.run import run

Tensor = torch.Tensor
Shape = int | Sequence[int]
_FLOAT32_EPS, _FLOAT64_EPS = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps


def rms_norm(input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """`torch.nn.functional.rms_norm` on phi's kernels. The weight's dtype may differ from the input's."""
    check_floats("rms_norm", "input", input)
    widens = AUTOCAST_WIDENS_RMS_NORM and is_widened_by_autocast(input)
    return _norm("rms_norm", input, normalized_shape, weight, None, rms_epsilon(eps, input.dtype), widens)


def layer_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`torch.nn.functional.layer_norm` on phi's kernels. The weight's and bias's dtypes may differ from the input's."""
    check_floats("layer_norm", "input", input)
    return _norm("layer_norm", input, normalized_shape, weight, bias, eps, is_widened_by_autocast(input))


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float | None = None) -> tuple[Tensor, Tensor]:
    """Return `(rms_norm(x + residual), x + residual)`. The norm is over the last dimension.

    The backward pass keeps the sum, so do not change it in place.
    """
    _check_sum("add_rms_norm", x, residual, weight, None)
    options: dict[str, Any] = {"epsilon": rms_epsilon(eps, x.dtype if x.dtype is torch.float64 else residual.dtype)}
    if AUTOCAST_WIDENS_RMS_NORM and is_widened_by_autocast(x) and is_widened_by_autocast(residual):
        options["dtype"] = "float32"
    out, total = run("phi::add_rms_norm", x, residual, weight, **options)
    return out, total


def dropout_add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    p: float = 0.5,
    eps: float = 1e-5,
    training: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return `(layer_norm(total), total)`, where `total = dropout(x, p, training) + residual`.

    The norm is over the last dimension. The backward pass keeps `total`, so do not change it in place. It draws the
    mask again from a seed, which comes from torch's generator.
    """
    _check_sum("dropout_add_layer_norm", x, residual, weight, bias)
    options: dict[str, Any] = {"dropout_prob": checked_rate(p), "epsilon": eps}
    if is_widened_by_autocast(x) and is_widened_by_autocast(residual):
        options["dtype"] = "float32"
    draws = bool(training) and p > 0  # as in torch, a rate of 0 leaves the generator alone

    def layer(x: Tensor) -> tuple[Tensor, Tensor]:
        pair = _seed_and_offset(x) if draws else None
        out, total = run("phi::dropout_add_layer_norm", x, residual, weight, bias, pair, **options)
        return out, total

    # To meet a budget the compiler may draw again in the backward pass. Only in a checkpoint does it draw the same.
    if draws and torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled() and has_memory_budget():
        return checkpoint(layer, x, use_reentrant=False)  # type: ignore[no-any-return]
    return layer(x)


for _name in ("rms_norm", "layer_norm", "add_rms_norm", "dropout_add_layer_norm"):
    torch.fx.wrap(_name)  # leaves for symbolic_trace


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on phi's kernels."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on phi's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


def rms_epsilon(eps: float | None, dtype: torch.dtype) -> float:
    return eps if eps is not None else _FLOAT64_EPS if dtype is torch.float64 else _FLOAT32_EPS


def _norm(
    layer: str, x: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None, eps: float, widens: bool
) -> Tensor:
    dims = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    if not dims or x.shape[-len(dims) :] != dims:
        found = f"normalized_shape is {shape!r:.100}"
        raise InvalidArgumentError(f"{layer}: {found}; expected the last dims of the input, which has {tuple(x.shape)}")
    if weight is not None:
        check_beside(layer, "weight", weight, x, dims)
    if bias is not None:
        check_beside(layer, "bias", bias, x, dims)
    options: dict[str, Any] = {"epsilon": eps if type(eps) is float else as_number(eps)}
    if widens:
        options["dtype"] = "float32"
    # torch's result is contiguous, and callers take views of it.
    return run_norm(f"phi::{layer}", x, len(dims), (weight,) if bias is None else (weight, bias), options, True)


def run_norm(
    op: str, x: Tensor, rank: int, tensors: Sequence[Tensor | None], options: dict[str, Any], is_contiguous: bool
) -> Tensor:
    """Over the last `rank` dimensions. Unless the result `is_contiguous`, it has the input's order in memory."""
    if rank > 1:
        flat = [None if each is None else flattened(each, -rank, -1) for each in tensors]
        return run_norm(op, flattened(x, -rank, -1), 1, flat, options, is_contiguous).view(x.shape)
    if is_contiguous and not x.is_contiguous():
        options = {**options, "dim_order": tuple(range(x.ndim))}
    return run(op, x, *tensors, **options)  # type: ignore[no-any-return]


def _check_sum(layer: str, x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    check_floats(layer, "x", x)
    check_beside(layer, "residual", residual, x, x.shape)
    if weight is not None:
        check_beside(layer, "weight", weight, x, x.shape[-1:])
    if bias is not None:
        check_beside(layer, "bias", bias, x, x.shape[-1:])


def _seed_and_offset(x: Tensor) -> Tensor:
    """Inductor leaves this overload to torch's generator, so the mask is the eager call's."""
    return as_on_first_rank(x, torch.ops.aten.randint.generator(DRAWN_BELOW, (2,), generator=None, device=x.device))
