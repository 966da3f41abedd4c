"""`radam`."""

from phi import functor as fn
from phi.core.errors import InvalidArgumentError
from phi.core.meta import TensorMeta
from phi.functor import Value
from phi.kernels.define.optimizers import register_optimizer
from phi.ops.parts.optimizer_math import keep_if_unmoved, moving_averages, step_number
from phi.ops.parts.optimizer_schema import Beta, Finite, NotNegative, PowerFromOne, Rate, check_step, scalar_state_out
from phi.registry.define.op import UNCHANGED, Inferred
from phi.registry.define.table import register_op

_SCALAR_STATE = ("beta1_pow", "beta2_pow", "rho")
_INPLACE = {f"{name}_out": name for name in ("param", *_SCALAR_STATE, "moment1", "moment2", "master_param")}


@register_op("radam", outputs=_INPLACE, inplace=_INPLACE, key="param", grad=False, yields=True)
def radam(
    param: TensorMeta,
    grad: TensorMeta,
    learning_rate: Rate,
    beta1_pow: PowerFromOne,
    beta2_pow: PowerFromOne,
    rho: Finite,
    moment1: TensorMeta,
    moment2: TensorMeta,
    master_param: TensorMeta | None,
    *,
    beta1: Beta = 0.9,
    beta2: Beta = 0.999,
    epsilon: NotNegative = 1e-8,
    multi_precision: bool = False,
) -> tuple[Inferred, ...]:
    """One step of rectified Adam on one tensor, without weight decay."""
    check_step(param, grad, learning_rate, master_param, multi_precision, moment1=moment1, moment2=moment2)
    state = dict(zip(_SCALAR_STATE, (beta1_pow, beta2_pow, rho), strict=True))
    for name, meta in state.items():
        if meta.numel != 1 and meta.dims != param.dims:
            raise InvalidArgumentError(f"{name} has dims {meta.dims}; expected one element, or param's {param.dims}")
    if rho.numel and not beta2_pow.numel:
        raise InvalidArgumentError("beta2_pow is empty, so it holds no step from which to work out rho")
    scalars = (scalar_state_out(name, meta) for name, meta in state.items())
    return param, *scalars, moment1, moment2, master_param if multi_precision else UNCHANGED


@fn.functor(scalars=("learning_rate", *_SCALAR_STATE, *(f"{name}_out" for name in _SCALAR_STATE)))
def radam_step(
    param: Value,
    grad: Value,
    learning_rate: Value,
    beta1_pow: Value,
    beta2_pow: Value,
    moment1: Value,
    moment2: Value,
    master_param: Value | None,
    *,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    multi_precision: bool,
) -> dict[str, Value | None]:
    b1, b2 = beta1_pow * beta1, beta2_pow * beta2
    # rho_t is a small difference of large numbers, so rho comes from its closed form, not from the rounded state.
    t = step_number(beta2, b2)
    exact_b2 = fn.exp(t * fn.log(beta2))
    rho = fn.where(fn.is_normal(b2, like=beta2_pow), t * exact_b2 / (1 - exact_b2), 0)
    p = master_param if multi_precision and master_param is not None else param
    p, m, v = radam_update(p, grad, moment1, moment2, learning_rate, None, beta1, beta2, epsilon, b1, b2, rho)
    return dict(zip(_INPLACE, (p, b1, b2, rho, m, v, p if multi_precision else master_param), strict=True))


def radam_update(
    p: Value,
    grad: Value,
    moment1: Value,
    moment2: Value,
    lr: Value,
    decay: Value | None,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    b1: Value,
    b2: Value,
    rho: Value,
) -> tuple[Value, Value, Value]:
    """The new param and moments, given the powers and `rho` of this step."""
    rho_inf = 2 / (1 - beta2) - 1
    rho_t = rho_inf - 2 * rho
    rectified = rho_t > 5
    rectifier = fn.sqrt((rho_t - 4) * (rho_t - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho_t))
    size = lr / (1 - b1) * fn.where(rectified, rectifier * fn.sqrt(1 - b2), 1)

    decayed = p if decay is None else p * (1 - lr * decay)
    m, v = moving_averages(grad, moment1, moment2, beta1, beta2)
    return keep_if_unmoved(p, fn.multiply_add(-size, m / fn.where(rectified, fn.sqrt(v) + epsilon, 1), decayed)), m, v


register_optimizer("radam", radam_step)
