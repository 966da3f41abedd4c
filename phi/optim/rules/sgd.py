"""`SGD`."""

from typing import Annotated, Any

import torch

from phi import functor as fn
from phi.functor import Value
from phi.ops.parts.optimizer_math import with_decay
from phi.optim.define.decorator import optimizer
from phi.optim.define.markers import FirstMoment, NoneIfZero, State
from phi.optim.options import Group
from phi.optim.rules.parts.options import Finite, Update, refuse_decay


def _is_lazy(group: Group) -> bool:
    """With momentum, a row goes on moving without a grad."""
    refuse_decay(group)
    return not group["momentum"]


@optimizer(like=torch.optim.SGD, sparse=_is_lazy, yields=True)
def _SGD(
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
    """One step of gradient descent, with or without momentum."""
    grad = with_decay(grad, param, weight_decay)
    if momentum is None:
        return {"param": param - lr * grad}
    buffer = momentum * momentum_buffer + fn.where((step == 1) | (momentum == 0), 1, 1 - dampening) * grad
    return {"param": param - lr * (grad + momentum * buffer if nesterov else buffer), "momentum_buffer": buffer}


class SGD(_SGD):  # type: ignore[misc,valid-type]
    """`torch.optim.SGD`, in one pass over the model."""

    def state_dict(self) -> dict[str, Any]:
        """Without the state of a param whose first step was skipped, since torch would dampen the next."""
        checkpoint: dict[str, Any] = super().state_dict()
        dampened = {key for group in checkpoint["param_groups"] if group["dampening"] for key in group["params"]}
        states = checkpoint["state"].items()
        return checkpoint | {"state": {key: x for key, x in states if key not in dampened or x.get("step", 1)}}
