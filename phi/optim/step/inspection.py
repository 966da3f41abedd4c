"""Look at each param in Python: give it the state that it needs now, or name what is wrong with it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from phi.core.errors import PhiError, UnsupportedError, naming
from phi.core.memory.backing import check_can_allocate
from phi.optim.define.rule import Rule
from phi.optim.options import Group, checked_options
from phi.optim.state.fitting import fitted
from phi.optim.state.keys import State, check_fits, refuse_small_forms
from phi.optim.step.batches import Scope, check_grad, in_scope
from phi.registry.define.source import caller


@contextmanager
def new_state_undone_on_failure(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """State for only some params would hold on to memory that has just run out, and look like a step to other tools."""
    had_state = {id(key) for key, state in optimizer.state.items() if state}
    try:
        yield
    except BaseException:
        for group in optimizer.param_groups:
            for param in group["params"]:
                if id(param) not in had_state:
                    optimizer.state.pop(param, None)
        raise


def inspect(optimizer: Any, scope: Scope, capturing: bool) -> list[list[int]]:
    """For each group, the indices of the params that take part."""
    with naming(type(optimizer).__name__):
        check_can_allocate()
    known = []
    for number, group in enumerate(optimizer.param_groups):
        group.update(checked_options(group))
        rule, options, chosen = optimizer._phi_rule_for(group), optimizer._phi_starting(group), []
        with naming(type(optimizer).__name__):
            refuse_small_forms(rule, group)
        for index in in_scope(group["params"], scope):
            try:
                if _admit(optimizer, group["params"][index], rule, options, capturing):
                    chosen.append(index)
            except PhiError as error:
                name = group["param_names"][index] if "param_names" in group else f"{index} of group {number}"
                raise type(error)(f"{type(optimizer).__name__}: param {name}: {error}") from None
        known.append(chosen)
    return known


def _admit(optimizer: torch.optim.Optimizer, param: torch.Tensor, rule: Rule, group: Group, capturing: bool) -> bool:
    """Whether a param joins a batch. One that has had a grad stays in, since it may well have one again."""
    state = optimizer.state.get(param) or {}
    if param.grad is None:
        with suppress(PhiError):
            return bool(state) and _is_unchanged(state, _checked_state(param, param, state, rule, group))
        return False
    check_grad(param.grad, rule, group)
    new = _checked_state(param, param.grad, state, rule, group)
    if capturing and not _is_unchanged(state, new):
        raise UnsupportedError("each replay of the graph would make its state anew; step once before capturing")
    for key, old in state.items():
        if new.get(key) is not old and type(old) is torch.Tensor and old.is_cpu and old.is_shared():
            form = f"as {new[key].dtype} on {new[key].device}" if key in new else "in another form"
            message = f"{key} leaves shared memory, since a step needs it {form}"
            warnings.warn(f"{type(optimizer).__name__}: {message}", stacklevel=caller()[1])
    if state.keys() - new:
        optimizer.state[param] = new  # at once, since an interrupt must leave one whole format
    else:
        optimizer.state[param].update(new)
    return True


def _checked_state(param: torch.Tensor, grad: torch.Tensor, state: State, rule: Rule, group: Group) -> State:
    check_steppable(param, grad)
    if rule.on_matrices and param.is_complex():
        raise UnsupportedError("it is complex, and this optimizer does not support complex parameters")
    if state:
        check_fits(state, param, rule)
    return fitted(state, param, rule, group)


def _is_unchanged(state: State, new: State) -> bool:
    return all(value is state.get(key) for key, value in new.items())


def check_steppable(param: torch.Tensor, grad: torch.Tensor) -> None:
    if param.layout is not torch.strided or param.is_nested:
        raise UnsupportedError("it is sparse or nested; expected a dense param")
    if grad.layout not in (torch.strided, torch.sparse_coo) or grad.is_nested:
        raise UnsupportedError(
            f"its grad is {'nested' if grad.is_nested else grad.layout}; expected a dense or COO one"
        )
    if not (param.is_floating_point() or param.is_complex()) or param.dtype.itemsize == 1:
        raise UnsupportedError(f"it is {param.dtype}; expected a floating or complex dtype of 16 bits or more")
    if not (param.is_cpu or param.is_cuda):
        raise UnsupportedError(f"it is on {param.device}; expected a CPU or a CUDA device")
    if (grad.shape, grad.device) != (param.shape, param.device):
        shapes = (f"{tuple(each.shape)} on {each.device}" for each in (param, grad))
        raise UnsupportedError("it is {}, but its grad is {}".format(*shapes))
    if any(placement.is_partial() for placement in getattr(param, "placements", ())):
        raise UnsupportedError("it is a partial sum; expected a sharded or replicated DTensor")
