"""How far a step has come with its writes, so that one that was stopped among them does not pass for whole."""

import warnings
from collections.abc import Sequence

import torch

from phi.registry.define.source import caller


class Progress:
    """A step sets `written` before its first write, and clears it after its last. No handler has to run for that."""

    def __init__(self) -> None:
        self.written: list[Sequence[torch.Tensor]] | None = None  # the params of each call that has returned

    def report(self, optimizer: torch.optim.Optimizer, frames_between: int = 0) -> None:
        """Once for each step that was stopped."""
        written, self.written = self.written, None
        if written is not None:
            warnings.warn(
                f"{type(optimizer).__name__}: the last step was stopped partway, so some params may have taken it and "
                "others not. If it was interrupted, resume from an earlier checkpoint",
                stacklevel=caller()[1] + frames_between,
            )
