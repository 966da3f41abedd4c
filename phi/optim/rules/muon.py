"""`Muon`."""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from phi import functor as fn
from phi.core.errors import InvalidArgumentError
from phi.functor import Value
from phi.optim.define.decorator import optimizer
from phi.optim.define.markers import FirstMoment, Matrix
from phi.optim.define.rule import Rule
from phi.optim.options import Group, checked_switch
from phi.optim.rules.adam import AdamW
from phi.optim.rules.parts.newton_schulz import newton_schulz
from phi.optim.rules.parts.options import Finite, NotNegative, Update

_FOR_ADAMW = {"betas": (0.9, 0.999), "eps": 1e-8, "decoupled_weight_decay": True}


@optimizer(like=torch.optim.Muon, on_matrices=newton_schulz, yields=True)
def _Muon(
    param: Value,
    grad: Value,
    momentum_buffer: FirstMoment,
    matrix: Matrix,
    *,
    lr: Value,
    weight_decay: Finite,
    momentum: NotNegative,
    nesterov: bool,
    adjust_lr_fn: Literal["original", "match_rms_adamw", "spectral_unclamped"] | None,
) -> Update:
    """One step along the orthogonalised momentum of each matrix."""
    buffer = momentum_buffer + (1 - momentum) * (grad - momentum_buffer)
    direction = matrix(grad + momentum * (buffer - grad) if nesterov else buffer)
    if adjust_lr_fn == "match_rms_adamw":
        scale = 0.2 * fn.sqrt(fn.maximum(matrix.rows, matrix.columns))
    elif adjust_lr_fn == "spectral_unclamped":
        scale = fn.sqrt(matrix.rows / matrix.columns)
    else:
        scale = fn.sqrt(fn.maximum(matrix.rows / matrix.columns, 1))
    return {"param": param * (1 - lr * weight_decay) - lr * scale * direction, "momentum_buffer": buffer}


class Muon(_Muon):  # type: ignore[misc,valid-type]
    """`torch.optim.Muon`, extended to take a whole model. Matrices of one shape are orthogonalised together.

    - A 3-D parameter is treated as a stack of matrices.
    - A parameter with more dimensions is treated as one matrix of shape (out, rest).
    - A group with `use_muon=False` is updated by AdamW. It has AdamW's `betas` and `eps`, unless it names its own.
    - The constructor takes `adjust_lr_fn="spectral_unclamped"` if the installed torch's does. A group always may.
    """

    _phi_choosing = ("use_muon",)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and "use_muon" in param_group:
            param_group["use_muon"] = checked_switch("use_muon", param_group["use_muon"])
            param_group.update({} if param_group["use_muon"] else _FOR_ADAMW | param_group)
        super().add_param_group(param_group)
        for param in param_group["params"] if param_group.get("use_muon", True) else ():
            if param.ndim < 2:
                self.param_groups.pop()
                raise InvalidArgumentError(
                    f"Muon only supports 2D parameters and higher, but one has size {param.size()}. Put it in a group "
                    "with use_muon=False. If FSDP1 has flattened it, use FSDP2's fully_shard"
                )

    def _phi_rule_for(self, group: Mapping[str, Any]) -> Rule:
        rule: Rule = self._phi_rule if group.get("use_muon", True) else AdamW._phi_rule
        return rule
