"""Make a param's state, or bring it to the form, the dtypes and the place that its group asks for."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from phi.compiler.blocks import scale_dims
from phi.core.dtensor import local_of
from phi.core.errors import InvalidArgumentError
from phi.core.memory.backing import check_backed
from phi.core.memory.pinned import is_pinned, pinned_like
from phi.core.torch_internals import is_wrapper_type
from phi.ops.parts.merged_schema import STEP_TYPES
from phi.optim.define.rule import CODES, MASTER, MASTER_BITS, STEP, Rule
from phi.optim.options import Group, offloads
from phi.optim.state import recoding
from phi.optim.state.keys import State, has_codes, holds, is_one_number, keys_for, lists_of, small_keys
from phi.optim.torch_internals import sharded_like
from phi.optim.views import is_wrapped, sharding_of
from phi.registry.observe.recorder import recorder

COPIES = "copies that make, load or convert an optimizer's state"
_STEP_TYPES = [dtype.torch_dtype for dtype in STEP_TYPES]


@torch.inference_mode(False)  # state outlives the step, and torch could not write an inference tensor afterwards
@torch.no_grad()
def fitted(state: Mapping[str, Any], param: torch.Tensor, rule: Rule, group: Group, copy: bool = False) -> State:
    """The state, completed. A tensor that fits is kept, or copied.

    State without a count has been started. A param that gets the first of its rule's state starts its count again.
    """
    needed, fitter, new = lists_of(param, rule, group), _Fitter(state, param, rule, group, copy), dict(state)
    is_started = any(holds(state, name) for name in rule.states)
    goes_on = is_started or not rule.states.keys() & needed
    new[STEP] = _one_number(STEP, state.get(STEP, int(is_started)) if goes_on else 0, param, torch.float32, copy)
    for name in (name for name in (*rule.states, MASTER) if name in needed or holds(state, name)):
        if is_one_number(name, rule):
            value = state[name] if holds(state, name) else _start(name, rule, group)
            new[name] = _one_number(name, value, param, _single_or_wider(param.dtype.to_real()), copy)
            continue
        tensors = fitter.master(MASTER in needed) if name == MASTER else fitter.moment(name, MASTER in needed)
        new = {key: x for key, x in new.items() if key in tensors or key not in (name, *small_keys(name))} | tensors
    return new


class _Fitter:
    """For the tensors that have the param's shape, and their scales."""

    def __init__(self, state: Mapping[str, Any], param: torch.Tensor, rule: Rule, group: Group, copy: bool) -> None:
        self._state, self._param, self._rule, self._group, self._copy = state, param, rule, group, copy
        self._is_offloaded, self._is_row_major = offloads(group, param.device), has_codes(param, group)

    def moment(self, name: str, has_master: bool) -> State:
        param, held = self._param, self._state.get(name)
        keys, was_coded = keys_for(name, param, self._rule, self._group), name + CODES in self._state
        if name not in keys and was_coded:
            return {key: self._placed(key, self._state[key], self._state[key].dtype) for key in keys}
        if name not in keys:
            return dict(zip(keys, self._coded(name, held), strict=True))
        if was_coded:  # bfloat16 has each code's value
            return {name: self._decoded(name, _moment_dtype(param, self._group, torch.bfloat16, has_master))}
        dtype = _moment_dtype(param, self._group, None if held is None else held.dtype, has_master)
        if held is not None:
            return {name: self._placed(name, held, dtype)}
        start = _start(name, self._rule, self._group)
        local_of(new := self._empty(dtype)).data.fill_(complex(start, start) if dtype.is_complex else start)
        return {name: new}

    def master(self, is_needed: bool) -> State:
        """One that is not needed keeps its form."""
        param, held, bits = self._param, self._state.get(MASTER), self._state.get(MASTER_BITS)
        is_compact = MASTER not in keys_for(MASTER, param, self._rule, self._group) if is_needed else held is None
        if is_compact and bits is not None:
            return {MASTER_BITS: self._placed(MASTER_BITS, bits, torch.int8)}
        if is_compact:
            local_of(bits := self._empty(torch.int8)).zero_()
            if held is not None:
                recoding.keep_low_bits(self._read(MASTER, held), self._read("param", param), local_of(bits))
            return {MASTER_BITS: bits}
        dtype = _single_or_wider(param.dtype)
        if bits is not None and param.dtype is torch.bfloat16:
            held = self._empty(dtype)
            recoding.join(local_of(held), self._read("param", param), self._read(MASTER_BITS, bits))
            return {MASTER: held}
        return {
            MASTER: self._placed("param", param, dtype, True) if held is None else self._placed(MASTER, held, dtype)
        }

    def _coded(self, name: str, held: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        code, start = self._rule.codes[name], _start(name, self._rule, self._group)
        new = self._empty(code.dtype.torch_dtype), self._empty(torch.uint8, for_scales=True)
        codes, scales = (local_of(each).zero_() for each in new)
        if held is not None or start:
            source = _filled(start, codes.shape) if held is None else self._read(name, held)
            recoding.encode(code, source, codes, scales, self._param.device)
        return new

    def _decoded(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        codes, scales = (self._read(key, self._state[key]) for key in small_keys(name))
        new = self._empty(dtype, is_row_major=True)
        recoding.decode(self._rule.codes[name], local_of(new), codes, scales, self._param.device)
        return new if self._param.is_contiguous() else self._placed(name, new, dtype, copy=True)

    def _placed(self, key: str, held: torch.Tensor, dtype: torch.dtype, copy: bool = False) -> torch.Tensor:
        is_at_home = is_pinned(local_of(held)) if self._is_offloaded else held.device == self._param.device
        if is_at_home and held.dtype is dtype and not (copy or self._copy or held.is_sparse):
            return held
        source = self._read(key, held)
        local_of(new := self._empty(dtype, for_scales=held.shape != self._param.shape)).copy_(source)
        return new

    def _read(self, key: str, held: torch.Tensor) -> torch.Tensor:
        """For a copy."""
        recorder.tell_of_torchs_copy(COPIES)
        _check_readable(key, local := local_of(held.to_dense() if held.is_sparse else held))
        return local

    def _empty(self, dtype: torch.dtype, for_scales: bool = False, is_row_major: bool = False) -> torch.Tensor:
        """A wrapper's state is plain, so that no step has to copy it."""
        param, like = self._param, local_of(self._param)
        dims = scale_dims(tuple(like.shape)) if for_scales else like.shape
        device = "meta" if self._is_offloaded else param.device
        if is_row_major or self._is_row_major or is_wrapped(param):
            local = torch.empty(dims, dtype=dtype, device=device)
        else:
            local = torch.empty_like(like, dtype=dtype, device=device)
        local = pinned_like(local) if self._is_offloaded else local
        if sharding_of(param) is None:
            return local
        return sharded_like(param, local, scale_dims(tuple(param.shape)) if for_scales else tuple(param.shape))


def _filled(value: float, dims: torch.Size) -> torch.Tensor:
    return torch.full((), value, dtype=torch.float32, device="cpu").expand(dims)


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


def _moment_dtype(param: torch.Tensor, group: Group, held: torch.dtype | None, has_master: bool) -> torch.dtype:
    """Only `moment_dtype` makes float32 moments narrower. What 8 bits leave in floats loses nothing."""
    asked = group.get("moment_dtype")
    if asked not in (None, torch.int8):
        return torch.complex64 if param.is_complex() else asked
    dtype = _single_or_wider(param.dtype) if has_master or asked else param.dtype
    return dtype if held in (None, dtype) else _single_or_wider(dtype)
