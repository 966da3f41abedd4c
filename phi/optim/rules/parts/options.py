"""The types and checks of options that several rules share."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from phi.core.errors import UnsupportedError
from phi.functor import Value
from phi.optim.options import Group

if TYPE_CHECKING:
    Float = Any  # an option has a float for its default, and is a `Value` in the rule
else:
    Float = float

Beta = Annotated[Float, Field(ge=0, lt=1, allow_inf_nan=False)]
NotNegative = Annotated[Float, Field(ge=0, allow_inf_nan=False)]
Finite = Annotated[Float, Field(allow_inf_nan=False)]  # a schedule may run past 0
Update = dict[str, Value | None]


def refuse_decay(group: Group) -> None:
    """For a sparse grad."""
    if group["weight_decay"] != 0:
        raise UnsupportedError("weight_decay option is not compatible with sparse gradients")
