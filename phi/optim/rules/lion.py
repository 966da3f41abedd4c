"""`Lion`, after Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023)."""

from phi import functor as fn
from phi.functor import Value
from phi.optim.define.decorator import optimizer
from phi.optim.define.markers import FirstMoment
from phi.optim.rules.parts.options import Beta, NotNegative, Update


@optimizer(yields=True)
def Lion(
    param: Value,
    grad: Value,
    exp_avg: FirstMoment,
    *,
    lr: NotNegative = 1e-4,
    betas: tuple[Beta, Beta] = (0.9, 0.99),
    weight_decay: NotNegative = 0.0,
) -> Update:
    """Lion (Chen et al., 2023): a step along the sign of a blend of the gradient and its running mean.

    The weight decay is decoupled, as in AdamW.
    """
    beta1, beta2 = betas
    blend = beta1 * exp_avg + (1 - beta1) * grad
    direction = fn.where(blend != blend, blend, fn.sign(blend))  # or a NaN would stop the param unseen
    return {"param": param * (1 - lr * weight_decay) - lr * direction, "exp_avg": beta2 * exp_avg + (1 - beta2) * grad}
