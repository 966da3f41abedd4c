"""The private attributes of torch's modules and of transformers' models that a patch reads."""

import torch
from torch.nn.modules import module as _everyone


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


def has_own_loss_function(model: torch.nn.Module) -> bool:
    return hasattr(model, "_loss_function")


def is_in_a_custom_function() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` is running. It alone turns off both modes of autograd."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
