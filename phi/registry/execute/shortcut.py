"""The repeated call on torch tensors, printed as a function that has only the steps which its plan needs.

Python spends more on looping over two tensors than on looking at them, so the printed code has no loop. It holds
positions alone, and no text of a user's. It decides nothing: a call that looks unusual goes the full way.

One of Dynamo's guards compares the tensors with the plan's in C++, since reading their dims, strides, dtypes and
devices from Python costs more than a launch. The conditions are printed from `guards.py`.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from phi.core.support.printed_code import define_function
from phi.core.torch_internals import (
    PROFILER_IS_ON,
    current_gpu,
    forward_ad_may_be_on,
    increment_versions,
    profiler_state,
)
from phi.registry.execute.executor import Executor
from phi.registry.execute.guards import LACKS_MEMORY
from phi.registry.hooks import MISS
from phi.registry.observe.recorder import recorder
from phi.registry.plan.torch_internals import Matcher

Shortcut = Callable[[tuple[Any, ...], tuple[Any, ...]], Any]
"""From a call's values and checked numbers to its result; or to MISS, with nothing done, if it has another plan."""

Bind = Callable[..., Shortcut]
"""Takes a matcher, the tensors' spans, and an invocation's `invoke`, `launch` and each of its `allocators`."""

_NAMES = {
    "MISS": MISS,
    "current_gpu": current_gpu,
    "forward_ad_may_be_on": forward_ad_may_be_on,
    "increment_versions": increment_versions,
    "is_grad_enabled": torch.is_grad_enabled,
    "new_tuple": tuple.__new__,
    "on_gpu": torch.cuda.device,
    "profiler_state": profiler_state,
    "recorder": recorder,
}


class _Steps(NamedTuple):
    """All that the source depends on. Plans share a few dozen of these."""

    tensors: tuple[int, ...]  # their positions among the values
    is_generic: bool  # the executor's own plan is for other sizes
    gpu: int | None
    minds_gradients: bool
    checks_call: bool
    itemsizes: tuple[tuple[int, int], ...]  # among the tensors: of those whose memory is touched
    targets: tuple[int, ...]
    new: int | None  # how many results to allocate, if there is nothing else to do but launch
    results: tuple[str, ...]


def shortcut_to(executor: Executor, matches: Matcher, in_full: Callable[[tuple[Any, ...]], Any]) -> Shortcut:
    """`matches` tells whether other tensors are like those that the plan was made for."""
    invoke, launch, allocators, _ = executor.invocation
    return binder_of(executor, in_full, False)(
        matches, tuple(executor.memory.spans.tolist()), invoke, launch, *allocators
    )


def binder_of(executor: Executor, in_full: Callable[[tuple[Any, ...]], Any], is_generic: bool) -> Bind:
    """`in_full` makes a call from its values, without any shortcut."""
    form, route, invocation = executor.form, executor.plan.route, executor.invocation
    results = {name: f"values[{form.positions[partner]}]" for name, partner in route.returned_inputs.items()}
    results |= {name: f"t{position}" for name, position in route.results.items()}
    steps = _Steps(
        tuple(form.positions[name] for name in form.tensor_names),
        is_generic,
        executor.gpu,
        executor.minds_gradients,
        executor.has_call_checks,
        tuple((at, route.metas[at].dtype.itemsize) for at in executor.memory.sized),
        tuple(route.targets.values()),
        None if invocation.invoke else len(invocation.allocators),
        tuple(results.get(name, "None") for name in form.op.outputs),
    )
    return partial(_printed(steps), executor, in_full)


def matching(positions: Sequence[int], otherwise: str) -> Iterator[str]:
    """Lines that take the tensors t0, t1, ... and their addresses out of `values`, and apply `matches` to them."""
    given = range(len(positions))
    yield from (f"t{at} = values[{position}]" for at, position in enumerate(positions))
    # A sparse tensor has no address. It would abort the matcher, as would a nested one.
    yield "try:"
    yield f"    addresses = {_each('t{}.data_ptr()', given)}"
    yield "except RuntimeError:"
    yield f"    return {otherwise}"
    yield f"if {_any('t{}.is_nested', given)} or not matches({_each('t{}', given)}):"
    yield f"    return {otherwise}"


