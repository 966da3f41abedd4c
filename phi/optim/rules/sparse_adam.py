"""`SparseAdam`."""

from typing import Any

import torch

from phi import functor as fn
from phi.functor import Value
from phi.ops.parts.optimizer_math import moving_averages
from phi.optim.define.decorator import optimizer
from phi.optim.define.markers import FirstMoment, SecondMoment
from phi.optim.rules.parts.options import Beta, NotNegative, Update


@optimizer(like=torch.optim.SparseAdam, sparse="only", op="merged_sparse_adam", yields=True)
def _SparseAdam(
    param: Value,
    grad: Value,
    exp_avg: FirstMoment,
    exp_avg_sq: SecondMoment,
    step: Value,
    *,
    lr: Value,
    betas: tuple[Beta, Beta],
    eps: NotNegative,
) -> Update:
    """One Adam step with `eps` outside the bias correction, as `torch.optim.SparseAdam` takes it."""
    exp_avg, exp_avg_sq = moving_averages(grad, exp_avg, exp_avg_sq, *betas)
    size = lr * fn.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step)
    param = param - size * (exp_avg / (fn.sqrt(exp_avg_sq) + eps))
    return {"param": param, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}


class SparseAdam(_SparseAdam):  # type: ignore[misc,valid-type]
    """`torch.optim.SparseAdam`. A step sorts the gradient's indices, and makes one pass over their rows."""

    def state_dict(self) -> dict[str, Any]:
        """With each count as an int, as torch's has it."""
        checkpoint: dict[str, Any] = super().state_dict()
        states = checkpoint["state"].items()
        return checkpoint | {"state": {key: x | {"step": int(x["step"])} if "step" in x else x for key, x in states}}
