"""Check a whole checkpoint, and build the state from it, before an optimizer takes any of it."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from phi.core.errors import InvalidArgumentError, naming
from phi.optim.options import GROUP_OPTIONS, LOWEST_ZERO, Group, checked_options, only_item, stepped_with
from phi.optim.state import ARGUMENTS, PEAK, State, check_fits, fitted


def read_checkpoint(
    checkpoint: Mapping[str, Any], optimizer: torch.optim.Optimizer
) -> tuple[list[Group], dict[Any, State]]:
    """The groups as they are to be loaded, and the state by param."""
    if not isinstance(checkpoint.get("state"), Mapping) or not isinstance(checkpoint.get("param_groups"), Sequence):
        found = ", ".join(map(str, checkpoint)) or "nothing"
        raise InvalidArgumentError(f"expected an optimizer's state and param_groups, but it has {found:.200}")
    saved_groups, left = checkpoint["param_groups"], dict(checkpoint["state"])
    if len(saved_groups) != len(optimizer.param_groups):
        raise InvalidArgumentError(
            f"it has a different number of parameter groups: {len(saved_groups)}, not {len(optimizer.param_groups)}"
        )
    groups, states = [], {}
    for number, (saved, own) in enumerate(zip(saved_groups, optimizer.param_groups, strict=True)):
        with naming(f"group {number}"):
            groups.append(group := _read_group(saved, own))
        options = stepped_with(group, optimizer)
        for key, param in zip(group["params"], own["params"], strict=True):
            # A checkpoint that went through JSON, or the like, has its numbers as words.
            state = left.pop(key, None) or left.pop(str(key), None)
            if state:
                with naming(f"param {key}"):
                    states[param] = _read_state(state, param, options, optimizer.state.get(param, {}))
    return groups, states | left  # as in torch, state that is no param's stays under its key


def _read_group(saved: Any, own: Group) -> Group:
    if isinstance(saved, Mapping) and not own["params"]:  # torch.distributed.checkpoint drops its options
        saved = {**own, **saved}
    needed = ("params", "lr", "betas", "eps", "weight_decay")
    if missing := [key for key in needed if not isinstance(saved, Mapping) or key not in saved]:
        raise InvalidArgumentError(f"it has no {missing[0]}, so it is not that of an Adam, AdamW or RAdam")
    if len(saved["params"]) != len(own["params"]):
        raise InvalidArgumentError(
            f"it doesn't match the size of the optimizer's: {len(saved['params'])} params, not {len(own['params'])}"
        )
    try:
        first_beta, second_beta = saved["betas"]
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"betas is {saved['betas']!r:.100}; expected two numbers") from None
    for name in ("lr", "weight_decay"):
        _check_range(name, saved[name], lowest=-float("inf"))  # a schedule may have run past zero
    _check_range("eps", saved["eps"])
    for beta in (first_beta, second_beta):
        _check_range("a beta", beta, below=1)

    group = {**{name: own[name] for name in GROUP_OPTIONS if name in own}, **saved, **checked_options(saved)}
    group["lr"] = _placed_like(saved["lr"], own["lr"])  # a CUDA graph needs it on the GPU, whatever map_location did
    group["betas"] = tuple(map(_placed_like, saved["betas"], own["betas"]))
    return group


def _read_state(state: Any, param: torch.Tensor, group: Group, own: State) -> State:
    if not isinstance(state, Mapping):
        raise InvalidArgumentError(f"its state is a {type(state).__name__}; expected a dict")
    check_fits(state, param)
    if group.get("amsgrad") and PEAK not in state:
        raise InvalidArgumentError(f"its group has amsgrad=True, but its state has no {PEAK}")
    # Accelerate and torch.distributed.checkpoint hand an optimizer its own state, which must not take twice the memory.
    is_own = all(value is own.get(key) for key, value in state.items() if isinstance(value, torch.Tensor))
    others = {key: _moved(value, param) for key, value in state.items() if key not in ARGUMENTS}  # a subclass's
    return fitted(state, param, group, copy=not is_own) | others


def _moved(value: Any, param: torch.Tensor) -> Any:
    """As torch does: to the param's device, and its dtype unless that is narrower."""
    if isinstance(value, torch.Tensor):
        dtype = torch.promote_types(value.dtype, param.dtype) if value.is_floating_point() else value.dtype
        return value.to(param.device, dtype if param.is_floating_point() else value.dtype)
    if isinstance(value, dict):
        return {key: _moved(item, param) for key, item in value.items()}
    return type(value)(_moved(item, param) for item in value) if type(value) in (list, tuple) else value


def _check_range(name: str, value: Any, lowest: float = 0, below: float = float("inf")) -> None:
    number = only_item(value)
    if not isinstance(number, Real) or not lowest + LOWEST_ZERO <= float(number) < below:
        raise InvalidArgumentError(f"{name} is {value!r:.100}; expected a number from {lowest} to below {below}")


def _placed_like(saved: Any, own: Any) -> Any:
    return saved.to(own.device) if isinstance(saved, torch.Tensor) and isinstance(own, torch.Tensor) else saved
