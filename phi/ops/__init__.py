"""The built-in ops, each with its signature, math and kernels in one file. Importing this registers them."""

from phi.ops import (  # noqa: F401
    adam,
    add,
    copies,
    dropout,
    layers,
    linear_cross_entropy,
    merged,
    multiply,
    radam,
    scale,
    subtract,
    sum,
    transforms,
)
