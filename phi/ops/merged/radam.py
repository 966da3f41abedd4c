"""`merged_radam`: a whole model's tensors in one call.

The math and the kernels come of the rule in `optim/rules/radam.py`.
"""

from phi.core.meta import TensorMeta
from phi.ops.merged.adam import merged_adam
from phi.ops.parts.merged_schema import Decay, GradScale, Norm, Seeds, Tensors
from phi.ops.parts.optimizer_schema import Beta, NotNegative, Power, Rate
from phi.registry.define.op import Inferred
from phi.registry.define.table import register_op

_RADAM = {f"{name}_out": name for name in ("param", "moment1", "moment2", "step", "master_param")}


@register_op("merged_radam", outputs=(*_RADAM, "grad_norm_out"), inplace=_RADAM, grad=False, yields=True)
def merged_radam(
    param: Tensors,
    grad: Tensors,
    learning_rate: Rate,
    moment1: Tensors,
    moment2: Tensors,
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
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    multi_precision: bool = False,
    follow_param: bool = False,
    skip_nonfinite: bool = False,
    stochastic_rounding: bool = False,
    seeds: Seeds = None,
) -> tuple[Inferred, ...]:
    """One step of rectified Adam on lists of tensors, with either kind of weight decay."""
    lists = param, grad, learning_rate, moment1, moment2, None, step, master_param
    scalars = skip_update, grad_scale, max_grad_norm, grad_norm, beta1_tensor, beta2_tensor
    outputs = merged_adam(*lists, *scalars, multi_precision=multi_precision, skip_nonfinite=skip_nonfinite, seeds=seeds)
    return *outputs[:3], *outputs[4:]
