"""`RAdam`."""

import torch

from phi import functor as fn
from phi.functor import Value
from phi.ops.merged.radam import merged_radam
from phi.ops.parts.optimizer_math import with_decay
from phi.ops.radam import radam_update
from phi.optim.define.decorator import optimizer
from phi.optim.define.markers import FirstMoment, SecondMoment
from phi.optim.rules.parts.options import Beta, Finite, NotNegative, Update
from phi.optim.rules.parts.paddle_ops import paddle_ops


@optimizer(like=torch.optim.RAdam, op=paddle_ops(merged_radam, merged_radam))
def RAdam(
    param: Value,
    grad: Value,
    exp_avg: FirstMoment,
    exp_avg_sq: SecondMoment,
    step: Value,
    *,
    lr: NotNegative,
    betas: tuple[Beta, Beta],
    eps: NotNegative,
    weight_decay: Finite,
    decoupled_weight_decay: bool,
    compatible: bool,
) -> Update:
    """`torch.optim.RAdam`, in one pass over the model."""
    grad = grad if decoupled_weight_decay else with_decay(grad, param, weight_decay, exact=compatible)
    powers = fn.exp(step * fn.log(betas[0])), fn.exp(step * fn.log(betas[1]))
    decay, rho = weight_decay if decoupled_weight_decay else None, step * powers[1] / (1 - powers[1])
    param, exp_avg, exp_avg_sq = radam_update(param, grad, exp_avg, exp_avg_sq, lr, decay, *betas, eps, *powers, rho)
    return {"param": param, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
