"""`adam` and `adamw`."""

import math

from phi import functor as fn
from phi.core.dtype import DataType
from phi.core.meta import TensorMeta
from phi.functor import Value
from phi.kernels.define.inference import check_dtype
from phi.kernels.define.optimizers import register_optimizer
from phi.ops.parts.optimizer_math import keep_if_unmoved, moving_averages, step_number
from phi.ops.parts.optimizer_schema import (
    Beta,
    NotNegative,
    Power,
    Rate,
    check_needed,
    check_one_element,
    check_step,
    scalar_state_out,
)
from phi.registry.define.op import UNCHANGED, Inferred
from phi.registry.define.table import register_op

_STATE = ("param", "moment1", "moment2", "moment2_max", "beta1_pow", "beta2_pow", "master_param")
_INPLACE = {f"{name}_out": name for name in _STATE}


@register_op("adam", outputs=_INPLACE, inplace=_INPLACE, key="param", sparse="grad", grad=False)
def adam(
    param: TensorMeta,
    grad: TensorMeta,
    learning_rate: Rate,
    moment1: TensorMeta,
    moment2: TensorMeta,
    moment2_max: TensorMeta | None,
    beta1_pow: Power,
    beta2_pow: Power,
    master_param: TensorMeta | None,
    skip_update: TensorMeta | None,
    *,
    beta1: Beta = 0.9,
    beta2: Beta = 0.999,
    epsilon: NotNegative = 1e-8,
    lazy_mode: bool = False,
    min_row_size_to_use_multithread: int = 1000,
    multi_precision: bool = False,
    use_global_beta_pow: bool = False,
    amsgrad: bool = False,
) -> tuple[Inferred, ...]:
    """One Adam step on one tensor, without weight decay."""
    check_needed("amsgrad", amsgrad, "moment2_max", moment2_max)
    moments = {"moment1": moment1, "moment2": moment2, "moment2_max": moment2_max}
    check_step(param, grad, learning_rate, master_param, multi_precision, **moments)
    check_one_element(beta1_pow=beta1_pow, beta2_pow=beta2_pow, skip_update=skip_update)
    check_dtype("skip_update", skip_update, DataType.BOOL)
    return (
        param,
        moment1,
        moment2,
        moment2_max if amsgrad else UNCHANGED,
        _power_out("beta1_pow", beta1_pow, use_global_beta_pow),
        _power_out("beta2_pow", beta2_pow, use_global_beta_pow),
        master_param if multi_precision else UNCHANGED,
    )


@register_op("adamw", outputs=_INPLACE, inplace=_INPLACE, key="param", sparse="grad", grad=False)
def adamw(
    param: TensorMeta,
    grad: TensorMeta,
    learning_rate: Rate,
    moment1: TensorMeta,
    moment2: TensorMeta,
    moment2_max: TensorMeta | None,
    beta1_pow: Power,
    beta2_pow: Power,
    master_param: TensorMeta | None,
    skip_update: TensorMeta | None,
    *,
    beta1: Beta = 0.9,
    beta2: Beta = 0.999,
    epsilon: NotNegative = 1e-8,
    lr_ratio: NotNegative = 1.0,
    coeff: NotNegative = 0.01,
    with_decay: bool = True,
    lazy_mode: bool = False,
    min_row_size_to_use_multithread: int = 1000,
    multi_precision: bool = False,
    use_global_beta_pow: bool = False,
    amsgrad: bool = False,
) -> tuple[Inferred, ...]:
    """One Adam step on one tensor, with decoupled weight decay."""
    inputs = param, grad, learning_rate, moment1, moment2, moment2_max, beta1_pow, beta2_pow, master_param, skip_update
    outputs: tuple[Inferred, ...] = adam(
        *inputs, multi_precision=multi_precision, use_global_beta_pow=use_global_beta_pow, amsgrad=amsgrad
    )
    return outputs


def _power_out(name: str, power: TensorMeta, advanced_by_caller: bool) -> Inferred:
    out = scalar_state_out(name, power)
    return UNCHANGED if advanced_by_caller and out.dtype is power.dtype else out


