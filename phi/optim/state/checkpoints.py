"""Check a whole checkpoint, and build the state from it, before an optimizer takes any of it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from phi.compiler.blocks import SCALES
from phi.core.dtensor import is_dtensor, local_of, part_like
from phi.core.errors import InvalidArgumentError, naming
from phi.optim.define.rule import CODES, MASTER, MASTER_BITS, Rule
from phi.optim.options import COMPACT, GROUP_OPTIONS, Group, checked_options
from phi.optim.state.fitting import COPIES, fitted
from phi.optim.state.keys import State, all_keys, check_fits, check_tensors, holds, small_keys
from phi.optim.state.recoding import decode, join
from phi.optim.step.cohorts import check_options
from phi.registry.observe.recorder import recorder

LowBits = dict[torch.Tensor, torch.Tensor]
"""By param, those of each compact master that was loaded as a float32 one."""

# These say what fits this machine, so the optimizer's hold, and not a checkpoint's. With what it takes in their place.
_SMALL_FORMS = {"moment_dtype": (torch.int8, None), "master_weights": (COMPACT, True), "offload": (True, None)}


class Loaded(NamedTuple):
    groups: list[Group]
    states: dict[Any, State]  # by param
    low_bits: LowBits


def read_checkpoint(checkpoint: Mapping[str, Any], optimizer: Any) -> Loaded:
    if not isinstance(checkpoint.get("state"), Mapping) or not isinstance(checkpoint.get("param_groups"), Sequence):
        found = ", ".join(map(str, checkpoint)) or "nothing"
        raise InvalidArgumentError(f"expected an optimizer's state and param_groups, but it has {found:.200}")
    saved_groups, left = checkpoint["param_groups"], dict(checkpoint["state"])
    if len(saved_groups) != len(optimizer.param_groups):
        raise InvalidArgumentError(
            f"it has a different number of parameter groups: {len(saved_groups)}, not {len(optimizer.param_groups)}"
        )
    groups, states, low_bits = [], {}, LowBits()
    for number, (saved, own) in enumerate(zip(saved_groups, optimizer.param_groups, strict=True)):
        with naming(f"group {number}"):
            groups.append(group := _read_group(saved, own, optimizer))
        rule = optimizer._phi_rule_for(group)
        for key, param in zip(group["params"], own["params"], strict=True):
            # A checkpoint that went through JSON, or the like, has its numbers as words.
            state = left.pop(key, None) or left.pop(str(key), None)
            if state:
                with naming(f"param {key}"):
                    states[param] = _read_state(state, param, rule, group, optimizer.state.get(param, {}), low_bits)
    return Loaded(groups, states | left, low_bits)  # as in torch, state that is no param's stays under its key


def _read_group(saved: Any, own: Group, optimizer: Any) -> Group:
    if isinstance(saved, Mapping) and not own["params"]:  # torch.distributed.checkpoint drops its options
        saved = {**own, **saved}
    rule = optimizer._phi_rule_for(own)
    if isinstance(saved, Mapping) and optimizer._phi_rule_for(saved) is not rule:
        raise InvalidArgumentError("it takes another rule than the optimizer's group")
    numeric = [name for name, option in rule.options.items() if option.numbers]
    needed = ("params", *(name for name in numeric if not rule.may_be_none(name)))  # old ones of torch's lack those
    if missing := [key for key in needed if not isinstance(saved, Mapping) or key not in saved]:
        raise InvalidArgumentError(f"it has no {missing[0]}, so it is that of another optimizer")
    if len(saved["params"]) != len(own["params"]):
        raise InvalidArgumentError(
            f"it doesn't match the size of the optimizer's: {len(saved['params'])} params, not {len(own['params'])}"
        )
    check_options(rule, saved, is_scheduled=True)

    group = {**{name: own[name] for name in GROUP_OPTIONS if name in own}, **saved, **checked_options(saved)}
    for name, (small, otherwise) in _SMALL_FORMS.items():
        if small in (own.get(name), group.get(name)):
            group.pop(name)
            group |= {name: chosen} if (chosen := own.get(name) or otherwise) else {}
    for name in saved.keys() & numeric:  # a CUDA graph needs a tensor on the GPU, whatever map_location did
        is_tuple = rule.options[name].is_tuple
        group[name] = (
            tuple(map(_placed_like, saved[name], own[name])) if is_tuple else _placed_like(saved[name], own[name])
        )
    return group


def _read_state(state: Any, param: torch.Tensor, rule: Rule, group: Group, own: State, low_bits: LowBits) -> State:
    if not isinstance(state, Mapping):
        raise InvalidArgumentError(f"its state is a {type(state).__name__}; expected a dict")
    state = _without_own_forms(state, param, rule, own)
    check_fits(state, param, rule)
    lacking = [key for key in rule.states if not holds(state, key)]
    for key in lacking if len(lacking) < len(rule.states) else ():
        if rule.needs(key, group):
            when = str(rule.states[key].when)
            raise InvalidArgumentError(f"its group has {when}={group.get(when)}, but its state has no {key}")
    # Accelerate and torch.distributed.checkpoint hand an optimizer its own state, which must not take twice the memory.
    is_own = all(value is own.get(key) for key, value in state.items() if isinstance(value, torch.Tensor))
    known = all_keys(rule)
    others = {key: _moved(value, param) for key, value in state.items() if key not in known}
    new = fitted(state, param, rule, group, copy=not is_own) | others  # which are a subclass's
    if MASTER_BITS in state and MASTER in new and param.dtype is torch.bfloat16:
        low_bits[param] = local_of(state[MASTER_BITS]).to("cpu", copy=True)
    return new


@torch.no_grad()
def join_again(low_bits: LowBits, states: Mapping[Any, State]) -> None:
    """At the first step, since the params may have been loaded after their optimizer."""
    for param in list(low_bits):
        master = states.get(param, {}).get(MASTER)
        if master is not None and param.dtype is torch.bfloat16 and master.shape == param.shape:
            recorder.tell_of_torchs_copy(COPIES)
            join(local_of(master), local_of(param), low_bits[param])
        del low_bits[param]  # only now, since a step that fails here may be taken again


def _without_own_forms(state: Mapping[str, Any], param: torch.Tensor, rule: Rule, own: State) -> State:
    """torch's `full_state_dict` lays a checkpoint over the optimizer's state, and shards only keys that both have."""
    new = dict(state)
    for name in (name for name in (MASTER, *rule.codes) if name in state and small_keys(name)[0] in state):
        stale, loaded = ((name,), small_keys(name)) if name in own else (small_keys(name), (name,))
        if all(key in own and state.get(key) is own[key] for key in stale):
            new = {key: value for key, value in new.items() if key not in stale}
            if is_dtensor(param) and not is_dtensor(state[loaded[0]]):
                new |= _sharded({key: new.pop(key) for key in loaded if key in new}, name, param, rule)
    return new


def _sharded(whole: State, name: str, param: torch.Tensor, rule: Rule) -> State:
    """Codes are decoded first, since the shards may cut their blocks."""
    check_tensors(whole, torch.empty((), dtype=param.dtype, device="cpu").expand(param.shape), rule)
    if name + CODES in whole:
        floats = torch.empty(param.shape, dtype=torch.float32, device="cpu")
        decode(rule.codes[name], floats, whole[name + CODES], whole[name + SCALES], param.device)
        whole = {name: floats}
    return {key: part_like(param, value) for key, value in whole.items()}


def _moved(value: Any, param: torch.Tensor) -> Any:
    """As torch does: to the param's device, and its dtype unless that is narrower."""
    if isinstance(value, torch.Tensor):
        dtype = torch.promote_types(value.dtype, param.dtype) if value.is_floating_point() else value.dtype
        return value.to(param.device, dtype if param.is_floating_point() else value.dtype)
    if isinstance(value, dict):
        return {key: _moved(item, param) for key, item in value.items()}
    return type(value)(_moved(item, param) for item in value) if type(value) in (list, tuple) else value


def _placed_like(saved: Any, own: Any) -> Any:
    return saved.to(own.device) if isinstance(saved, torch.Tensor) and isinstance(own, torch.Tensor) else saved
