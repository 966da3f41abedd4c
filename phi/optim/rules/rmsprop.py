"""`RMSprop`."""

from typing import Annotated

import torch
from pydantic import Field

from phi import functor as fn
from phi.functor import Value
from phi.ops.parts.optimizer_math import with_decay
from phi.optim.define.decorator import optimizer
from phi.optim.define.markers import FirstMoment, NoneIfZero, SecondMoment, State
from phi.optim.rules.parts.options import Finite, NotNegative, Update


@optimizer(like=torch.optim.RMSprop, yields=True)
def RMSprop(
    param: Value,
    grad: Value,
    square_avg: Annotated[SecondMoment, State(exact_when="centered")],  # or the variance could fall below 0
    momentum_buffer: Annotated[FirstMoment, State(when="momentum")],
    grad_avg: Annotated[Value, State(when="centered")],
    step: Value,
    *,
    lr: Value,
    alpha: NotNegative,
    eps: NotNegative,
    weight_decay: Finite,
    momentum: Annotated[NoneIfZero, Field(ge=0)],
    centered: bool,
) -> Update:
    """`torch.optim.RMSprop`, in one pass over the model."""
    grad = with_decay(grad, param, weight_decay)
    variance = square_avg = alpha * square_avg + (1 - alpha) * grad * grad
    if centered:
        grad_avg = grad_avg + (1 - alpha) * (grad - grad_avg)
        variance = square_avg - grad_avg * grad_avg
    update = grad / (fn.sqrt(variance) + eps)
    if momentum is not None:
        update = momentum * momentum_buffer + update
    return {"param": param - lr * update, "square_avg": square_avg, "momentum_buffer": update, "grad_avg": grad_avg}
