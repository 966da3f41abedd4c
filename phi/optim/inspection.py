"""Look at each param in Python: give it the state that it needs now, or name what is wrong with it."""

import warnings
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress

import torch

from phi.core.errors import PhiError, UnsupportedError, naming
from phi.core.memory.backing import check_can_allocate
from phi.optim.batches import Batches
from phi.optim.options import Group, checked_options, stepped_with
from phi.optim.state import State, check_fits, fitted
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


def inspect(optimizer: torch.optim.Optimizer, capturing: bool, fsdp_groups: Mapping[int, Hashable]) -> list[Batches]:
    with naming(type(optimizer).__name__):
        check_can_allocate()
    known, first = [], 0
    for number, group in enumerate(optimizer.param_groups):
        group.update(checked_options(group))
        options, chosen = stepped_with(group, optimizer), []
        for index, param in enumerate(group["params"]):
            try:
                if _admit(optimizer, param, options, capturing):
                    chosen.append(index)
            except PhiError as error:
                name = group["param_names"][index] if "param_names" in group else f"{index} of group {number}"
                raise type(error)(f"{type(optimizer).__name__}: param {name}: {error}") from None
        known.append(Batches(group, options, chosen, first, fsdp_groups))
        first += len(group["params"])
    return known


def _admit(optimizer: torch.optim.Optimizer, param: torch.Tensor, group: Group, capturing: bool) -> bool:
    """Whether a param joins a batch. One that has had a grad stays in, since it may well have one again."""
    state = optimizer.state.get(param) or {}
    if param.grad is None:
        with suppress(PhiError):
            return bool(state) and _is_unchanged(state, _checked_state(param, param, state, group))
        return False
    new = _checked_state(param, param.grad, state, group)
    if capturing and not _is_unchanged(state, new):
        raise UnsupportedError("each replay of the graph would make its state anew; step once before capturing")
    for key, old in state.items():
        if new[key] is not old and type(old) is torch.Tensor and old.is_cpu and old.is_shared():
            message = f"{key} leaves shared memory, since a step needs it as {new[key].dtype} on {param.device}"
            warnings.warn(f"{type(optimizer).__name__}: {message}", stacklevel=caller()[1])
    optimizer.state[param].update(new)
    return True


def _checked_state(param: torch.Tensor, grad: torch.Tensor, state: State, group: Group) -> State:
    _check_steppable(param, grad)
    if state:
        check_fits(state, param)
    return fitted(state, param, group)


def _is_unchanged(state: State, new: State) -> bool:
    return all(value is state.get(key) for key, value in new.items())


def _check_steppable(param: torch.Tensor, grad: torch.Tensor) -> None:
    for name, tensor in (("grad", grad), ("param", param)):
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise UnsupportedError(f"its {name} is sparse or nested; for sparse gradients see torch.optim.SparseAdam")
    if not (param.is_floating_point() or param.is_complex()) or param.dtype.itemsize == 1:
        raise UnsupportedError(f"it is {param.dtype}; expected a floating or complex dtype of 16 bits or more")
    if not (param.is_cpu or param.is_cuda):
        raise UnsupportedError(f"it is on {param.device}; expected a CPU or a CUDA device")
    if (grad.shape, grad.device) != (param.shape, param.device):
        shapes = (f"{tuple(each.shape)} on {each.device}" for each in (param, grad))
        raise UnsupportedError("it is {}, but its grad is {}".format(*shapes))
    if any(placement.is_partial() for placement in getattr(param, "placements", ())):
        raise UnsupportedError("it is a partial sum; expected a sharded or replicated DTensor")