@functools.lru_cache(maxsize=1024)
def _printed(steps: _Steps) -> Callable[..., Any]:
    lines = (
        f"def bind(executor, in_full, matches, spans, invoke, launch, {_each('allocate{}', range(steps.new or 0))}):",
        *["    cleared = set()"] * bool(steps.targets),
        "    def shortcut(values, numbers):",
        *(f"        {line}" for line in (*matching(steps.tensors, "MISS"), *_checks(steps), *_execution(steps))),
        "    return shortcut",
    )
    return define_function("bind", "\n".join(lines) + "\n", _NAMES)


def _checks(steps: _Steps) -> Iterator[str]:
    """Those of `Executor.check`, in its order."""
    given = range(len(steps.tensors))
    if steps.is_generic:
        yield "if recorder.logs:"  # a trace shows the plan for these very sizes
        yield "    return MISS"
    if steps.gpu is not None:
        yield f"if current_gpu() != {steps.gpu}:"
        yield f"    with on_gpu({steps.gpu}):"
        yield "        return shortcut(values, numbers)"
    unusual = [
        LACKS_MEMORY.format(
            address=f"addresses[{at}]",
            offset=f"t{at}.storage_offset()",
            itemsize=itemsize,
            held=f"len(t{at}.untyped_storage())",
            span=f"spans[{at}]",
        ).replace(" | ", " or ")
        for at, itemsize in steps.itemsizes
    ]
    yield f"if {' or '.join(unusual + ['forward_ad_may_be_on()'] * steps.minds_gradients) or False}:"
    yield "    return in_full(values)"
    if steps.targets:
        yield "if addresses not in cleared:"
        yield f"    executor.memory.clear(({_each('t{}', given)}), addresses, spans, cleared)"
    if steps.minds_gradients:
        yield "bridge = None"
        yield f"if ({_any('t{}.requires_grad', given)}) and is_grad_enabled():"
        yield f"    bridge = executor.bridges[{_each('t{}.requires_grad', given)}]"
        yield "    if bridge.detours:"
        yield "        return bridge.run_with_unasked(values)"
    if steps.checks_call:
        yield "executor.check_call(numbers)"


def _execution(steps: _Steps) -> Iterator[str]:
    count = len(steps.tensors)
    tensors = _each("t{}", range(count))
    if steps.new is None:
        yield f"result = executor.execute(invoke, values, ({tensors}), addresses, numbers)"
    else:
        new = range(count, count + steps.new)
        if steps.targets:
            yield f"increment_versions(({_each('t{}', steps.targets)}))"
        yield from (f"t{at} = allocate{at - count}()" for at in new)
        if new:
            yield f"addresses += {_each('t{}.data_ptr()', new)}"
        arguments = f"({tensors}{_each('t{}', new)}), addresses, numbers"
        yield f"if recorder.logs or profiler_state[{PROFILER_IS_ON!r}]:"
        yield f"    executor.observer.run(launch, {arguments})"
        yield "else:"
        yield f"    launch({arguments})"
        several = f"new_tuple(executor.form.op.result_type, ({', '.join(steps.results)}))"
        yield f"result = {steps.results[0] if len(steps.results) == 1 else several}"
    if steps.minds_gradients:
        yield "if bridge is not None:"
        yield f"    return bridge.record(result, numbers, ({tensors}))"
    yield "return result"


def _each(template: str, positions: Iterable[int]) -> str:
    return "".join(f"{template.format(at)}, " for at in positions)


def _any(template: str, positions: Iterable[int]) -> str:
    return " or ".join(map(template.format, positions))
