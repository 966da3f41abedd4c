"""A norm together with the residual add that comes before it or after it. `block.py` puts these calls into a block."""

from itertools import compress
from typing import Any

import torch

from phi.interop.autograd import without_functorch
from phi.patching.internals import records_plainly
from phi.patching.layers.norm import unseen_call
from phi.registry.run import run

Tensor = torch.Tensor
_AFTER_AN_ADD = {False: "phi::add_rms_norm", True: "phi::dropout_add_layer_norm"}  # by whether the norm is centred


def add_and_norm(module: Any, x: Any, residual: Any) -> tuple[Any, Any]:
    """`module(x + residual)`, and that sum."""
    if type(x) is type(residual) is Tensor and not (x.is_nested or residual.is_nested):
        are_alike = x.shape == residual.shape and x.device == residual.device
        if are_alike and x.is_floating_point() and residual.is_floating_point() and residual.is_contiguous():
            call = unseen_call(module, x, torch.promote_types(x.dtype, residual.dtype))
            if call is not None:
                out, total = run(_AFTER_AN_ADD[call.is_centred], x, residual, *call.tensors, **call.options)
                return out, total
    total = x + residual
    return module(total), total


def norm_and_fork(module: Any, x: Any) -> tuple[Any, Any]:
    """`module(x)`, and a view of `x` whose gradient is added to the norm's while that is computed."""
    if records_plainly(x) and (call := unseen_call(module, x, x.dtype)) is not None:
        return _fork((call.is_centred, call.options), x, *call.tensors)  # type: ignore[no-any-return]
    return module(x), x


class _NormAndFork(torch.autograd.Function):
    """To the backward pass `x` is a sum that was saved, which has one gradient from the norm and one from elsewhere."""

    @staticmethod
    def forward(context: Any, call: tuple[bool, dict[str, Any]], x: Tensor, *tensors: Tensor | None) -> Any:
        context.call = call
        context.save_for_backward(x, *tensors)
        context.set_materialize_grads(False)
        return run("phi::layer_norm" if call[0] else "phi::rms_norm", x, *tensors, **call[1]), x

    @staticmethod
    def backward(context: Any, dout: Tensor | None, dtotal: Tensor | None) -> Any:
        (is_centred, options), (x, *tensors) = context.call, context.saved_tensors
        if dout is None:
            return None, dtotal, *[None] * len(tensors)
        wanted = tuple(compress(("dx", "dweight", "dbias"), context.needs_input_grad[1:]))
        op = f"{_AFTER_AN_ADD[is_centred]}_grad"
        terms = x.detach() if torch.is_grad_enabled() else x  # only their dims count
        found = run(op, terms, terms, *tensors, dout=dout, dtotal=dtotal, total=x, **options, outputs=wanted)
        return None, found.dx, *found[2 : 2 + len(tensors)]


_fork = without_functorch(_NormAndFork)
