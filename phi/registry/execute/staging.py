"""Take any call to its executor and through its checks, without writing anything."""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from phi.core.dense_tensor import DenseTensor, speaks_for_itself
from phi.core.errors import naming
from phi.core.flags import current_flags
from phi.core.memory.foreign import Foreign
from phi.core.tensor_list import TensorList
from phi.core.torch_internals import count_dispatch_modes, is_wrapper_type
from phi.registry.define.prepared import Addresses, Mask
from phi.registry.execute.executor import Executor
from phi.registry.observe.recorder import Recording
from phi.registry.plan.cache import Shelves
from phi.registry.plan.call import Operand, describe
from phi.registry.plan.form import CallForm
from phi.registry.plan.planner import make_plan
from phi.registry.plan.torch_internals import tensor_matcher

# How many plans are tried by matcher for calls that share a form, attributes, and their lists' lengths.
_RECENT_PLANS = 8

_address = torch.Tensor.data_ptr
_is_nested = attrgetter("is_nested")
_TRAITS = (type, attrgetter("shape", "dtype", "device"), torch.Tensor.stride, torch.Tensor.is_conj, torch.Tensor.is_neg)


class Staged(NamedTuple):
    """A call that has passed every check. Run it before its tensors can change."""

    executor: Executor
    values: tuple[Any, ...]
    tensors: Sequence[Any]
    addresses: Addresses
    numbers: tuple[Any, ...]
    taking_part: Mask | None
    bridge: Any
    shelves: Shelves  # that its plan is on
    recording: Recording | None  # of its checks, to be resumed

    def run(self) -> Any:
        executor, values, bridge = self.executor, self.values, self.bridge
        if bridge is not None and bridge.detours:
            return bridge.run_with_unasked(values)
        addresses = self.addresses if executor.call.lists else tuple(self.addresses.tolist())
        if self.recording is not None:
            self.recording.resume()
        try:
            result = executor.execute(executor.invoke, values, self.tensors, addresses, self.numbers, self.taking_part)
        finally:
            if self.recording is not None:
                self.recording.stop()
        return result if bridge is None else bridge.record(result, self.numbers, self.tensors)


class Found(NamedTuple):
    executor: Executor
    tensors: Sequence[Any]  # torch's, or `Foreign` ones
    addresses: Addresses


def recent_executor(shelves: Shelves, form: CallForm, values: tuple[Any, ...]) -> Found | None:
    """For a call with lists. Its key holds no item's shape: one test in C++ compares them all."""
    recent = None if count_dispatch_modes() else shelves.plans.get(_hint(form, values))
    if recent and (plain := _plain_tensors(form, values)):
        for matches, executor in recent:
            if matches(*plain[0]):
                return Found(executor, *plain)
    return None


def find_executor(shelves: Shelves, form: CallForm, values: tuple[Any, ...]) -> Found:
    """By the call's full key. It is planned if it is new."""
    hint = _hint(form, values)
    if plain := form.op.takes_lists and _plain_tensors(form, values):
        tensors, addresses = plain
        traits: list[Any] = list(zip(*(map(trait, tensors) for trait in _TRAITS), strict=True))
        operands = _interned(shelves, traits, lambda at: form.adopt_one(values, at, tensors[at]))
    else:
        sources = form.adopt(values)
        tensors = [source.data if isinstance(source, DenseTensor) else source for source in sources]
        addresses = np.array([tensor.data_ptr() for tensor in tensors], np.int64)
        operands = _interned(shelves, list(map(_traits, sources)), sources.__getitem__)

    key = (*hint, form.result_kind(values), *map(id, operands))  # the executor keeps the operands, and so their ids
    weight = 1 + len(operands) // Shelves.ITEMS_PER_PLAN
    executor: Executor | None = shelves.plans.get(key)
    if executor is None:
        flags = current_flags()
        with naming(form.name):
            call = describe(form, values, operands)
            executor = Executor(form, call, make_plan(call, flags), flags)
        shelves.plans.keep(key, executor, weight)
    if plain and all(map(speaks_for_itself, set(map(type, tensors)))) and (matcher := tensor_matcher(tensors)):
        shelves.plans.keep(hint, ((matcher, executor), *shelves.plans.get(hint, ())[: _RECENT_PLANS - 1]), weight)
    return Found(executor, tensors, addresses)


def checked(
    shelves: Shelves,
    found: Found,
    values: tuple[Any, ...],
    numbers: tuple[Any, ...],
    present: Sequence[bool] | None = None,
    recording: Recording | None = None,
) -> Staged:
    executor, tensors, addresses = found
    taking_part = None
    if present is not None:
        taking_part = np.ones(len(tensors), bool)
        taking_part[len(executor.form.tensor_names) :].reshape(len(executor.form.list_names), -1)[:] = present
        addresses *= taking_part
    bridge = executor.check(tensors, addresses, numbers, taking_part)
    return Staged(executor, values, tensors, addresses, numbers, taking_part, bridge, shelves, recording)


def _hint(form: CallForm, values: tuple[Any, ...]) -> tuple[Any, ...]:
    return form, form.static_key(values), *map(len, form.pick_lists(values))


def _plain_tensors(form: CallForm, values: tuple[Any, ...]) -> tuple[list[torch.Tensor], Addresses] | None:
    """With their addresses, if all are torch tensors that a matcher can take."""
    tensors = list(form.pick_tensors(values))
    unvetted = list(tensors)
    for each in form.pick_lists(values):
        if type(each) is TensorList:
            tensors += each.items
        else:
            tensors += each
            unvetted += each
    try:
        if tensors and is_wrapper_type(type(tensors[-1])):  # a fake tensor warns if it is asked for its address
            return None
        addresses = np.fromiter(map(_address, tensors), np.int64, len(tensors))
        return None if any(map(_is_nested, unvetted)) else (tensors, addresses)
    except (AttributeError, TypeError, RuntimeError):
        return None


def _traits(source: DenseTensor | Foreign) -> Hashable:
    if isinstance(source, Foreign):
        return Operand.of(source)
    data = source.data
    return source.place, data.shape, data.stride(), data.dtype, data.is_neg(), data.is_conj()


def _interned(shelves: Shelves, traits: Sequence[Hashable], source_at: Callable[[int], Any]) -> list[Operand]:
    """One object for all tensors that are alike, so that planning can work on each of those once."""
    known = {}
    for key, position in dict(zip(traits, range(len(traits)), strict=True)).items():
        if (operand := shelves.plans.get(key)) is None:
            operand = Operand.of(source_at(position))
            shelves.plans.keep(key, operand)
        known[key] = operand
    return list(map(known.__getitem__, traits))
