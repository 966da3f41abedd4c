"""Under which keys a param's state is stored: the rule's names for floats, and others for the small forms.

A loader that knows no codes then misses a key, where it would otherwise take them for floats.
"""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from phi.compiler.blocks import BLOCK, SCALES, scale_dims
from phi.core.errors import InvalidArgumentError, UnsupportedError
from phi.optim.define.rule import CODES, MASTER, MASTER_BITS, STEP, Rule
from phi.optim.options import COMPACT, Group
from phi.optim.views import sharding_of

State = dict[str, Any]

# The fewest elements that are coded. Norms and biases stay below that, and so have the same keys whole and sharded.
_SMALLEST_MATRIX, _SMALLEST_VECTOR = 4096, 8193


def lists_of(param: torch.Tensor, rule: Rule, group: Group) -> dict[str, str]:
    """For each list that the rule's op is to get, the key of the param's item."""
    has_master = bool(group.get("master_weights")) and param.dtype.to_real().itemsize < 4
    lists = {STEP: STEP}
    for name in (*(name for name in rule.states if rule.needs(name, group)), *[MASTER] * has_master):
        lists |= zip((name, name + SCALES), keys_for(name, param, rule, group), strict=False)
    return lists


def keys_for(name: str, param: torch.Tensor, rule: Rule, group: Group) -> tuple[str, ...]:
    """Of one of the rule's states, or of the master."""
    if name == MASTER:
        is_small = group.get("master_weights") == COMPACT and param.dtype is torch.bfloat16
    else:
        is_small = rule.may_code(name, group) and has_codes(param, group)
    return small_keys(name) if is_small else (name,)


def small_keys(name: str) -> tuple[str, ...]:
    """Interned, since a replay finds a key fastest if it is the very same object."""
    return (MASTER_BITS,) if name == MASTER else (sys.intern(name + CODES), sys.intern(name + SCALES))


def all_keys(rule: Rule) -> set[str]:
    return {STEP, MASTER, *rule.states, *(key for name in (MASTER, *rule.codes) for key in small_keys(name))}


def holds(state: Mapping[str, Any], name: str) -> bool:
    """In either form."""
    return state.get(name) is not None or small_keys(name)[0] in state


def is_one_number(key: str, rule: Rule) -> bool:
    return key == STEP or (key in rule.states and rule.states[key].per_tensor)


def has_codes(param: torch.Tensor, group: Group) -> bool:
    smallest = _SMALLEST_MATRIX if param.ndim > 1 else _SMALLEST_VECTOR
    return group.get("moment_dtype") is torch.int8 and param.numel() >= smallest and _has_whole_blocks(param)


def _has_whole_blocks(param: torch.Tensor) -> bool:
    """Whether its shards have, so that the scales are sharded as it is."""
    if (sharding := sharding_of(param)) is None:
        return True
    placements = zip(sharding[1], sharding[0].shape, strict=True)
    split = [(getattr(each, "dim", None), ranks) for each, ranks in placements if not each.is_replicate()]
    if param.shape[-1] % BLOCK or param.ndim == 1:  # a vector's keys would depend on the number of ranks
        return all(dim == 0 and param.ndim > 1 for dim, _ in split)
    return param.shape[-1] % (BLOCK * math.prod(ranks for dim, ranks in split if dim == param.ndim - 1)) == 0


def refuse_small_forms(rule: Rule, group: Group) -> None:
    """Those that the rule or a param's dtype cannot take."""
    dtypes = {param.dtype for param in group["params"]}
    if group.get("moment_dtype") is torch.int8 and not rule.codes:
        raise InvalidArgumentError(
            f"moment_dtype=int8 is for state that is marked phi.FirstMoment or phi.SecondMoment, and "
            f"{rule.function.__name__.strip('_')} has none"
        )
    if group.get("moment_dtype") is torch.int8 and any(dtype.is_complex for dtype in dtypes):
        raise InvalidArgumentError("moment_dtype=int8 is for real params; put the complex ones in another group")
    if group.get("master_weights") == COMPACT and dtypes & {torch.float16, torch.complex32}:
        raise InvalidArgumentError('master_weights="compact" is for bfloat16 params; float16 ones take True')


