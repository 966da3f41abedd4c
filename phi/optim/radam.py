"""`RAdam`."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from phi.core.dtype import DataTypeLike
from phi.optim.base import MergedOptimizer
from phi.optim.options import Group
from phi.optim.ranks import NormGroup


class RAdam(MergedOptimizer, torch.optim.RAdam):
    """`torch.optim.RAdam`, in one pass over the model. The further options are those of `phi.optim.Adam`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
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
            *(params, lr, betas, eps, weight_decay, decoupled_weight_decay),
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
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
        return "merged_radam_", {"decoupled_weight_decay": bool(group["decoupled_weight_decay"])}
