"""Make a call as one of the torch ops of `library.py`, so that a tracer or a dispatch mode sees it."""

import itertools
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch

from phi.core.errors import NotFoundError
from phi.core.meta import TensorMeta
from phi.core.place import Backend
from phi.core.torch_internals import is_recording_a_graph
from phi.interop import spelling
from phi.interop.in_torch_ops import BEING_FUSED, is_worth_fusing, run_in_torch_ops
from phi.interop.library import checked_plan, fastest_first, overload_named
from phi.interop.planning import with_few_symbols
from phi.interop.spelling import Promise, Unspellable
from phi.interop.torch_internals import is_compiling_here
from phi.registry.define.definition import Definition
from phi.registry.define.op import Op
from phi.registry.define.table import find_definition
from phi.registry.execute.executor import Bridges, results_of
from phi.registry.execute.guards import host_state
from phi.registry.hooks import MISS
from phi.registry.plan.form import CallForm
from phi.registry.plan.route import Plan
from phi.registry.run import dispatch

_serials = itertools.count(1)

own_spellings: dict[Op, Callable[[dict[str, Any]], Any]] = {}
"""For an op that graphs know by a torch op of its own: makes a call from its arguments that way, or gives MISS."""


def run_through_library(form: CallForm, values: tuple[Any, ...], must: bool) -> Any:
    """Unless it `must`, a call that no text can spell gives MISS."""
    _, call, plan, unknown = checked_plan(form, values)
    assert plan.kernel is not None
    route, tensors = plan.route, form.tensors(values)
    if not unknown and is_worth_fusing(call, plan):
        return run_in_torch_ops(*with_few_symbols(form, values, keeps_numbers=False), BEING_FUSED)
    bridge = Bridges(form, call, plan).of(tensors)  # or it raises, before the graph holds anything
    may_be_stored = torch.compiler.is_exporting() or (is_recording_a_graph() and not is_compiling_here())
    if bridge is not None and (bridge.unasked or (bridge.detours and not may_be_stored)):
        return bridge.run_with_unasked(values)
    own = own_spellings.get(form.op)
    if own and (result := own(dict(zip(form.positions, values, strict=True)))) is not MISS:
        return result

    views = {at: source for at, source in route.aliases.items() if source < len(tensors) and bridge is None}
    new = {at: place for at, place in _new_results(plan).items() if at not in views}
    targets = sorted(chain(route.targets.values(), *route.lists.targets.values()))
    if targets and len(new) > 1:
        return _by_way_of_new_tensors(form, values, plan)
    order = targets + sorted(set(range(len(tensors))).difference(targets))
    promises = [_promise(*place, route.metas[at]) for at, place in new.items()]
    name = form.origin if isinstance(form.origin, str) else form.name
    pins = is_compiling_here() or not _is_current(name, form.definition)
    holds = (must or is_recording_a_graph()) and not torch.compiler.is_exporting()
    try:
        text = spelling.spell(form, values, order, promises, pins, holds)
    except Unspellable:
        if must:
            raise
        return MISS

    listed = [tensors[at] for at in order]
    family = "run_with_host" if plan.key.backend is Backend.GPU and host_state(call, plan) else "run"
    rest = [each for each in values if isinstance(each, torch.SymInt)], next(_serials) if plan.kernel.may_draw else 0
    if targets:
        overload = overload_named(f"{family}_.one" if new else f"{family}_")
        results = [overload(name, text, listed[: len(targets)], listed[len(targets) :], *rest)] * len(new)
    elif new and plan.kernel.may_draw:
        beside = next((each for each in listed if not each.is_cpu), listed[0])
        results = overload_named(f"{family}.seeded")(name, text, listed, *rest, beside)
    else:
        results = overload_named(family)(name, text, listed, *rest) if new else []
    aliases = {at: tensors[source].detach() for at, source in views.items()}
    return results_of(form, plan, values, dict(zip(new, results, strict=True)) | aliases)


def _is_current(name: str, definition: Definition) -> bool:
    try:
        current = find_definition(name)
    except NotFoundError:
        return False
    return (current.op, current.kernels) == (definition.op, definition.kernels)


def _new_results(plan: Plan) -> dict[int, tuple[str, int | None]]:
    """By their positions in the route: the output, and the index in its list."""
    route = plan.route
    items = {at: (name, index) for name, positions in route.lists.results.items() for index, at in enumerate(positions)}
    return {**{at: (name, None) for name, at in route.results.items()}, **items}


def _promise(output: str, index: int | None, meta: TensorMeta) -> Promise:
    return Promise(output, index, meta.dtype.value, fastest_first(meta.strides), f"{meta.place} {meta.dims}")


def _by_way_of_new_tensors(form: CallForm, values: tuple[Any, ...], plan: Plan) -> Any:
    """torch cannot functionalise an op that writes in place and also gives a list. So the graph holds the copies."""
    arguments, route = dict(zip(form.positions, values, strict=True)), plan.route
    results = dispatch(form.definition.others[form.op.name], (), arguments)._asdict()
    with torch.no_grad():
        for output, partner in route.returned_inputs.items():
            if partner in route.targets:
                arguments[partner].copy_(results[output])
            for target, result in (
                zip(arguments[partner], results[output], strict=True) if partner in route.lists.targets else ()
            ):
                target.copy_(result)
            results[output] = arguments[partner]
    return form.op.result_type(**results)
