"""What each op means: its signature, shape inference and functor. Importing a module registers its ops."""

from phi.ops import adam, binary, copies, dropout, radam, scale, sum

__all__ = ["OPTIMIZERS", "adam", "binary", "copies", "dropout", "radam", "scale", "sum"]

OPTIMIZERS = {"adam": adam.adam_step, "adamw": adam.adam_step, "radam": radam.radam_step}
