"""Arguments for the Adam ops, and their results worked out in float64 with plain torch."""

import math

import torch

STATE = ("param", "moment1", "moment2", "moment2_max", "beta1_pow", "beta2_pow", "master_param")
PRECISIONS = {
    "float32": {},
    "float64": {"dtype": torch.float64},
    "float32_bfloat16_moments": {"moments": torch.bfloat16},
    "float32_master": {"master": True},
    "float64_bfloat16_moments_float32_grad": {"dtype": torch.float64, "moments": torch.bfloat16, "grad": torch.float32},
    **{
        f"{name}{variant}": {"dtype": dtype, **options}
        for name, dtype in (("float16", torch.float16), ("bfloat16", torch.bfloat16))
        for variant, options in {
            "": {},
            "_own_moments": {"moments": dtype},
            "_master": {"master": True},
            "_master_float32_grad": {"master": True, "grad": torch.float32},
            "_master_bfloat16_moments": {"master": True, "moments": torch.bfloat16},
        }.items()
    },
}


def adam_arguments(dims, device, dtype=torch.float32, moments=None, grad=None, master=False, amsgrad=False, **rest):
    """The state before step 3, with non-zero moments."""
    compute = torch.float64 if dtype == torch.float64 else torch.float32
    weights = torch.randn(dims, dtype=compute, device=device)
    arguments = {
        "param": weights.to(dtype, copy=True),
        "grad": torch.randn(dims, device=device).to(grad or dtype),
        "learning_rate": 0.05,
        "moment1": torch.randn(dims, device=device).to(moments or compute),
        "moment2": (torch.rand(dims, device=device) + 0.1).to(moments or compute),
        "beta1_pow": torch.tensor([rest.get("beta1", 0.9) ** 3], dtype=compute, device=device),
        "beta2_pow": torch.tensor([rest.get("beta2", 0.999) ** 3], dtype=compute, device=device),
    }
    if master:
        arguments |= {"master_param": weights, "multi_precision": True}
    if amsgrad:
        arguments |= {"moment2_max": torch.rand(dims, device=device).to(moments or compute), "amsgrad": True}
    return arguments | rest


def fresh_arguments(param, beta1=0.9, beta2=0.999, powers=torch.float32, **rest):
    """The state before the first step."""
    return {
        "param": param,
        "moment1": torch.zeros_like(param),
        "moment2": torch.zeros_like(param),
        "beta1_pow": torch.tensor([beta1], dtype=powers, device=param.device),
        "beta2_pow": torch.tensor([beta2], dtype=powers, device=param.device),
        "beta1": beta1,
        "beta2": beta2,
        **rest,
    }


def wide(value):
    return torch.as_tensor(value, dtype=torch.float64).detach().cpu().clone()


def expected_step(arguments, op="adamw"):
    """Each piece of state after the step, by its input's name."""
    get = arguments.get
    state = {name: wide(arguments[name]) for name in STATE if get(name) is not None}
    if get("skip_update") is not None and bool(get("skip_update")):
        return state
    beta1, beta2, grad = get("beta1", 0.9), get("beta2", 0.999), wide(arguments["grad"])
    lr = wide(arguments["learning_rate"]).item() * get("lr_ratio", 1.0)
    p = state["master_param" if get("multi_precision") else "param"]
    if op == "adamw" and get("with_decay", True):
        p = p * (1 - lr * get("coeff", 0.01))
    m = state["moment1"] = beta1 * state["moment1"] + (1 - beta1) * grad
    v = state["moment2"] = beta2 * state["moment2"] + (1 - beta2) * grad**2
    if get("amsgrad"):
        v = state["moment2_max"] = torch.maximum(v, state["moment2_max"].nan_to_num(0, math.inf))
    m_hat, v_hat = m / (1 - state["beta1_pow"].item()), v / (1 - state["beta2_pow"].item())
    state["param"] = p - lr * m_hat / (v_hat.sqrt() + get("epsilon", 1e-8))
    if get("multi_precision"):
        state["master_param"] = state["param"]
    if not get("use_global_beta_pow"):
        state["beta1_pow"], state["beta2_pow"] = beta1 * state["beta1_pow"], beta2 * state["beta2_pow"]
    return state


def assert_state(got, expected):
    """Half types must be within half a unit in the last place, which only one rounding to nearest achieves."""
    for name, want in expected.items():
        have = got[name] if isinstance(got, dict) else getattr(got, f"{name}_out")
        dtype = torch.float64 if isinstance(have, float) else torch.as_tensor(have).dtype
        if dtype == torch.float64:
            rtol, atol = 1e-12, 1e-13
        else:
            rtol, atol = 2e-6 + (torch.finfo(dtype).eps / 2 if dtype.itemsize == 2 else 0), 5e-7
        torch.testing.assert_close(
            wide(have), want, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}"
        )


def cloned(arguments):
    return {name: value.clone() if torch.is_tensor(value) else value for name, value in arguments.items()}