@fn.functor(scalars=("learning_rate", "beta1_pow", "beta2_pow", "skip_update", "beta1_pow_out", "beta2_pow_out"))
def adam_step(
    param: Value,
    grad: Value,
    learning_rate: Value,
    moment1: Value,
    moment2: Value,
    moment2_max: Value | None,
    beta1_pow: Value,
    beta2_pow: Value,
    master_param: Value | None,
    skip_update: Value | None,
    *,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    multi_precision: bool,
    use_global_beta_pow: bool,
    amsgrad: bool,
    compatible: bool,
    lr_ratio: Value | None = None,
    coeff: Value | None = None,
    with_decay: bool = False,
) -> dict[str, Value | None]:
    """Both ops: `adam` has no `lr_ratio`, `coeff` or `with_decay`."""
    lr = learning_rate if lr_ratio is None else learning_rate * lr_ratio
    decay = coeff if with_decay else None
    peak = moment2_max if amsgrad else None
    p = master_param if multi_precision and master_param is not None else param
    t = _step_number(beta1, beta1_pow, beta2, beta2_pow)
    scalars = lr, decay, beta1, beta2, epsilon, beta1_pow, beta2_pow, t
    p, m, v, u = adam_update(p, grad, moment1, moment2, peak, *scalars, compatible)

    updated = {"param": p, "moment1": m, "moment2": v}
    if amsgrad:
        updated["moment2_max"] = u
    if multi_precision:
        updated["master_param"] = p
    if not use_global_beta_pow:
        updated |= {"beta1_pow": beta1 * beta1_pow, "beta2_pow": beta2 * beta2_pow}

    state = dict(zip(_STATE, (param, moment1, moment2, moment2_max, beta1_pow, beta2_pow, master_param), strict=True))
    for name, new in updated.items():
        old = state[name]
        state[name] = new if skip_update is None or old is None else fn.where(skip_update, old, new)
    return {f"{name}_out": value for name, value in state.items()}


def adam_update(
    p: Value,
    grad: Value,
    moment1: Value,
    moment2: Value,
    peak: Value | None,
    lr: Value,
    decay: Value | None,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    beta1_pow: Value,
    beta2_pow: Value,
    t: Value,
    compatible: bool,
) -> tuple[Value, Value, Value, Value]:
    """The new param, moments and maximum. The compatible mode uses `t`, and the other the powers."""
    if compatible:  # torch's fused kernel, rounding for rounding
        lr, b1, b2 = fn.narrow(lr), fn.narrow(beta1), fn.narrow(beta2)
        if decay is not None:
            p = fn.where(fn.narrow(decay) != 0, fn.fma(-(lr * decay), p, p), p)
        m = fn.fma(b1, moment1, fn.fma(-b1, grad, grad))
        v = fn.fma(b2, moment2, fn.fma(-b2, grad * grad, grad * grad))
        u = v if peak is None else fn.where(peak < v, v, peak)
        size = fn.divide_rounded(lr, 1 - fn.power(b1, t))
        correction = fn.sqrt_rounded(1 - fn.power(b2, t))
        p = p - fn.divide_rounded(size * m, fn.divide_rounded(fn.sqrt_rounded(u), correction) + epsilon)
    else:
        decayed = p if decay is None else p * (1 - lr * decay)
        m, v = moving_averages(grad, moment1, moment2, beta1, beta2)
        u = v if peak is None else fn.where(v < peak, peak, v)  # as in Paddle, a stored NaN is dropped
        # With both corrections folded into two scalars, an element costs one root and one division.
        correction = fn.sqrt(1 - beta2_pow)
        size = lr * correction / (1 - beta1_pow)
        p = keep_if_unmoved(p, fn.multiply_add(-size, m / (fn.sqrt(u) + epsilon * correction), decayed))
    return p, m, v, u


def _step_number(beta1: Value, beta1_pow: Value, beta2: Value, beta2_pow: Value) -> Value:
    """t, from the power that holds it longest. Once that is no longer a normal number, t is as good as infinite."""

    def recovered(beta: Value, power: Value) -> Value:
        return fn.where(fn.is_normal(power), step_number(beta, power), math.inf)

    return fn.where(beta1 > beta2, recovered(beta1, beta1_pow), recovered(beta2, beta2_pow))


register_optimizer("adam", adam_step)
register_optimizer("adamw", adam_step)
