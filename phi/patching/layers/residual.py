"""A norm together with the residual add that comes before it or after it. `block.py` puts these calls into a block."""

from itertools import compress
from typing import Any

import torch

from phi.core.torch_internals import forward_ad_may_be_on, func_transform_is_on
from phi.patching.internals import is_intercepted
from phi.patching.layers.norm import Call, Norm
from phi.patching.swap import own_class, swap_of
from phi.registry.run import run

Tensor = torch.Tensor
_AFTER_AN_ADD = {False: "add_rms_norm", True: "dropout_add_layer_norm"}  # by whether the norm is centred


def add_and_norm(module: Any, x: Any, residual: Any) -> tuple[Any, Any]:
    """`module(x + residual)`, and that sum."""
    if type(x) is type(residual) is Tensor and not (x.is_nested or residual.is_nested):
        are_alike = x.shape == residual.shape and x.device == residual.device and residual.is_contiguous()
        are_floats = x.is_floating_point() and residual.is_floating_point()
        if are_alike and are_floats and (found := _fused(module, x, torch.promote_types(x.dtype, residual.dtype))):
            op, (tensors, options, _) = found
            out, total = run(op, x, residual, *tensors, **options)
            return out, total
    total = x + residual
    return module(total), total


def norm_and_fork(module: Any, x: Any) -> tuple[Any, Any]:
    """`module(x)`, and a view of `x` whose gradient is added to the norm's while that is computed."""
    if type(x) is Tensor and x.requires_grad and torch.is_grad_enabled():
        is_plain = not (func_transform_is_on() or forward_ad_may_be_on())
        if is_plain and (found := _fused(module, x, x.dtype)):
            op, (tensors, options, _) = found
            return _fork((op, options), x, *tensors)  # type: ignore[no-any-return]
    return module(x), x


def _fused(module: Any, x: Tensor, dtype: torch.dtype) -> tuple[str, Call] | None:
    """None unless nobody can tell that the module is not called."""
    swap = swap_of(module)
    if swap is None or not isinstance(norm := swap.run, Norm) or norm.rank > 1 or is_intercepted(module):
        return None
    if type(module).__base__ is not own_class(module) or own_class(module).forward is not swap.original:
        return None
    call = norm.call_for(module, x, dtype)
    return (f"phi::{_AFTER_AN_ADD[norm.is_centred]}", call) if call and x.is_contiguous() else None


class _NormAndFork(torch.autograd.Function):
    """To the backward pass `x` is a sum that was saved, which has one gradient from the norm and one from elsewhere."""

    @staticmethod
    def forward(context: Any, call: tuple[str, dict[str, Any]], x: Tensor, *tensors: Tensor | None) -> Any:
        context.call = call
        context.save_for_backward(x, *tensors)
        context.set_materialize_grads(False)
        return run("phi::layer_norm" if len(tensors) == 2 else "phi::rms_norm", x, *tensors, **call[1]), x

    @staticmethod
    def backward(context: Any, dout: Tensor | None, dtotal: Tensor | None) -> Any:  # type: ignore[override]
        (op, options), (x, *tensors) = context.call, context.saved_tensors
        if dout is None:
            return None, dtotal, *[None] * len(tensors)
        wanted = tuple(compress(("dx", "dweight", "dbias"), context.needs_input_grad[1:]))
        found = run(f"{op}_grad", x, x, *tensors, dout=dout, dtotal=dtotal, total=x, **options, outputs=wanted)
        return None, found.dx, *found[2 : 2 + len(tensors)]


_fork = super(torch.autograd.Function, _NormAndFork).apply  # type: ignore[misc]  # without the work for torch.func
