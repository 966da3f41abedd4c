"""`SGD`."""

from typing import Annotated

import torch

from phi import functor as fn
from phi.functor import Value
from phi.ops.parts.optimizer_math import with_decay
from phi.optim.define.decorator import optimizer
from phi.optim.define.markers import FirstMoment, NoneIfZero, State
from phi.optim.options import Group
from phi.optim.rules.parts import Finite, Update, refuse_decay


def _is_lazy(group: Group) -> bool:
    """With momentum, a row goes on moving without a grad."""
    refuse_decay(group)
    return not group["momentum"]


@optimizer(like=torch.optim.SGD, sparse=_is_lazy, yields=True)
def SGD(
    param: Value,
    grad: Value,
    momentum_buffer: Annotated[FirstMoment, State(when="momentum")],
    step: Value,
    *,
    lr: Value,
    momentum: NoneIfZero,
    dampening: Finite,
    weight_decay: Finite,
    nesterov: bool,
) -> Update:
    """`torch.optim.SGD`, in one pass over the model."""
    grad = with_decay(grad, param, weight_decay)
    if momentum is None:
        return {"param": param - lr * grad}
    buffer = momentum * momentum_buffer + fn.where((step == 1) | (momentum == 0), 1, 1 - dampening) * grad
    return {"param": param - lr * (grad + momentum * buffer if nesterov else buffer), "momentum_buffer": buffer}
