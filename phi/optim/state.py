"""What an optimizer keeps for each param, under the rule's names, and in which dtypes."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from phi.core.errors import InvalidArgumentError
from phi.core.memory.backing import check_backed
from phi.core.torch_internals import is_wrapper_type
from phi.ops.parts.merged_schema import STEP_TYPES
from phi.optim.define.rule import MASTER, STEP, Rule
from phi.optim.options import Group
from phi.optim.views import is_wrapped, sharding_of

State = dict[str, Any]

_STEP_TYPES = [dtype.torch_dtype for dtype in STEP_TYPES]


def keys_of(param: torch.Tensor, rule: Rule, group: Group) -> tuple[str, ...]:
    has_master = bool(group.get("master_weights")) and param.dtype.to_real().itemsize < 4
    return STEP, *(key for key in rule.states if rule.needs(key, group)), *[MASTER] * has_master


def is_one_number(key: str, rule: Rule) -> bool:
    return key == STEP or (key != MASTER and rule.states[key].per_tensor)


def check_fits(state: Mapping[str, Any], param: torch.Tensor, rule: Rule) -> None:
    """Raise if no change of dtype or device makes this the param's state."""
    needed = [key for key, each in rule.states.items() if each.when is None]
    # Those of torch's that use a count store it, but for SGD, whose state is all optional.
    needed += [STEP] * bool(rule.like and needed and STEP in rule.parameters)
    if missing := [key for key in needed if key not in state]:
        raise InvalidArgumentError(f"its state has no {missing[0]}, but only {', '.join(map(str, state))}")
    for key in state.keys() & {*rule.states, MASTER}:
        value = state[key]
        if is_one_number(key, rule) or (value is None and key != MASTER and key not in needed):
            continue
        if (
            not isinstance(value, torch.Tensor)
            or value.layout not in (torch.strided, torch.sparse_coo)
            or value.is_meta
        ):
            raise InvalidArgumentError(f"{key} is no dense tensor with data")
        if value.shape != param.shape:
            raise InvalidArgumentError(f"{key} has shape {tuple(value.shape)}, but the param has {tuple(param.shape)}")
        if not (value.is_complex() if param.is_complex() else value.is_floating_point()):
            raise InvalidArgumentError(f"{key} is {value.dtype}, but the param is {param.dtype}")
        if sharding_of(value) != sharding_of(param):
            placed = (sharding_of(each) or "not sharded" for each in (value, param))
            raise InvalidArgumentError("{} is {}, but the param is {}".format(key, *placed))


@torch.inference_mode(False)  # state outlives the step, and torch could not write an inference tensor afterwards
@torch.no_grad()
def fitted(state: Mapping[str, Any], param: torch.Tensor, rule: Rule, group: Group, copy: bool = False) -> State:
    """The state, completed, on the param's device and in the group's dtypes. A tensor that fits is kept, or copied.

    State without a count has been started. A param that gets the first of its rule's state starts its count again.
    """
    new, keys = dict(state), keys_of(param, rule, group)
    # A wrapper's state is plain, so that no step has to copy it.
    like = torch.empty((), device=param.device).expand(param.shape) if is_wrapped(param) else param
    is_started = any(state.get(key) is not None for key in rule.states)
    goes_on = is_started or not rule.states.keys() & keys
    new[STEP] = _one_number(STEP, state.get(STEP, int(is_started)) if goes_on else 0, param, torch.float32, copy)
    for key in (*rule.states, MASTER):
        held = state.get(key)
        if held is None and key not in keys:
            continue
        if is_one_number(key, rule):
            value = _start(key, rule, group) if held is None else held
            new[key] = _one_number(key, value, param, _single_or_wider(param.dtype.to_real()), copy)
            continue
        dtype = _single_or_wider(param.dtype) if key == MASTER else _moment_dtype(param, group, held, MASTER in keys)
        if held is None and key != MASTER:
            start = _start(key, rule, group)
            new[key] = torch.full_like(like, complex(start, start) if dtype.is_complex else start, dtype=dtype)
        elif held is None or copy or held.is_sparse or (held.dtype, held.device) != (dtype, param.device):
            source = param if held is None else held.to_dense() if held.is_sparse else held
            _check_readable("param" if held is None else key, source)
            new[key] = torch.empty_like(like, dtype=dtype).copy_(source)
    return new


def _start(key: str, rule: Rule, group: Group) -> float:
    start = rule.states[key].start
    return float(group.get(start, rule.options[start].default) if isinstance(start, str) else start)


def _one_number(key: str, value: Any, param: torch.Tensor, dtype: torch.dtype, copy: bool) -> Any:
    """Other optimizers may count in the same tensor, so it is kept in any form that the ops take."""
    is_usable = type(value) is torch.Tensor and (value.device, value.numel()) == (param.device, 1)
    is_kept = is_usable and value.dtype in (_STEP_TYPES if key == STEP else _STEP_TYPES[:2]) and not copy
    if is_kept and not value.is_cpu:  # on a GPU the host would wait for each
        return value
    _check_readable(key, value)
    try:
        number = float(value.item() if hasattr(value, "item") else value + 0)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise InvalidArgumentError(f"{key} is {value!r:.100}; expected one number") from None
    if key == STEP and not 0 <= number < math.inf:
        raise InvalidArgumentError(f"{key} is {value!r:.100}; expected one number, not below 0")
    return value if is_kept else torch.full((), number, dtype=dtype, device=param.device)


def _check_readable(name: str, value: object) -> None:
    """torch's copy would read past the end of a storage that was resized."""
    if isinstance(value, torch.Tensor) and not is_wrapper_type(type(value)):
        check_backed(name, value)


def _single_or_wider(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _moment_dtype(param: torch.Tensor, group: Group, held: torch.Tensor | None, has_master: bool) -> torch.dtype:
    """Only `moment_dtype` makes float32 moments narrower."""
    if (asked := group.get("moment_dtype")) is not None:
        return torch.complex64 if param.is_complex() else asked
    dtype = _single_or_wider(param.dtype) if has_master else param.dtype
    return dtype if held is None or held.dtype is dtype else _single_or_wider(dtype)
