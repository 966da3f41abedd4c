"""Carry out a plan's transforms. Nothing else in the registry copies a tensor."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from phi.core.memory.allocation import allocate
from phi.core.memory.foreign import Foreign
from phi.registry.plan.route import Copy

CopyHook = Callable[[torch.Tensor, torch.Tensor], object]

_hook: CopyHook = torch.Tensor.copy_


def set_copy_hook(hook: CopyHook) -> CopyHook:
    """Install the `copy(dst, src)` behind every transform, and return the one it replaces. It must not dispatch."""
    global _hook
    previous, _hook = _hook, hook
    return previous


def run_copies(copies: Iterable[Copy], tensors: list[Any]) -> None:
    """A target that is still None in `tensors` is allocated first."""
    for transform, source_position, target_position in copies:
        if tensors[target_position] is None:
            tensors[target_position] = allocate(transform.target)
        source, target = tensors[source_position], tensors[target_position]
        if isinstance(source, Foreign):
            source.copy_to(target)
        elif isinstance(target, Foreign):
            target.copy_from(source)
        elif target.is_inference():
            with torch.inference_mode():  # or torch would refuse, after other targets are already written
                _hook(target, source)
        else:
            _hook(target, source)
