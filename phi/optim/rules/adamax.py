"""`Adamax`."""

import torch

from phi import functor as fn
from phi.functor import Value
from phi.ops.parts.optimizer_math import with_decay
from phi.optim.define.decorator import optimizer
from phi.optim.define.markers import FirstMoment
from phi.optim.rules.parts.options import Beta, Finite, NotNegative, Update


@optimizer(like=torch.optim.Adamax, yields=True)
def Adamax(
    param: Value,
    grad: Value,
    exp_avg: FirstMoment,
    exp_inf: Value,
    step: Value,
    *,
    lr: Value,
    betas: tuple[Beta, Beta],
    eps: NotNegative,
    weight_decay: Finite,
) -> Update:
    """`torch.optim.Adamax`, in one pass over the model."""
    (beta1, beta2), grad = betas, with_decay(grad, param, weight_decay)
    exp_avg = beta1 * exp_avg + (1 - beta1) * grad
    exp_inf = fn.maximum(beta2 * exp_inf, abs(grad) + eps)
    return {"param": param - lr / (1 - beta1**step) * (exp_avg / exp_inf), "exp_avg": exp_avg, "exp_inf": exp_inf}
