"""`Adadelta`."""

import torch

from phi import functor as fn
from phi.functor import Value
from phi.ops.parts.optimizer_math import with_decay
from phi.optim.define.decorator import optimizer
from phi.optim.define.markers import SecondMoment
from phi.optim.rules.parts.options import Finite, NotNegative, Update


@optimizer(like=torch.optim.Adadelta, yields=True)
def Adadelta(
    param: Value,
    grad: Value,
    square_avg: SecondMoment,
    acc_delta: SecondMoment,
    *,
    lr: Value,
    rho: NotNegative,
    eps: NotNegative,
    weight_decay: Finite,
) -> Update:
    """`torch.optim.Adadelta`, in one pass over the model."""
    grad = with_decay(grad, param, weight_decay)
    square_avg = rho * square_avg + (1 - rho) * grad * grad
    delta = fn.sqrt((acc_delta + eps) / (square_avg + eps)) * grad
    acc_delta = rho * acc_delta + (1 - rho) * delta * delta
    return {"param": param - lr * delta, "square_avg": square_avg, "acc_delta": acc_delta}
