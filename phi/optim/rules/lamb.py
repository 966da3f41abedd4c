"""`Lamb`, after You et al., "Large Batch Optimization for Deep Learning" (2020)."""

from phi import functor as fn
from phi.functor import Value
from phi.optim.define.decorator import optimizer
from phi.optim.define.markers import FirstMoment, SecondMoment
from phi.optim.rules.parts.options import Beta, NotNegative, Update


@optimizer(yields=True)
def Lamb(
    param: Value,
    grad: Value,
    exp_avg: FirstMoment,
    exp_avg_sq: SecondMoment,
    step: Value,
    *,
    lr: NotNegative = 1e-3,
    betas: tuple[Beta, Beta] = (0.9, 0.999),
    eps: NotNegative = 1e-6,
    weight_decay: NotNegative = 0.01,
) -> Update:
    """LAMB (You et al., 2020): AdamW's update, scaled to have the norm of its parameter.

    The update includes the weight decay. It is not scaled if either norm is 0. A step takes two passes over the model.
    """
    beta1, beta2 = betas
    exp_avg, exp_avg_sq = beta1 * exp_avg + (1 - beta1) * grad, beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    root = fn.sqrt(exp_avg_sq) * fn.rsqrt(1 - beta2**step) + eps
    update = exp_avg * (1 / (1 - beta1**step)) / root + weight_decay * param
    of_param, of_update = fn.sum(param * param), fn.sum(update * update)
    trust = fn.where((of_param == 0) | (of_update == 0), 1, fn.sqrt(of_param / of_update))
    return {"param": param - lr * trust * update, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
