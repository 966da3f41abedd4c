"""The private attributes of torch's modules and of transformers' models that a patch reads. Without one it raises."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import functional
from torch.nn.modules import module as _everyone
from torch.overrides import has_torch_function

from phi.core.torch_internals import forward_ad_may_be_on, func_transform_is_on
from phi.registry.plan.form import PLAIN_TYPES

_TORCHS_OWN = torch.nn.Linear.forward, functional.linear


def is_intercepted(module: torch.nn.Module) -> bool:
    """Whether a call of the module is more than its class's `forward`, so that someone sees what goes in or out."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or "forward" in module.__dict__
        or _everyone._global_forward_hooks
        or _everyone._global_forward_pre_hooks
        or _everyone._global_backward_hooks
        or _everyone._global_backward_pre_hooks
    )


def plain_weights(linears: Iterable[Any]) -> list[Any] | None:
    """Each one's weight and bias, if a call of each is just torch's product with those."""
    if (torch.nn.Linear.forward, functional.linear) != _TORCHS_OWN:
        return None
    found: list[Any] = []
    for linear in linears:
        if type(linear) is not torch.nn.Linear or is_intercepted(linear):
            return None
        weight, bias = linear._parameters.get("weight"), linear._parameters.get("bias", False)
        if type(weight) not in PLAIN_TYPES or not (bias is None or type(bias) in PLAIN_TYPES):
            return None
        found += weight, bias
    return found


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """By name. A module's own lookup takes a microsecond for each."""
    return module._modules


def has_own_loss_function(model: torch.nn.Module) -> bool:
    return hasattr(model, "_loss_function")


def is_in_a_custom_function() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` is running. It alone turns off both modes of autograd."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def leave_if_still_in(mode: Any) -> None:
    """An interrupt may keep a function mode from its exit."""
    if torch.overrides._get_current_function_mode() is mode:
        torch.overrides._pop_mode()


def is_plain_call(x: Any) -> bool:
    """Whether this is a plain batch of rows without gaps, which nothing but eager reverse mode may be following."""
    if type(x) not in PLAIN_TYPES or x.is_nested or x.is_sparse or has_torch_function((x,)) or _is_transformed():
        return False
    return bool(x.is_contiguous() and x.is_floating_point() and x.ndim > 1 and (x.is_cuda or x.is_cpu))


def records_plainly(x: Any) -> bool:
    """Whether eager reverse mode, and nothing else, will want the gradient of this plain tensor."""
    return type(x) in PLAIN_TYPES and x.requires_grad and torch.is_grad_enabled() and not _is_transformed()


def _is_transformed() -> bool:
    return torch.compiler.is_dynamo_compiling() or func_transform_is_on() or forward_ad_may_be_on()
