"""The private form of a functor: its graph, its primitives, its gradient and its passes."""

from phi.compiler import primitives as primitives  # fills the table that a value's operators use