def refuse_cut_blocks(grad: torch.Tensor) -> None:
    """For a lazy step on codes."""
    if grad.ndim < 2 or (grad.sparse_dim() != 1 and math.prod(grad.shape[grad.sparse_dim() :]) % BLOCK):
        raise UnsupportedError("with moment_dtype=int8, a sparse grad must list whole rows, as an embedding's does")


def check_fits(state: Mapping[str, Any], param: torch.Tensor, rule: Rule) -> None:
    """Raise if no change of form, dtype or device makes this the param's state."""
    needed = [name for name, each in rule.states.items() if each.when is None]
    # Those of torch's that use a count store it, but for SGD, whose state is all optional.
    needed += [STEP] * bool(rule.like and needed and STEP in rule.parameters)
    given = {key: value for key, value in state.items() if value is not None or key not in rule.states or key in needed}
    check_tensors(given, param, rule)
    if missing := [key for key in needed if key not in state and not (key in rule.codes and holds(state, key))]:
        raise _lack_of(missing[0], state)


def check_tensors(state: Mapping[str, Any], param: torch.Tensor, rule: Rule) -> None:
    """Those that are there."""
    for key, (dims, dtype) in _small_tensors(state, param, rule):
        if key not in state:
            raise _lack_of(key, state)
        _check_tensor(key, state[key], param, tuple(dims), dtype)
    for key in (key for key in (*rule.states, MASTER) if key in state and not is_one_number(key, rule)):
        _check_tensor(key, state[key], param, tuple(param.shape), None)


def _lack_of(key: str, state: Mapping[str, Any]) -> InvalidArgumentError:
    return InvalidArgumentError(f"its state has no {key}, but only {', '.join(map(str, state))}")


def _small_tensors(state: Mapping[str, Any], param: torch.Tensor, rule: Rule) -> Iterator[tuple[str, Any]]:
    """The dims and dtypes that they must have."""
    for name in (name for name in (MASTER, *rule.codes) if state.keys() & small_keys(name)):
        first, *scales = small_keys(name)
        if state.get(name) is not None:
            raise InvalidArgumentError(f"its state has both {name} and its small form")
        if scales and (param.is_complex() or not (param.ndim and _has_whole_blocks(param))):
            raise InvalidArgumentError(f"its state has {first}, but this param cannot have blocks")
        yield first, (param.shape, rule.codes[name].dtype.torch_dtype if scales else torch.int8)
        yield from ((key, (scale_dims(tuple(param.shape)), torch.uint8)) for key in scales)


def _check_tensor(key: str, value: Any, param: torch.Tensor, dims: tuple[int, ...], dtype: torch.dtype | None) -> None:
    layouts = (torch.strided,) if dtype else (torch.strided, torch.sparse_coo)
    if not isinstance(value, torch.Tensor) or value.layout not in layouts or value.is_meta:
        raise InvalidArgumentError(f"{key} is no dense tensor with data")
    if value.shape != dims:
        wanted = f"the param {'has' if dims == param.shape else 'needs'} {dims}"
        raise InvalidArgumentError(f"{key} has shape {tuple(value.shape)}, but {wanted}")
    if dtype and value.dtype is not dtype:
        raise InvalidArgumentError(f"{key} is {value.dtype}; expected {dtype}")
    if not (dtype or (value.is_complex() if param.is_complex() else value.is_floating_point())):
        raise InvalidArgumentError(f"{key} is {value.dtype}, but the param is {param.dtype}")
    if sharding_of(value) != sharding_of(param):
        placed = (sharding_of(each) or "not sharded" for each in (value, param))
        raise InvalidArgumentError("{} is {}, but the param is {}".format(key, *placed))
