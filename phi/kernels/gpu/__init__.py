"""The dense GPU kernels. Triton is imported at the first launch."""

from phi.kernels.gpu import optimizers

__all__ = ["optimizers"]
