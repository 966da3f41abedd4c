"""What the parameters of an optimizer's rule are annotated with."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Annotated

from phi.functor import Value


class Mark(Enum):
    FIRST_MOMENT = "phi.FirstMoment"
    SECOND_MOMENT = "phi.SecondMoment"
    NONE_IF_ZERO = "phi.NoneIfZero"


FirstMoment = Annotated[Value, Mark.FIRST_MOMENT]
"""Marks state that is a running mean or sum of grads, and may be stored in 8 bits."""
SecondMoment = Annotated[Value, Mark.SECOND_MOMENT]
"""Marks state that is a running mean of squares, and may be stored in 8 bits."""
NoneIfZero = Annotated[Value | None, Mark.NONE_IF_ZERO]
"""Marks a float option that reaches the rule as None where it is 0, so that the rule may branch on that."""


@dataclass(frozen=True, kw_only=True)
class State:
    """Says more about a rule's state, as in `peak: Annotated[Value, phi.State(when="amsgrad")]`. It also works alone.

    - `when`: the state exists only where this option is true, or not 0. Elsewhere it is None.
    - `start`: its first value, as a number or as an option's name.
    - `per_tensor`: it is one number for each parameter, in float32 or wider.
    - `exact_when`: a moment is not stored in 8 bits where this option is true.
    """

    when: str | None = None
    start: float | str = 0.0
    per_tensor: bool = False
    exact_when: str | None = None


class Matrix:
    """A rule's `matrix` parameter. `matrix(value)` passes a value through the decorator's `on_matrices`."""

    rows: Value
    columns: Value

    def __init__(self, rows: Value, columns: Value, hand_through: Callable[[Value], Value]) -> None:
        self.rows, self.columns, self._hand_through = rows, columns, hand_through

    def __call__(self, value: Value) -> Value:
        return self._hand_through(value)
