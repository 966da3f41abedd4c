"""Wrap a single-tensor op's update as the functor of its merged op, which sees one item of each list."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from phi import functor as fn
from phi.core.dtype import DataType
from phi.functor import Value
from phi.kernels.lowering.buckets import DRAW_OFFSET

_NORM_EPSILON = 1e-6  # as in clip_grad_norm_
_SHIFT = 2.0**-64


class Item(NamedTuple):
    """What an update is given: the grad is unscaled and clipped, and `t` counts this step."""

    p: Value
    grad: Value
    lr: Value
    decay: Value | None
    moment1: Value
    moment2: Value
    peak: Value | None
    beta1: Value
    beta2: Value
    epsilon: Value
    t: Value
    compatible: bool

    def power_of(self, beta: Value) -> Value:
        return fn.exp(self.t * fn.log(beta))


Update = Callable[[Item], tuple[Value, ...]]
"""Returns the new param, the two moments, and for amsgrad the maximum."""


def merged(update: Update) -> fn.Functor:
    def merged_step(
        param: Value,
        grad: Value,
        learning_rate: Value,
        moment1: Value,
        moment2: Value,
        step: Value,
        master_param: Value | None,
        skip_update: Value | None,
        grad_scale: Value | None,
        max_grad_norm: Value | None,
        grad_norm: Value | None,
        beta1_tensor: Value | None,
        beta2_tensor: Value | None,
        draws: Value,
        moment2_max: Value | None = None,
        *,
        beta1: Value,
        beta2: Value,
        epsilon: Value,
        coeff: Value,
        maximize: bool,
        multi_precision: bool,
        follow_param: bool,
        skip_nonfinite: bool,
        stochastic_rounding: bool,
        compatible: bool,
        amsgrad: bool = False,
        lr_ratio: Value | None = None,
        with_decay: bool = True,
        decoupled_weight_decay: bool = False,
    ) -> dict[str, Value | None]:
        """All three ops. Only `merged_adamw` has `lr_ratio`, and its decay is always decoupled."""
        p = param
        if multi_precision and master_param is not None:
            p = fn.where(_rounds_to(master_param, param), master_param, param) if follow_param else master_param
        g = _unscaled_and_clipped(grad, grad_scale, grad_norm, max_grad_norm, compatible)
        g = -g if maximize else g
        decoupled = decoupled_weight_decay or lr_ratio is not None
        if not decoupled:
            g = fn.where(fn.narrow(coeff) != 0, (fn.fma if compatible else fn.multiply_add)(p, coeff, g), g)
        lr = learning_rate if lr_ratio is None else learning_rate * lr_ratio
        decay, peak, t = coeff if decoupled and with_decay else None, moment2_max if amsgrad else None, step + 1
        betas = beta1 if beta1_tensor is None else beta1_tensor, beta2 if beta2_tensor is None else beta2_tensor
        p, m, v, *u = update(Item(p, g, lr, decay, moment1, moment2, peak, *betas, epsilon, t, compatible))

        new: dict[str, Any] = {"param": p, "moment1": m, "moment2": v, "step": t}
        if amsgrad:
            new["moment2_max"] = u[0]
        if multi_precision:
            new["master_param"] = p
        old = {"param": param, "moment1": moment1, "moment2": moment2, "step": step}
        state: dict[str, Any] = {**old, "moment2_max": moment2_max, "master_param": master_param}
        # A second moment changes by less than its last place too, and would stand still.
        candidates = ("moment1", "moment2") if multi_precision else ("param", "moment1", "moment2")
        can_draw = stochastic_rounding and p.instruction.dtype is DataType.FLOAT32
        drawn = [name for name in candidates if can_draw and state[name].stored_as is DataType.BFLOAT16]
        new |= {name: fn.round_stochastically(new[name], draws) for name in drawn}
        skip = _skip(skip_update, grad_norm if skip_nonfinite else None)
        for name, value in new.items():
            state[name] = value if skip is None else fn.where(skip, state[name], value)
        return {**{f"{name}_out": value for name, value in state.items()}, DRAW_OFFSET: t if drawn else None}

    return fn.Functor(merged_step, scalars=("step", "step_out", DRAW_OFFSET))


def _rounds_to(master: Value, param: Value) -> Value:
    """If it does not, something else has written the param.

    Scaled by the ratio of their precisions, a gap vanishes in the master's type just when it does in the param's.
    """
    wide, narrow = (torch.finfo(each.stored_as.torch_dtype) for each in (master, param))
    gap = master - param
    return (param + gap * (wide.eps / narrow.eps) == param) | (abs(gap) <= narrow.smallest_normal * narrow.eps / 2)


def _unscaled_and_clipped(
    grad: Value, scale: Value | None, norm: Value | None, max_norm: Value | None, compatible: bool
) -> Value:
    if scale is not None:
        grad = fn.divide_rounded(grad, scale) if compatible else grad * (1 / scale)
    if max_norm is None or norm is None:
        return grad
    factor = fn.minimum(max_norm / ((norm if scale is None else norm / scale) + _NORM_EPSILON), 1)
    shift = fn.where(factor < _SHIFT, _SHIFT, 1)  # exact, and it keeps a tiny factor from vanishing in float32
    return grad * shift * (factor / shift)


def _skip(asked: Value | None, norm: Value | None) -> Value | None:
    if asked is not None and asked.stored_as is not DataType.BOOL:
        asked = asked != 0
    if norm is None:
        return asked
    broken = norm - norm != 0
    return broken if asked is None else asked | broken
