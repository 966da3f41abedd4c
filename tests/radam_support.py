"""Arguments for `radam`, and its results worked out in float64 from the true step number."""

import math

import torch

from tests.adam_support import adam_arguments, wide

SCALARS = ("beta1_pow", "beta2_pow", "rho")
STATE = ("param", *SCALARS, "moment1", "moment2", "master_param")


def radam_arguments(dims, device, dtype=torch.float32, taken=9, shaped=(), **options):
    """The state after `taken` steps. The scalars named in `shaped` have the param's dims."""
    arguments = adam_arguments(dims, device, dtype, **options)
    values = options.get("beta1", 0.9) ** taken, options.get("beta2", 0.999) ** taken, 1.0
    like = arguments["beta1_pow"]
    for name, value in zip(SCALARS, values, strict=True):
        arguments[name] = like.new_full(dims if name in shaped else (1,), value)
    return arguments


def expected_radam(arguments, t=10):
    """Each piece of state after step `t`, by its input's name."""
    get = arguments.get
    state = {name: wide(arguments[name]) for name in STATE if get(name) is not None}
    beta1, beta2, grad = get("beta1", 0.9), get("beta2", 0.999), wide(arguments["grad"])
    b1, b2 = (
        state[name].flatten()[:1].sum().item() * beta for name, beta in zip(SCALARS, (beta1, beta2), strict=False)
    )
    rho = t * beta2**t / (1 - beta2**t)
    for name, value in zip(SCALARS, (b1, b2, rho), strict=True):
        state[name] = torch.full_like(state[name], value)
    m = state["moment1"] = beta1 * state["moment1"] + (1 - beta1) * grad
    v = state["moment2"] = beta2 * state["moment2"] + (1 - beta2) * grad**2
    step = wide(arguments["learning_rate"]).item() * m / (1 - b1)
    rho_inf = 2 / (1 - beta2) - 1
    if (rho_t := rho_inf - 2 * rho) > 5:
        r = math.sqrt((rho_t - 4) * (rho_t - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho_t))
        step = step * r * math.sqrt(1 - b2) / (v.sqrt() + get("epsilon", 1e-8))
    state["param"] = state["master_param" if get("multi_precision") else "param"] - step
    if get("multi_precision"):
        state["master_param"] = state["param"]
    return state
