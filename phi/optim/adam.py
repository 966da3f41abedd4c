"""`Adam` and `AdamW`."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from phi.core.dtype import DataTypeLike
from phi.optim.base import MergedOptimizer
from phi.optim.options import Group
from phi.optim.ranks import NormGroup

Scalar = float | torch.Tensor


class Adam(MergedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam`, in one pass over the model. `foreach` and `fused` change nothing.

    `max_grad_norm` clips the norm of all grads inside the step, and leaves it in `grad_norm`. `skip_nonfinite` skips a
    step whose norm is inf or NaN. `master_weights` keeps float32 copies of half params, and `moment_dtype` stores the
    moments as float32 or bfloat16. `stochastic_rounding` is for bfloat16 params without such a copy, and for
    bfloat16 moments. `norm_group` is the process group over which params that are plain shards sum their norm.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        master_weights: bool = False,
        moment_dtype: DataTypeLike | None = None,
        stochastic_rounding: bool = False,
        norm_group: NormGroup = None,
    ) -> None:
        torch.optim.Adam.__init__(
            self,
            *(params, lr, betas, eps, weight_decay, amsgrad),
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        self._take_options(
            max_grad_norm,
            skip_nonfinite,
            norm_group,
            master_weights=master_weights,
            moment_dtype=moment_dtype,
            stochastic_rounding=stochastic_rounding,
        )

    def _op_for(self, group: Group) -> tuple[str, dict[str, Any]]:
        op = "merged_adamw_" if group["decoupled_weight_decay"] else "merged_adam_"
        return op, {"amsgrad": bool(group["amsgrad"])}


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, in one pass over the model. The further options are those of `phi.optim.Adam`."""

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        master_weights: bool = False,
        moment_dtype: DataTypeLike | None = None,
        stochastic_rounding: bool = False,
        norm_group: NormGroup = None,
    ) -> None:
        super().__init__(
            *(params, lr, betas, eps, weight_decay, amsgrad),
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            max_grad_norm=max_grad_norm,
            skip_nonfinite=skip_nonfinite,
            norm_group=norm_group,
            master_weights=master_weights,
            moment_dtype=moment_dtype,
            stochastic_rounding=stochastic_rounding,
        )
