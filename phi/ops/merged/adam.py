"""`merged_adam` and `merged_adamw`: a whole model's tensors in one call.

The math and the kernels come of the rule in `optim/rules/adam.py`.
"""

from phi.core.meta import TensorMeta
from phi.ops.merged.norm import norm_meta
from phi.ops.parts.merged_schema import Decay, GradScale, Norm, Seeds, Tensors, check_lists, check_scalars, check_skip
from phi.ops.parts.optimizer_schema import Beta, NotNegative, Power, Rate, check_needed
from phi.registry.define.op import UNCHANGED, Inferred
from phi.registry.define.table import register_op

_ADAM_STATE = ("param", "moment1", "moment2", "moment2_max", "step", "master_param")
_ADAM = {f"{name}_out": name for name in _ADAM_STATE}


@register_op("merged_adam", outputs=(*_ADAM, "grad_norm_out"), inplace=_ADAM, sparse="grad", grad=False, yields=True)
def merged_adam(
    param: Tensors,
    grad: Tensors,
    learning_rate: Rate,
    moment1: Tensors,
    moment2: Tensors,
    moment2_max: Tensors | None,
    step: Tensors,
    master_param: Tensors | None,
    skip_update: TensorMeta | None,
    grad_scale: GradScale | None,
    max_grad_norm: Norm | None,
    grad_norm: TensorMeta | None,
    beta1_tensor: Power | None,
    beta2_tensor: Power | None,
    *,
    beta1: Beta = 0.9,
    beta2: Beta = 0.999,
    epsilon: NotNegative = 1e-8,
    coeff: Decay = 0.0,
    amsgrad: bool = False,
    maximize: bool = False,
    multi_precision: bool = False,
    follow_param: bool = False,
    skip_nonfinite: bool = False,
    stochastic_rounding: bool = False,
    seeds: Seeds = None,
) -> tuple[Inferred, ...]:
    """One Adam step on lists of tensors, with weight decay added to the grads."""
    check_needed("amsgrad", amsgrad, "moment2_max", moment2_max)
    check_needed("multi_precision", multi_precision, "master_param", master_param)
    state = {"moment1": moment1, "moment2": moment2, "moment2_max": moment2_max, "master_param": master_param}
    check_lists({"param": param, "grad": grad, "step": step, **state}, seeds)
    check_scalars(learning_rate=learning_rate, grad_scale=grad_scale, max_grad_norm=max_grad_norm, grad_norm=grad_norm)
    check_scalars(beta1_tensor=beta1_tensor, beta2_tensor=beta2_tensor)
    check_skip(skip_update)
    takes_norm = grad_norm is None and (skip_nonfinite or max_grad_norm is not None)
    return (
        param,
        moment1,
        moment2,
        moment2_max if amsgrad else UNCHANGED,
        step,
        master_param if multi_precision else UNCHANGED,
        norm_meta(grad, param[0]) if takes_norm else None,
    )


@register_op("merged_adamw", outputs=(*_ADAM, "grad_norm_out"), inplace=_ADAM, sparse="grad", grad=False, yields=True)
def merged_adamw(
    param: Tensors,
    grad: Tensors,
    learning_rate: Rate,
    moment1: Tensors,
    moment2: Tensors,
    moment2_max: Tensors | None,
    step: Tensors,
    master_param: Tensors | None,
    skip_update: TensorMeta | None,
    grad_scale: GradScale | None,
    max_grad_norm: Norm | None,
    grad_norm: TensorMeta | None,
    beta1_tensor: Power | None,
    beta2_tensor: Power | None,
    *,
    beta1: Beta = 0.9,
    beta2: Beta = 0.999,
    epsilon: NotNegative = 1e-8,
    lr_ratio: NotNegative = 1.0,
    coeff: Decay = 0.01,
    with_decay: bool = True,
    amsgrad: bool = False,
    maximize: bool = False,
    multi_precision: bool = False,
    follow_param: bool = False,
    skip_nonfinite: bool = False,
    stochastic_rounding: bool = False,
    seeds: Seeds = None,
) -> tuple[Inferred, ...]:
    """One Adam step on lists of tensors, with decoupled weight decay."""
    lists = param, grad, learning_rate, moment1, moment2, moment2_max, step, master_param
    scalars = skip_update, grad_scale, max_grad_norm, grad_norm, beta1_tensor, beta2_tensor
    outputs: tuple[Inferred, ...] = merged_adam(
        *lists, *scalars, amsgrad=amsgrad, multi_precision=multi_precision, skip_nonfinite=skip_nonfinite, seeds=seeds
    )
    return outputs
