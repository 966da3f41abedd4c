"""The state for one AdamW step, and the ways to take it."""

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

import phi
from phi.testing.timer.timing import Work

LR, BETA1, BETA2, EPSILON, DECAY = 1e-3, 0.9, 0.999, 1e-8, 0.01

# The dtype of the param and grad, whether there is a float32 master copy, and the bytes that an element must move.
PRECISIONS = {
    "float32": (torch.float32, False, 28),
    "bfloat16 with a master copy": (torch.bfloat16, True, 28),
    "all bfloat16": (torch.bfloat16, False, 14),
}

State = dict[str, Any]


def new_state(elements: int, device: torch.device, precision: str = "float32") -> State:
    dtype, has_master, _ = PRECISIONS[precision]
    weights = torch.randn(elements, device=device)
    moment_dtype = torch.float32 if has_master else dtype
    return {
        "param": weights.to(dtype),
        "grad": torch.randn(elements, device=device, dtype=dtype),
        "learning_rate": torch.tensor(LR, dtype=torch.float64, device=device),
        "moment1": torch.randn(elements, device=device, dtype=moment_dtype),
        "moment2": torch.rand(elements, device=device, dtype=moment_dtype),
        "beta1_pow": torch.tensor([BETA1], device=device),
        "beta2_pow": torch.tensor([BETA2], device=device),
        **({"master_param": weights, "multi_precision": True} if has_master else {}),
    }


def phi_step(state: State, grads: Iterable[torch.Tensor] = ()) -> Work:
    """Takes `grads` in turn, if there are any."""
    names = ("param", "learning_rate", "moment1", "moment2", "beta1_pow", "beta2_pow")
    param, rate, moment1, moment2, beta1_pow, beta2_pow = (state[name] for name in names)
    each_grad = itertools.cycle(list(grads) or [state["grad"]])
    run = phi.run
    if "master_param" in state:
        run = partial(run, master_param=state["master_param"], multi_precision=True)
    return lambda: run(
        "adamw_",
        param=param,
        grad=next(each_grad),
        learning_rate=rate,
        moment1=moment1,
        moment2=moment2,
        beta1_pow=beta1_pow,
        beta2_pow=beta2_pow,
        beta1=BETA1,
        beta2=BETA2,
        epsilon=EPSILON,
        coeff=DECAY,
    )


def fused_step(state: State) -> Work:
    """What `AdamW(fused=True)` launches, without the optimizer's Python. A master copy takes a cast on each side."""
    param, grad, master = state["param"], state["grad"], state.get("master_param")
    steps = [torch.zeros((), device=param.device)]
    wide_grad = grad if master is None else grad.float()
    lists = [param if master is None else master], [wide_grad], [state["moment1"]], [state["moment2"]], [], steps  # type: ignore[var-annotated]

    def step() -> None:
        torch._foreach_add_(steps, 1)
        torch._fused_adamw_(
            *lists, lr=LR, beta1=BETA1, beta2=BETA2, weight_decay=DECAY, eps=EPSILON, amsgrad=False, maximize=False
        )

    def step_with_casts() -> None:
        wide_grad.copy_(grad)
        step()
        param.copy_(master)

    return step if master is None else step_with_casts


def compiled_step(state: State) -> Work:
    def step(state: State) -> None:
        master = state.get("master_param")
        grad, lr = state["grad"].float(), state["learning_rate"].float()
        m = BETA1 * state["moment1"].float() + (1 - BETA1) * grad
        v = BETA2 * state["moment2"].float() + (1 - BETA2) * grad * grad
        p = (state["param"].float() if master is None else master) * (1 - lr * DECAY)
        p = p - lr / (1 - state["beta1_pow"]) * m / (v.sqrt() / (1 - state["beta2_pow"]).sqrt() + EPSILON)
        state["moment1"].copy_(m)
        state["moment2"].copy_(v)
        state["param"].copy_(p)
        if master is not None:
            master.copy_(p)
        state["beta1_pow"].mul_(BETA1)
        state["beta2_pow"].mul_(BETA2)

    compiled = torch.compile(step, fullgraph=True, dynamic=False)
    return lambda: compiled(state)
