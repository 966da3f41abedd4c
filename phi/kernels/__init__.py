"""The built-in kernels. Importing this registers them, and compiles nothing."""

from phi.kernels import cpu, gpu, strided

__all__ = ["cpu", "gpu", "strided"]
