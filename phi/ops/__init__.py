"""The built-in ops, each with its signature, math and kernels in one file. Importing this registers them."""

from phi.ops import (
    adam,
    add,
    copies,
    dropout,
    layers,
    linear_cross_entropy,
    merged_adam,
    merged_norm,
    merged_radam,
    multiply,
    radam,
    scale,
    subtract,
    sum,
    transforms,
)
from phi.registry.define.table import keep_as_built_in

__all__ = [
    "adam",
    "add",
    "copies",
    "dropout",
    "layers",
    "linear_cross_entropy",
    "merged_adam",
    "merged_norm",
    "merged_radam",
    "multiply",
    "radam",
    "scale",
    "subtract",
    "sum",
    "transforms",
]


keep_as_built_in()
