"""`bench`: a kernel's time against the op's other kernels, and against a copy of as many bytes."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from phi.core.errors import InvalidArgumentError, NotFoundError, naming
from phi.core.meta import TensorMeta
from phi.core.place import HOST, Backend, Place
from phi.registry.define.kernel import Kernel
from phi.registry.define.op import Op
from phi.registry.define.table import find_definition, list_kernels
from phi.registry.plan.form import CallForm
from phi.registry.plan.route import Plan
from phi.testing.calls.pinned import Pinned, pin
from phi.testing.calls.samples import Arguments
from phi.testing.calls.targets import NO_GPU, has_gpu, kernels_named_by, places_for
from phi.testing.checker.references import FunctionReference, NoAnswer, first_line
from phi.testing.timer.bench_data import Copies, generated
from phi.testing.timer.bench_report import Benchmark, KernelTiming, by_reason
from phi.testing.timer.timing import Work, copy_of, cpu_clock, device_clock, race

COPY = "plain copy"
ROUNDS = 15
_OPTIONS = ("elements", "dtype", "device", "rounds", "inplace", "reference")
_SAMPLE_SECONDS, _MOST_CALLS = 2e-3, 20


def bench(kernel: Kernel | Op | str, /, *args: Any, **kwargs: Any) -> Benchmark:
    """Time every kernel of the op that takes the call, on copies of `phi.run`'s arguments or on generated ones.

    The options are `rounds`, `inplace`, a `reference` to time as well, which is a function as for `check`, and for
    generated arguments `elements`, `dtype` and `device`. Where the op has an argument of such a name, it is the op's.
    """
    kernels = kernels_named_by(kernel)
    if not kernels:
        raise NotFoundError(f"bench: {kernel} has no kernels")
    options = {
        name: kwargs.pop(name) for name in _OPTIONS if name in kwargs and name not in kernels[0].schema.argument_names
    }
    return bench_with(kernel, args, kwargs, **options)


def bench_with(
    target: Kernel | Op | str,
    args: Sequence[Any],
    kwargs: Arguments,
    *,
    elements: int | None = None,
    dtype: Any = None,
    device: Any = None,
    rounds: int = ROUNDS,
    inplace: bool = False,
    reference: Callable[..., Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Benchmark:
    """`bench`, with the options apart from the call's arguments. A `Sample` may stand for a tensor."""
    kernels = kernels_named_by(target)
    op = kernels[0].schema
    inplace = inplace or (isinstance(target, str) and find_definition(target).inplace)
    with naming("bench"):
        for name, value, least in (("rounds", rounds, 2), ("elements", 1 if elements is None else elements, 1)):
            if not isinstance(value, int) or value < least:
                raise InvalidArgumentError(f"{name} is {value!r:.100}; expected a whole number from {least}")
        place = _place_for(kernels, device)
        rival = None if reference is None else FunctionReference(reference, op)
        if args or not kwargs.keys().isdisjoint(op.inputs):
            if elements is not None or dtype is not None:
                raise InvalidArgumentError("elements and dtype are for generated arguments, but tensors were given")
            values = (*args, *kwargs.values())
            arguments = dict(
                zip(CallForm(op.name + "_" * inplace, tuple(kwargs), values).positions, values, strict=True)
            )
        else:
            arguments = generated(kernels, place, elements, dtype) | kwargs
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if place != HOST else []), torch.no_grad():
        data = Copies(op, arguments, place)
        pinned = {each: pin(each, inplace, data.arguments, data.meta_of) for each in list_kernels(op.name)}
        return _raced(target if isinstance(target, Kernel) else None, pinned, rival, data, rounds, progress)


def _place_for(kernels: Sequence[Kernel], device: Any) -> Place:
    backends = {kernel.backend for kernel in kernels}
    place = Place(
        device or ("gpu" if backends == {Backend.GPU} or (backends != {Backend.CPU} and has_gpu()) else "cpu")
    )
    if place != HOST and not has_gpu():
        raise InvalidArgumentError(NO_GPU)
    return place


