"""`Adagrad`."""

from typing import Annotated

import torch

from phi import functor as fn
from phi.functor import Value
from phi.ops.parts.optimizer_math import with_decay
from phi.optim.define.decorator import optimizer
from phi.optim.define.markers import State
from phi.optim.options import Group
from phi.optim.rules.parts.options import Finite, NotNegative, Update, refuse_decay


def _is_lazy(group: Group) -> bool:
    refuse_decay(group)
    return True


@optimizer(like=torch.optim.Adagrad, sparse=_is_lazy, yields=True)
def Adagrad(
    param: Value,
    grad: Value,
    sum: Annotated[Value, State(start="initial_accumulator_value")],
    step: Value,
    *,
    lr: Value,
    lr_decay: NotNegative,
    weight_decay: Finite,
    initial_accumulator_value: NotNegative,
    eps: NotNegative,
) -> Update:
    """`torch.optim.Adagrad`, in one pass over the model."""
    grad = with_decay(grad, param, weight_decay)
    sum = sum + grad * grad
    return {"param": param - lr / (1 + (step - 1) * lr_decay) * (grad / (fn.sqrt(sum) + eps)), "sum": sum}
