"""The CPU kernels."""

from phi.kernels.cpu import optimizers

__all__ = ["optimizers"]
