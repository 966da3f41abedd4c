"""Several plain `Linear`s of one input, as one node of autograd.

torch makes four nodes for each, and then adds up their gradients of the input. Here the products themselves do that.
"""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import has_torch_function

from phi.core.torch_internals import autocast_is_on
from phi.patching.internals import is_intercepted, records_plainly, without_functorch
from phi.registry.plan.form import PLAIN_TYPES

Tensor, Linear = torch.Tensor, torch.nn.Linear
_TORCHS_OWN = Linear.forward, functional.linear


def project(x: Any, *linears: Any) -> tuple[Tensor, ...] | None:
    """None, with nothing done, unless it saves work and nobody can tell that the modules are not called."""
    if not records_plainly(x) or autocast_is_on() or x.is_nested or not x.is_contiguous() or not x.is_floating_point():
        return None
    tensors = [x]
    for linear in linears:
        if type(linear) is not Linear or is_intercepted(linear):
            return None
        weight, bias = linear.weight, linear.bias
        if type(weight) not in PLAIN_TYPES or weight.is_sparse or (bias is not None and type(bias) not in PLAIN_TYPES):
            return None
        tensors += weight, bias
    if (Linear.forward, functional.linear) != _TORCHS_OWN or has_torch_function((x,)):
        return None
    return _apply(*tensors)  # type: ignore[no-any-return]


class _Projections(torch.autograd.Function):
    """It takes the input, and then each weight with its bias."""

    @staticmethod
    def forward(context: Any, x: Tensor, *tensors: Any) -> Any:
        weights = tensors[::2]
        context.save_for_backward(x if any(context.needs_input_grad[1::2]) else None, *weights)
        context.set_materialize_grads(False)
        # With a bias the result is a view, which nobody could change in place.
        return tuple(
            functional.linear(x, weight) if bias is None else functional.linear(x, weight, bias).detach()
            for weight, bias in zip(weights, tensors[1::2])  # noqa: B905  (strict= costs time)
        )

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        (x, *weights), needs, dx, found = context.saved_tensors, context.needs_input_grad, None, []
        rows = None if x is None else x.flatten(0, -2) if x.ndim > 1 else x[None]
        add_product = Tensor.addmm if autocast_is_on() else Tensor.addmm_  # autocast skips ops in place
        for at, (weight, dout) in enumerate(zip(weights, gradients)):  # noqa: B905
            if dout is None:
                found += None, None
                continue
            outputs, features = weight.shape
            dims, dout = dout.shape[:-1], dout.reshape(-1, outputs)
            dx = dout.mm(weight) if dx is None else add_product(dx, dout, weight)
            found += dout.t().mm(rows) if needs[2 * at + 1] else None, dout.sum(0) if needs[2 * at + 2] else None
        return None if dx is None else dx.view(*dims, features), *found


_apply = without_functorch(_Projections)
