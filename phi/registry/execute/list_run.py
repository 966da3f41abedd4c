"""Take a call that has lists to its plan. Its key holds no item's shape: one test in C++ compares them all."""

from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from phi.core.dense_tensor import speaks_for_itself
from phi.core.errors import naming
from phi.core.flags import current_flags
from phi.core.tensor_list import TensorList
from phi.core.torch_internals import tensor_matcher
from phi.registry.define.prepared import Addresses, Mask
from phi.registry.execute.list_executor import ListExecutor
from phi.registry.observe.recorder import Recording
from phi.registry.plan.cache import remember, remember_large
from phi.registry.plan.call import Operand
from phi.registry.plan.form import CallForm, kind_of_results
from phi.registry.plan.planner import make_plan

# How many plans are tried by matcher for calls that share a form, attributes, and their lists' lengths.
_RECENT_PLANS = 8

_address = torch.Tensor.data_ptr
_is_nested = attrgetter("is_nested")
_TRAITS = (type, attrgetter("shape", "dtype", "device"), torch.Tensor.stride, torch.Tensor.is_conj, torch.Tensor.is_neg)


class Staged(NamedTuple):
    """A call that has passed every check, and has written nothing yet. Run it before its tensors can change."""

    executor: ListExecutor
    values: tuple[Any, ...]
    tensors: Sequence[Any]
    addresses: Addresses
    numbers: tuple[Any, ...]
    taking_part: Mask | None
    entries: object  # of the cache that its plan is in
    recording: Recording | None  # of its checks, to be resumed

    def run(self) -> Any:
        if self.recording is not None:
            self.recording.resume()
        try:
            return self.executor.execute(self.values, self.tensors, self.addresses, self.numbers, self.taking_part)
        finally:
            if self.recording is not None:
                self.recording.stop()


def stage_lists(
    entries: dict[Hashable, Any],
    form: CallForm,
    static: Hashable,
    values: tuple[Any, ...],
    numbers: tuple[Any, ...],
    present: Sequence[bool] | None = None,
    recording: Recording | None = None,
) -> Staged:
    lists, singles = form.pick_lists(values), form.pick_tensors(values)
    tensors, unvetted = [*singles], [*singles]
    for each in lists:
        if type(each) is TensorList:
            tensors += each.items
        else:
            tensors += each
            unvetted += each
    try:
        addresses = np.fromiter(map(_address, tensors), np.int64, len(tensors))
        plain = not any(map(_is_nested, unvetted))  # one would abort a matcher
    except (TypeError, RuntimeError):
        plain = False

    hint = (form, static, *map(len, lists))
    if plain:
        recent = entries.get(hint, ())
        executor = next((executor for matches, executor in recent if matches(*tensors)), None)
        if executor is None:
            executor = _executor(entries, hint, values, _interned(entries, form, values, tensors), torch.Tensor)
            if all(map(speaks_for_itself, set(map(type, tensors)))) and (matcher := tensor_matcher(tensors)):
                remember_large(entries, hint, ((matcher, executor), *recent[: _RECENT_PLANS - 1]), len(tensors))
    else:
        sources = form.adopt(values)
        operands = [_one_for_all_equal(entries, operand) for operand in map(Operand.of, sources)]
        executor = _executor(entries, hint, values, operands, kind_of_results(type(form.first_tensor(values))))
        tensors = [getattr(source, "data", source) for source in sources]
        addresses = np.array([tensor.data_ptr() for tensor in tensors], np.int64)
    taking_part = None
    if present is not None:
        taking_part = np.ones(len(tensors), bool)
        taking_part[len(singles) :].reshape(len(lists), -1)[:] = present
        addresses *= taking_part
    executor.check(tensors, addresses, numbers, taking_part)
    return Staged(executor, values, tensors, addresses, numbers, taking_part, entries, recording)


def _one_for_all_equal(entries: dict[Hashable, Any], operand: Operand) -> Operand:
    known: Operand | None = entries.get(operand)
    if known is None:
        remember(entries, operand, operand)
    return known or operand


def _interned(
    entries: dict[Hashable, Any], form: CallForm, values: tuple[Any, ...], tensors: Sequence[torch.Tensor]
) -> list[Operand]:
    """One object for all tensors that are alike, so that planning can work on each kind once."""
    traits = list(zip(*(map(trait, tensors) for trait in _TRAITS), strict=True))
    known = {}
    for key, index in dict(zip(traits, range(len(traits)), strict=True)).items():
        if (operand := entries.get(key)) is None:
            operand = Operand.of(form.adopt_one(values, index, tensors[index]))
            remember(entries, key, operand)
        known[key] = operand
    return list(map(known.__getitem__, traits))


def _executor(
    entries: dict[Hashable, Any], hint: tuple[Any, ...], values: tuple[Any, ...], operands: list[Operand], kind: type
) -> ListExecutor:
    key = (*hint, kind, *map(id, operands))  # the executor keeps the operands, and so their ids
    executor: ListExecutor | None = entries.get(key)
    if executor is None:
        form, flags = hint[0], current_flags()
        with naming(form.name):
            call = form.describe(values, operands, kind)
            executor = ListExecutor(form, call, make_plan(call, flags), flags, kind)
        remember_large(entries, key, executor, len(operands))
    return executor