def _raced(
    asked: Kernel | None,
    pinned: dict[Kernel, Pinned],
    rival: FunctionReference | None,
    data: Copies,
    rounds: int,
    progress: Callable[[int, int], None] | None,
) -> Benchmark:
    data.restore()
    problems = {kernel: each.objection or _error_of(each.whole_call) for kernel, each in pinned.items()}
    fitting = {kernel: each for kernel, each in pinned.items() if not problems[kernel]}
    mine = [kernel for kernel in (kernels_named_by(asked) if asked else pinned) if kernel in pinned]
    if fitting.keys().isdisjoint(mine):
        reasons = "".join(f"\n  {line}" for line in by_reason({each.name: str(problems[each]) for each in mine}))
        raise NotFoundError(f"bench: {'the kernel does not take' if asked else 'no kernel takes'} the call:{reasons}")
    first = fitting[next(kernel for kernel in mine if kernel in fitting)]
    plan, names = first.plan, [kernel.name for kernel in fitting]
    assert plan.place is not None
    device, moved = plan.place.device, _bytes_moved(plan, first.call.op)
    labels = {
        each: f"{each.name} ({each.layout}, {each.priority:g})" if names.count(each.name) > 1 else each.name
        for each in fitting
    }

    contestants: dict[str, Work] = {COPY: copy_of(moved, device)}
    contestants |= {labels[kernel]: each.whole_call() for kernel, each in fitting.items()}
    backends = (plan.key.backend, Backend.ALL_BACKEND)
    not_timed = {kernel.name: why for kernel, why in problems.items() if why and kernel.backend in backends}
    not_timed |= {kernel.name: "there is no GPU here" for kernel in pinned if not places_for(kernel)}
    if rival is not None:
        label, prepare = f"{rival.name}()", partial(rival.bound_to, data.arguments)
        if error := _error_of(prepare):
            not_timed[label] = error
        else:
            contestants[label] = prepare()
    taken = 0

    def clock(work: Work) -> float:
        nonlocal taken
        data.restore()  # so that an in-place op does not drift into infinities or denormals
        taken += 1
        if progress is not None:
            progress(taken, rounds * len(contestants))
        if device.type == "cuda":
            with torch.cuda.device(device):
                return device_clock()(work)
        start = time.perf_counter()
        work()
        return cpu_clock(min(math.ceil(_SAMPLE_SECONDS / (time.perf_counter() - start)), _MOST_CALLS))(work)

    limit, *timings = race(contestants, clock, rounds)
    reference = timings.pop() if len(timings) > len(fitting) else None
    rows = [
        KernelTiming(
            **timing.model_dump(),
            share_of_copy=limit.median / timing.median,
            copied_bytes=sum(copy.nbytes for copy in each.plan.transforms),
        )
        for timing, each in zip(timings, fitting.values(), strict=True)
    ]
    return Benchmark(
        op=first.form.name,
        kernel=labels.get(plan.kernel) if asked and plan.kernel else None,
        key=str(plan.key),
        inputs={name: _brief(meta) for name, meta in plan.inputs.items()},
        bytes_moved=moved,
        copy_limit=limit,
        timings=sorted(rows, key=lambda each: each.median),
        not_timed=not_timed,
        reference=reference,
        emulated=plan.key.backend is Backend.GPU and device.type == "cpu",
    )


def _error_of(prepare: Callable[[], Work]) -> str | None:
    try:
        prepare()()
    except NoAnswer as reason:
        return str(reason)
    except Exception as error:
        return f"it raised {first_line(error)}"
    return None


def _brief(meta: TensorMeta | list[TensorMeta]) -> str:
    if isinstance(meta, list):
        return f"[{len(meta)} tensors]"
    return f"{meta.dims}" + f" with strides {meta.strides}" * (not meta.is_contiguous)


def _bytes_moved(plan: Plan, op: Op) -> int:
    """Each input's distinct elements read once, and each output written once."""
    read = [meta for name, each in plan.inputs.items() if name not in op.meta_only for meta in _listed(each)]
    route = plan.route
    distinct = sum(
        meta.dtype.itemsize
        * math.prod(n if step else min(n, 1) for n, step in zip(meta.dims, meta.strides, strict=True))
        for meta in read
    )
    return distinct + sum(route.metas[at].nbytes for at in route.written.values())


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
