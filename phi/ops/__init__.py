"""What each op means: its signature, shape inference and functor. Importing a module registers its ops."""

from phi.ops import adam, radam

__all__ = ["adam", "radam"]
