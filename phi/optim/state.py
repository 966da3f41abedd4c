"""What an optimizer keeps for each param, under torch's keys, and in which dtypes."""

from collections.abc import Mapping
from typing import Any

import torch

from phi.core.errors import InvalidArgumentError
from phi.core.memory.backing import check_backed
from phi.core.torch_internals import is_wrapper_type
from phi.ops.parts.merged_schema import STEP_TYPES
from phi.optim.options import Group
from phi.optim.shards import sharding_of

State = dict[str, Any]

STEP, MASTER, PEAK = "step", "master_param", "max_exp_avg_sq"
MOMENTS = ("exp_avg", "exp_avg_sq")
ARGUMENTS = {"exp_avg": "moment1", "exp_avg_sq": "moment2", PEAK: "moment2_max", STEP: "step", MASTER: "master_param"}
"""What the ops call each."""
_STEP_TYPES = [dtype.torch_dtype for dtype in STEP_TYPES]


def keys_of(param: torch.Tensor, group: Group) -> tuple[str, ...]:
    has_master = bool(group.get("master_weights")) and param.dtype.to_real().itemsize < 4
    return STEP, *MOMENTS, *[PEAK] * bool(group.get("amsgrad")), *[MASTER] * has_master


def check_fits(state: Mapping[str, Any], param: torch.Tensor) -> None:
    """Raise if no change of dtype or device makes this the param's state."""
    if missing := [key for key in (STEP, *MOMENTS) if key not in state]:
        raise InvalidArgumentError(f"its state has no {missing[0]}, but only {', '.join(map(str, state))}")
    for key in state.keys() & {*MOMENTS, PEAK, MASTER}:
        value = state[key]
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_meta:
            raise InvalidArgumentError(f"{key} is no dense tensor with data")
        if value.shape != param.shape:
            raise InvalidArgumentError(f"{key} has shape {tuple(value.shape)}, but the param has {tuple(param.shape)}")
        if not (value.is_complex() if param.is_complex() else value.is_floating_point()):
            raise InvalidArgumentError(f"{key} is {value.dtype}, but the param is {param.dtype}")
        if sharding_of(value) != sharding_of(param):
            placed = (sharding_of(each) or "not sharded" for each in (value, param))
            raise InvalidArgumentError("{} is {}, but the param is {}".format(key, *placed))


def step_count(value: Any) -> float:
    try:
        count = float(value.item() if hasattr(value, "item") else value + 0)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        count = -1
    if not 0 <= count < float("inf"):
        raise InvalidArgumentError(f"step is {value!r:.100}; expected one number, not below 0")
    return count


@torch.inference_mode(False)  # state outlives the step, and torch could not write an inference tensor afterwards
@torch.no_grad()
def fitted(state: Mapping[str, Any], param: torch.Tensor, group: Group, copy: bool = False) -> State:
    """The state, completed, on the param's device and in the group's dtypes. A tensor that fits is kept, or copied."""
    new = dict(state)
    step = state.get(STEP, 0)
    # Other optimizers may count in the same tensor, so it is kept in any form that the ops take.
    is_usable = type(step) is torch.Tensor and (step.device, step.numel()) == (param.device, 1)
    is_kept = is_usable and step.dtype in _STEP_TYPES and not copy
    if not is_kept or step.is_cpu:  # on a GPU the host would wait for each count
        _check_readable(STEP, step)
        count = step_count(step)
        new[STEP] = step if is_kept else torch.full((), count, dtype=torch.float32, device=param.device)
    keys = keys_of(param, group)
    for key in (*MOMENTS, PEAK, MASTER):
        held = state.get(key)
        if held is None and key not in keys:
            continue
        dtype = _single_or_wider(param.dtype) if key == MASTER else _moment_dtype(param, group, held, MASTER in keys)
        if held is None and key != MASTER:
            new[key] = torch.zeros_like(param, dtype=dtype)
        elif held is None or copy or (held.dtype, held.device) != (dtype, param.device):
            _check_readable(*(("param", param) if held is None else (key, held)))
            new[key] = torch.empty_like(param, dtype=dtype).copy_(param if held is None else held)
    return new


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
