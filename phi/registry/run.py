"""`phi.run`: a key, a lookup and a launch."""

from collections.abc import Hashable, Sequence
from typing import Any

from phi.core.dense_tensor import DenseTensor
from phi.core.errors import naming
from phi.core.flags import current_flags
from phi.core.memory.foreign_array import ForeignArray
from phi.core.torch_internals import count_dispatch_modes, graph_break, jit_is_tracing, tensor_matcher
from phi.registry import hooks
from phi.registry.execute.executor import Executor
from phi.registry.execute.guards import check_torch_modes
from phi.registry.execute.list_run import Staged, stage_lists
from phi.registry.execute.shortcut import MISS, shortcut_to
from phi.registry.observe.recorder import Recording, recorder
from phi.registry.plan.cache import cache, remember
from phi.registry.plan.call import Operand
from phi.registry.plan.form import CallForm
from phi.registry.plan.planner import make_plan

# How many plans are tried by shortcut for calls that share a form, attributes and the first tensor's dims.
_RECENT_PLANS = 4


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
        try:
            form = entries[op, *kwargs, *map(type, values)]
        except (KeyError, TypeError):
            form = None
        if form is None:
            form = _new_form(entries, op, tuple(kwargs), values)
        numbers = form.numbers(values) if form.number_names else ()
        static = form.static_key(values)
        if count_dispatch_modes() or jit_is_tracing():
            check_torch_modes(form)
        if form.torch_lead is None:
            if form.op.takes_lists:
                return stage_lists(entries, form, static, values, numbers).run()
            return _execute(*_planned(entries, form, static, values), values, numbers)

        # Reading every tensor's traits from Python would cost more than a launch, so recent plans are tried first.
        try:
            hint = form, static, values[form.torch_lead].shape
        except RuntimeError:
            form.adopt(values)  # names the tensor that has no dims
            raise
        recent = entries.get(hint, ())
        for shortcut in recent:
            if (result := shortcut(values, numbers)) is not MISS:
                return result

        executor, tensors = _planned(entries, form, static, values)
        if matches := tensor_matcher(tensors):
            shortcut = shortcut_to(executor, matches)
            remember(entries, hint, (shortcut, *recent[: _RECENT_PLANS - 1]))
            if (result := shortcut(values, numbers)) is not MISS:
                return result
        return _execute(executor, tensors, values, numbers)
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
            check_torch_modes(form)
        return stage_lists(entries, form, form.static_key(values), values, form.numbers(values), present, recording)
    finally:
        if recording is not None:
            recording.stop()


def form_of(entries: dict[Hashable, Any], op: str, arguments: dict[str, Any]) -> CallForm:
    known = entries.get((op, *arguments, *map(type, arguments.values())))
    return known or _new_form(entries, op, tuple(arguments), tuple(arguments.values()))


def _new_form(entries: dict[Hashable, Any], op: str, keywords: tuple[str, ...], values: tuple[Any, ...]) -> CallForm:
    form = CallForm(op, keywords, values)
    remember(entries, (op, *keywords, *map(type, values)), form)
    return form


def _planned(
    entries: dict[Hashable, Any], form: CallForm, static: Hashable, values: tuple[Any, ...]
) -> tuple[Executor, tuple[Any, ...]]:
    """The call's executor, by its full key; and its tensors."""
    sources = form.adopt(values)
    key = (static, form, *map(_traits, sources))
    executor: Executor | None = entries.get(key)
    if executor is None:
        flags = current_flags()
        with naming(form.name):
            call = form.describe(values, sources)
            executor = Executor(form, call, make_plan(call, flags), flags)
        remember(entries, key, executor)
    return executor, tuple([source.data if isinstance(source, DenseTensor) else source for source in sources])


def _execute(executor: Executor, tensors: tuple[Any, ...], values: tuple[Any, ...], numbers: tuple[Any, ...]) -> Any:
    return executor.execute(values, tensors, tuple([tensor.data_ptr() for tensor in tensors]), numbers)


def _traits(source: DenseTensor | ForeignArray) -> Hashable:
    if isinstance(source, ForeignArray):
        return Operand.of(source)
    data = source.data
    return source.place, data.shape, data.stride(), data.dtype, data.is_neg(), data.is_conj()


hooks.run = run
