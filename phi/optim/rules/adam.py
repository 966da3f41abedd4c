"""`Adam` and `AdamW`."""

from typing import Annotated, Any

import torch

from phi import functor as fn
from phi.core.dtype import DataType
from phi.functor import Value
from phi.ops.adam import adam_update
from phi.ops.merged.adam import merged_adam, merged_adamw
from phi.ops.parts.optimizer_math import with_decay
from phi.optim.define.decorator import optimizer, signature_of, taking
from phi.optim.define.markers import FirstMoment, SecondMoment, State
from phi.optim.rules.parts.options import Beta, Finite, NotNegative, Update
from phi.optim.rules.parts.paddle_ops import paddle_ops


@optimizer(like=torch.optim.Adam, sparse=True, op=paddle_ops(merged_adam, merged_adamw))
def Adam(
    param: Value,
    grad: Value,
    exp_avg: FirstMoment,
    exp_avg_sq: SecondMoment,
    max_exp_avg_sq: Annotated[Value | None, State(when="amsgrad")],
    step: Value,
    *,
    lr: NotNegative,
    betas: tuple[Beta, Beta],
    eps: NotNegative,
    weight_decay: Finite,
    amsgrad: bool,
    decoupled_weight_decay: bool,
    compatible: bool,
) -> Update:
    """`torch.optim.Adam`, in one pass over the model. `foreach` and `fused` change nothing.

    Every optimizer in `phi.optim` adds these options to torch's:

    - `max_grad_norm` clips the norm of all gradients inside the step. The norm before clipping is left in `grad_norm`.
    - `skip_nonfinite` skips a step whose gradient norm is inf or NaN.
    - `norm_group` is the process group over which the norm is summed. Pass False if all ranks hold the same parameters.
    - `master_weights=True` keeps a float32 copy of each float16 or bfloat16 parameter. "compact" keeps only 8 more bits
      for each bfloat16 element.
    - `moment_dtype` stores the moments as float32, bfloat16 or int8.
    - `stochastic_rounding` rounds bfloat16 parameters and moments up or down at random, so that small updates add up.
    - `offload` keeps the state of GPU parameters in host memory.

    `Adam` and `AdamW` also take `lazy_mode`. With it, a sparse gradient updates only the rows that it lists.
    """
    grad = grad if decoupled_weight_decay else with_decay(grad, param, weight_decay, exact=compatible)
    tensors = param, grad, exp_avg, exp_avg_sq, max_exp_avg_sq
    powers = fn.exp(step * fn.log(betas[0])), fn.exp(step * fn.log(betas[1]))
    decay = weight_decay if decoupled_weight_decay else None
    param, exp_avg, exp_avg_sq, peak = adam_update(*tensors, lr, decay, *betas, eps, *powers, step, compatible)
    if max_exp_avg_sq is not None and max_exp_avg_sq.stored_as is DataType.BFLOAT16:
        peak = fn.round_to(peak, max_exp_avg_sq)  # at random, a maximum would creep up
    return {"param": param, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq, "max_exp_avg_sq": peak}


class AdamW(Adam, torch.optim.AdamW):  # type: ignore[misc,valid-type]
    """`torch.optim.AdamW`, in one pass over the model. `phi.optim.Adam` describes the options that phi adds."""

    def _phi_set_up(self, params: Any, given: dict[str, Any]) -> None:
        super().__init__(params, **given, decoupled_weight_decay=True)  # type: ignore[call-arg]

    __init__ = taking(signature_of(Adam._phi_rule, torch.optim.AdamW), "AdamW", _phi_set_up)
