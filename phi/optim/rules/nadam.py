"""`NAdam`."""

from typing import Annotated

import torch

from phi import functor as fn
from phi.functor import Value
from phi.ops.parts.optimizer_math import moving_averages, with_decay
from phi.optim.define.decorator import optimizer
from phi.optim.define.markers import FirstMoment, SecondMoment, State
from phi.optim.rules.parts.options import Beta, Finite, NotNegative, Update


@optimizer(like=torch.optim.NAdam, yields=True)
def NAdam(
    param: Value,
    grad: Value,
    mu_product: Annotated[Value, State(start=1, per_tensor=True)],
    exp_avg: FirstMoment,
    exp_avg_sq: SecondMoment,
    step: Value,
    *,
    lr: Value,
    betas: tuple[Beta, Beta],
    eps: NotNegative,
    weight_decay: Finite,
    momentum_decay: NotNegative,
    decoupled_weight_decay: bool,
) -> Update:
    """`torch.optim.NAdam`, in one pass over the model."""
    if decoupled_weight_decay:
        param = param * (1 - lr * weight_decay)
    else:
        grad = with_decay(grad, param, weight_decay)
    exp_avg, exp_avg_sq = moving_averages(grad, exp_avg, exp_avg_sq, *betas)
    mu, next_mu = (betas[0] * (1 - 0.5 * 0.96 ** (count * momentum_decay)) for count in (step, step + 1))
    mu_product = fn.round_to(mu_product * fn.round_to(mu, "float32"), "float32")  # in which torch keeps it
    blend = lr * (1 - mu) / (1 - mu_product) * grad + lr * next_mu / (1 - mu_product * next_mu) * exp_avg
    param = param - blend / (fn.sqrt(exp_avg_sq) * fn.rsqrt(1 - betas[1] ** step) + eps)
    return {"param": param, "mu_product": mu_product, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
