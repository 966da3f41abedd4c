"""`phi.run`: a key, a lookup and a launch."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from phi.core.dense_tensor import DenseTensor
from phi.core.flags import current_flags
from phi.core.foreign_array import ForeignArray
from phi.core.torch_internals import count_dispatch_modes, graph_break, jit_is_tracing, tensor_matcher
from phi.registry.cache import cache, remember
from phi.registry.call import Operand, naming
from phi.registry.executor import Executor
from phi.registry.form import CallForm
from phi.registry.guards import warn_if_recorded
from phi.registry.list_run import Staged, stage_lists
from phi.registry.planner import make_plan
from phi.registry.recorder import Recording, recorder

# How many plans are tried by matcher for calls that share a form, attributes and the first tensor's dims.
_RECENT_PLANS = 4

_address = torch.Tensor.data_ptr


@graph_break
def run(op: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run an op on torch tensors, NumPy arrays, DenseTensors, DLPack objects or Python numbers.

    Inputs go by position or name, and attributes by name. A trailing underscore on `op` writes the outputs into
    their inputs. `outputs=[names]` computes only those. Several outputs come back as a named tuple, and one bare.
    """
    recording = Recording() if recorder.logs else None
    try:
        entries = cache.entries
        values = (*args, *kwargs.values()) if kwargs else args
        spelling = (op, *kwargs, *map(type, values))
        try:
            form = entries[spelling]
        except (KeyError, TypeError):
            form = None
        if form is None:
            form = _new_form(entries, spelling, tuple(kwargs), values)
        numbers = form.numbers(values)
        static = form.static_key(values)
        if count_dispatch_modes() or jit_is_tracing():
            warn_if_recorded(form)

        if not form.all_torch:
            if form.op.takes_lists:
                return stage_lists(entries, form, static, values, numbers).run()
            sources = form.adopt(values)
            tensors = tuple([source.data if isinstance(source, DenseTensor) else source for source in sources])
            executor = _executor(entries, form, static, values, sources)
            return executor.execute(values, tensors, tuple([tensor.data_ptr() for tensor in tensors]), numbers)

        # Reading every tensor's traits from Python would cost more than a launch, so recent plans are tried first.
        tensors = form.pick_tensors(values)
        try:
            addresses = (*map(_address, tensors),)
        except RuntimeError:
            form.adopt(values)  # names the tensor that is sparse or without storage
            raise
        for tensor in tensors:
            if tensor.is_nested:  # it would abort a matcher
                form.adopt(values)
        hint = (form, static, tensors[0].shape)
        recent = entries.get(hint, ())
        for matches, executor in recent:
            if matches(*tensors):
                return executor.execute(values, tensors, addresses, numbers)

        executor = _executor(entries, form, static, values, form.adopt(values))
        if matcher := tensor_matcher(tensors):
            remember(entries, hint, ((matcher, executor), *recent[: _RECENT_PLANS - 1]))
        return executor.execute(values, tensors, addresses, numbers)
    finally:
        if recording is not None:
            recording.stop()


def stage(op: str, arguments: dict[str, Any], present: Sequence[bool] | None = None) -> Staged:
    """The checks of a call to an op with lists, apart from its writes. So several calls can pass before any runs.

    `present` picks the indices of equally long lists that are to take part. The plan is that of all of them, so
    another choice needs no new one. Such a call may run only if its executor `leaves_out`.
    """
    recording = Recording() if recorder.logs else None
    try:
        entries = cache.entries
        values = tuple(arguments.values())
        form = form_of(entries, op, arguments)
        if count_dispatch_modes() or jit_is_tracing():
            warn_if_recorded(form)
        return stage_lists(entries, form, form.static_key(values), values, form.numbers(values), present, recording)
    finally:
        if recording is not None:
            recording.stop()


def form_of(entries: dict[Hashable, Any], op: str, arguments: dict[str, Any]) -> CallForm:
    spelling = (op, *arguments, *map(type, arguments.values()))
    return entries.get(spelling) or _new_form(entries, spelling, tuple(arguments), tuple(arguments.values()))


def _new_form(
    entries: dict[Hashable, Any], spelling: tuple[Any, ...], keywords: tuple[str, ...], values: tuple[Any, ...]
) -> CallForm:
    form = CallForm(spelling[0], keywords, values)
    remember(entries, spelling, form)
    return form


def _executor(
    entries: dict[Hashable, Any],
    form: CallForm,
    static: Hashable,
    values: tuple[Any, ...],
    sources: list[DenseTensor | ForeignArray],
) -> Executor:
    key = (static, form, *map(_traits, sources))
    executor: Executor | None = entries.get(key)
    if executor is None:
        flags = current_flags()
        with naming(form.name):
            call = form.describe(values, sources)
            executor = Executor(form, call, make_plan(call, flags), flags)
        remember(entries, key, executor)
    return executor


def _traits(source: DenseTensor | ForeignArray) -> Hashable:
    if isinstance(source, ForeignArray):
        return Operand.of(source)
    data = source.data
    return source.place, data.shape, data.stride(), data.dtype, data.is_neg(), data.is_conj()
