"""The private methods of transformers' `Trainer` that `phi.patch_trainer` replaces."""

from collections.abc import Callable
from typing import Any


def replace_trainers_clipping(trainer: Any, before_each_step: Callable[[], None]) -> bool:
    """False if its methods that clip and take the norm are missing, or are not transformers' own. They then stay."""
    methods = (getattr(trainer, name, None) for name in ("_clip_grad_norm", "_get_grad_norm"))
    if any(getattr(method, "__module__", None) != "transformers.trainer" for method in methods):
        return False
    trainer._clip_grad_norm = lambda *_, **__: None
    trainer._get_grad_norm = lambda *_, **__: before_each_step()
    return True
