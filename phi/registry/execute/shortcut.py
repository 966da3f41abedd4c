"""The repeated call on torch tensors, printed as a function that has only the steps which its plan needs.

Python spends more on looping over two tensors than on looking at them, so the printed code has no loop. It holds
positions alone, and no text of a user's. Whatever is unusual about a call, it leaves to `Executor.execute`.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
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
from phi.registry.observe.recorder import recorder

MISS = object()
Shortcut = Callable[[tuple[Any, ...], tuple[Any, ...]], Any]
"""From a call's values and checked numbers to its result; or to MISS, with nothing done, if it has another plan."""

_NAMES = {
    "MISS": MISS,
    "current_gpu": current_gpu,
    "forward_ad_may_be_on": forward_ad_may_be_on,
    "increment_versions": increment_versions,
    "is_grad_enabled": torch.is_grad_enabled,
    "new_tuple": tuple.__new__,
    "profiler_state": profiler_state,
    "recorder": recorder,
}


class _Steps(NamedTuple):
    """All that the source depends on. Plans share a few dozen of these."""

    tensors: tuple[int, ...]  # their positions among the values
    launches: bool  # there is nothing to do but allocate the results, and launch
    gpu: int | None
    minds_gradients: bool
    checks_call: bool
    sized: tuple[int, ...]  # among the tensors: those whose memory is touched
    versioned: tuple[int, ...]
    new: int
    results: tuple[str, ...]


def shortcut_to(executor: Executor, matches: Callable[..., bool]) -> Shortcut:
    """`matches` tells whether other tensors are like those that the plan was made for."""
    form, route = executor.form, executor.plan.route
    direct = executor.direct
    allocators = [allocate for _, allocate in direct.new] if direct else []
    results = {name: f"values[{form.positions[partner]}]" for name, partner in route.returned_inputs.items()}
    results |= {name: f"t{position}" for name, position in route.results.items()}
    steps = _Steps(
        tuple(form.positions[name] for name in form.tensor_names),
        direct is not None,
        executor.gpu,
        executor.minds_gradients,
        executor.has_call_checks,
        tuple(at for at, *_ in executor.memory.sized),
        tuple(route.targets.values()),
        len(allocators),
        tuple(results.get(name, "None") for name in form.op.outputs),
    )
    shortcut: Shortcut = _binder(steps)(executor, matches, direct and direct.launch, *allocators)
    return shortcut


@functools.lru_cache(maxsize=1024)
def _binder(steps: _Steps) -> Callable[..., Any]:
    lines = (
        f"def bind(executor, matches, launch, {_each('allocate{}', range(steps.new))}):",
        "    cleared = executor.memory.cleared",
        f"    [{_each('(_, itemsize{0}, span{0})', steps.sized)}] = executor.memory.sized",
        "    def shortcut(values, numbers):",
        *(f"        {line}" for line in _body(steps)),
        "    return shortcut",
    )
    return define_function("bind", "\n".join(lines) + "\n", _NAMES)


def _body(steps: _Steps) -> Iterator[str]:
    given = range(len(steps.tensors))
    tensors = _each("t{}", given)
    in_full = f"return executor.execute(values, ({tensors}), addresses, numbers)"

    yield from (f"t{at} = values[{position}]" for at, position in enumerate(steps.tensors))
    # A sparse tensor has no address. It would abort the matcher, as would a nested one.
    yield "try:"
    yield f"    addresses = {_each('t{}.data_ptr()', given)}"
    yield "except RuntimeError:"
    yield "    return MISS"
    yield f"if {_any('t{}.is_nested', given)} or not matches({tensors}):"
    yield "    return MISS"
    if not steps.launches:
        yield in_full
        return

    if steps.gpu is not None:
        yield f"if current_gpu() != {steps.gpu}:"
        yield f"    {in_full}"
    if steps.minds_gradients:
        yield f"if ({_any('t{}.requires_grad', given)}) and is_grad_enabled() or forward_ad_may_be_on():"
        yield f"    {in_full}"
    is_short = "len(t{0}.untyped_storage()) < t{0}.storage_offset() * itemsize{0} + span{0}"
    yield f"if addresses not in cleared or {_any(is_short, steps.sized) or False}:"
    yield f"    executor.memory.check(({tensors}), addresses)"
    if steps.checks_call:
        yield "executor.check_call(numbers)"

    new = range(len(given), len(given) + steps.new)
    if steps.versioned:
        yield f"increment_versions(({_each('t{}', steps.versioned)}))"
    yield from (f"t{at} = allocate{at - len(given)}()" for at in new)
    if new:
        yield f"addresses += {_each('t{}.data_ptr()', new)}"
    arguments = f"({tensors}{_each('t{}', new)}), addresses, numbers"
    yield f"if recorder.logs or profiler_state[{PROFILER_IS_ON!r}]:"
    yield f"    executor.observer.run(launch, {arguments})"
    yield "else:"
    yield f"    launch({arguments})"
    if len(steps.results) == 1:
        yield f"return {steps.results[0]}"
    else:
        yield f"return new_tuple(executor.form.op.result_type, ({', '.join(steps.results)}))"


def _each(template: str, positions: Iterable[int]) -> str:
    return "".join(f"{template.format(at)}, " for at in positions)


def _any(template: str, positions: Iterable[int]) -> str:
    return " or ".join(map(template.format, positions))
