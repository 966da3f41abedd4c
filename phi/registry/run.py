"""`phi.run`: bind a call, find its plan, and execute it."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from torch.compiler import is_dynamo_compiling

from phi.core.torch_internals import count_dispatch_modes, graph_break, is_recording_a_graph, is_watched
from phi.registry import hooks
from phi.registry.define.definition import Definition
from phi.registry.execute.generic import generalise
from phi.registry.execute.guards import check_torch_modes
from phi.registry.execute.shortcut import shortcut_to
from phi.registry.execute.staging import Found, Staged, checked, find_executor, recent_executor
from phi.registry.hooks import MISS
from phi.registry.observe.recorder import Recording, recorder
from phi.registry.plan.cache import Shelves, cache
from phi.registry.plan.form import CallForm, form_of
from phi.registry.plan.torch_internals import tensor_matcher

# How many plans are tried by shortcut for calls that share a form, attributes and the first tensor's dims.
_RECENT_PLANS = 4


def run(op: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run an op on torch tensors, NumPy arrays, `DenseTensor`s, DLPack objects or Python numbers.

    Inputs go by position or by name, and attributes by name. A single output is returned as it is, and several as a
    named tuple. `outputs=[names]` computes only those outputs, and the others are None. An underscore at the end of
    `op` makes the call write its outputs into its inputs.
    """
    if is_dynamo_compiling():
        return hooks.in_compiled_code(op, args, kwargs)
    return dispatch(op, args, kwargs)


@graph_break
def dispatch(op: str | Definition, args: tuple[Any, ...], kwargs: dict[str, Any], may_divert: bool = True) -> Any:
    """The same for a name or for one definition. Unless it `may_divert`, the call runs on its tensors' memory."""
    recording = Recording() if recorder.logs else None
    try:
        shelves = cache.shelves
        values = (*args, *kwargs.values()) if kwargs else args
        try:
            form = shelves.forms[op, *kwargs, *map(type, values)]
        except (KeyError, TypeError):
            form = None
        if form is None:
            form = form_of(shelves, op, kwargs, values)
        if form.torch_lead is None or count_dispatch_modes():
            return _run_in_full(shelves, form, may_divert, values)

        # Reading every tensor's traits from Python would cost more than a launch, so recent plans are tried first.
        numbers = form.numbers(values) if form.number_names else ()
        static = form.static_key(values)
        try:
            recent = shelves.shortcuts.get(hint := (form, static, values[form.torch_lead].shape), ())
        except (RuntimeError, TypeError):  # it has no dims, or symbolic ones
            hint, recent = None, ()
        for shortcut in recent:
            if (result := shortcut(values, numbers)) is not MISS:
                return result
        for instantiate in shelves.generic.get((form, static), ()) if hint and recording is None else ():
            if shortcut := instantiate(values):
                shelves.shortcuts.keep(hint, (shortcut, *recent[: _RECENT_PLANS - 1]))
                if (result := shortcut(values, numbers)) is not MISS:
                    return result
        return _run_in_full(shelves, form, may_divert, values, numbers, hint)
    finally:
        if recording is not None:
            recording.stop()


def stage(op: str | Definition, arguments: dict[str, Any], present: Sequence[bool] | None = None) -> Staged:
    """The checks of a call to an op with lists, apart from its writes. So several calls can pass before any runs.

    `present` picks the indices of equally long lists that are to take part. The plan is that of all of them, so
    another choice needs no new one. Such a call may run only if its executor `leaves_out`.
    """
    recording = Recording() if recorder.logs else None
    try:
        shelves, values = cache.shelves, tuple(arguments.values())
        form = form_of(shelves, op, arguments, values)
        numbers = form.numbers(values)
        found = recent_executor(shelves, form, values) or _find(shelves, form, values)
        return checked(shelves, found, values, numbers, present, recording)
    finally:
        if recording is not None:
            recording.stop()


def _run_in_full(
    shelves: Shelves,
    form: CallForm,
    may_divert: bool,
    values: tuple[Any, ...],
    numbers: tuple[Any, ...] | None = None,
    hint: Hashable = None,
) -> Any:
    """Given a `hint`, it leaves a shortcut there."""
    found = recent_executor(shelves, form, values) if form.list_names and not form.has_symbols else None
    if found is None and may_divert and (result := hooks.divert(form, values)) is not MISS:
        return result
    numbers = form.numbers(values) if numbers is None else numbers
    found = found or _find(shelves, form, values)
    if hint is not None and not found.executor.has_foreign and (matches := tensor_matcher(found.tensors)):
        executor, in_full = found.executor, partial(_run_again_in_full, form)
        shortcut = shortcut_to(executor, matches, in_full)
        recent = shelves.shortcuts.get(hint, ())[: _RECENT_PLANS - 1]
        shelves.shortcuts.keep(hint, (shortcut, *recent), Shelves.SHORTCUTS_PER_PLAN)
        generalise(shelves, executor, values, in_full)
        if (result := shortcut(values, numbers)) is not MISS:
            return result
    return checked(shelves, found, values, numbers).run()


def _run_again_in_full(form: CallForm, values: tuple[Any, ...]) -> Any:
    return _run_in_full(cache.shelves, form, True, values)


def _find(shelves: Shelves, form: CallForm, values: tuple[Any, ...]) -> Found:
    if is_watched() or is_recording_a_graph():
        check_torch_modes(form.name)
    return find_executor(shelves, form, values)


hooks.dispatch = dispatch
