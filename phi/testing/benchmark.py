"""`bench`: a kernel's time against the op's other kernels, and against a copy of as many bytes."""

import math
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel

from phi.core.dense_tensor import DenseTensor
from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError, NotFoundError
from phi.core.footprint import Footprint
from phi.core.meta import TensorMeta
from phi.core.place import HOST, Backend, Place
from phi.debug.text import Printable, columns, duration, size
from phi.registry.call import naming
from phi.registry.form import CallForm
from phi.registry.kernel import Kernel
from phi.registry.op import Op
from phi.registry.plan import Plan
from phi.registry.table import find_spelling, list_kernels
from phi.testing.guessing import Guesser
from phi.testing.pinned import NO_GPU, Pinned, has_gpu, kernels_named_by, pin
from phi.testing.recipes import recipe_of
from phi.testing.samples import Arguments, Sample, meta_of, with_own_seeds
from phi.testing.timing import Timing, Work, copy_of, cpu_clock, device_clock, race

COPY = "plain copy"
ELEMENTS = {Backend.CPU: 1 << 24, Backend.GPU: 1 << 26}
ROUNDS = 15
_OPTIONS = ("elements", "dtype", "device", "rounds", "inplace")
_COLUMNS = 4096
_COPIES_AT_ONCE = 5
_SAMPLE_SECONDS, _MOST_CALLS = 2e-3, 20


class KernelTiming(Timing):
    share_of_copy: float
    copied_bytes: int = 0  # by its transforms, which are timed with it


class Benchmark(Printable, BaseModel):
    """Microseconds, the fastest kernel first."""

    op: str
    kernel: str | None  # the one that was asked about
    key: str
    inputs: dict[str, str]
    bytes_moved: int
    copy_limit: Timing
    timings: list[KernelTiming]
    not_timed: dict[str, str]

    def text(self) -> str:
        rows = [["", "median", "10th to 90th", "GB/s", "of copy", ""]]
        for each in (self.copy_limit, *self.timings):
            copies = getattr(each, "copied_bytes", 0)
            remarks = ["<-"] * (each.name == self.kernel) + [f"with {size(copies)} of copies"] * bool(copies)
            speed = f"{self.bytes_moved / each.median / 1e3:,.1f}", f"{self.copy_limit.median / each.median:.0%}"
            spread = f"{duration(each.low)} to {duration(each.high)}"
            rows.append([each.name, duration(each.median), spread, *speed, " ".join(remarks)])
        inputs = ", ".join(f"{name} {meta}" for name, meta in self.inputs.items())
        lines = [f"{self.op} {self.key}: {size(self.bytes_moved)} read and written", f"  {inputs}", ""]
        lines += columns(rows, right=(1, 2, 3, 4))
        return "\n".join(lines + [f"  not timed: {name}: {reason}" for name, reason in self.not_timed.items()])


def bench(kernel: Kernel | Op | str, /, *args: Any, **kwargs: Any) -> Benchmark:
    """Time every kernel of the op that takes the call, on copies of `phi.run`'s arguments or on generated ones.

    The options are `rounds` and `inplace`, and for generated arguments `elements`, `dtype` and `device`. Where the
    op has an argument of such a name, it is the op's.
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
    progress: Callable[[int, int], None] | None = None,
) -> Benchmark:
    """`bench`, with the options apart from the call's arguments. A `Sample` may stand for a tensor."""
    kernels = kernels_named_by(target)
    op = kernels[0].schema
    inplace = inplace or (isinstance(target, str) and find_spelling(target)[1])
    with naming("bench"):
        for name, value, least in (("rounds", rounds, 2), ("elements", 1 if elements is None else elements, 1)):
            if not isinstance(value, int) or value < least:
                raise InvalidArgumentError(f"{name} is {value!r:.100}; expected a whole number from {least}")
        place = _place_for(kernels, device)
        if args or not kwargs.keys().isdisjoint(op.inputs):
            if elements is not None or dtype is not None:
                raise InvalidArgumentError("elements and dtype are for generated arguments, but tensors were given")
            values = (*args, *kwargs.values())
            arguments = dict(
                zip(CallForm(op.name + "_" * inplace, tuple(kwargs), values).positions, values, strict=True)
            )
        else:
            arguments = _generated(kernels, place, elements, dtype) | kwargs
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if place != HOST else []), torch.no_grad():
        _check_room(arguments, place)
        data = _Copies(op, arguments, place)
        pinned = {each: pin(each, inplace, data.arguments, data.meta_of) for each in list_kernels(op.name)}
        return _raced(target if isinstance(target, Kernel) else None, pinned, data, rounds, progress)


def _place_for(kernels: Sequence[Kernel], device: Any) -> Place:
    backends = {kernel.backend for kernel in kernels}
    place = Place(
        device or ("gpu" if backends == {Backend.GPU} or (backends != {Backend.CPU} and has_gpu()) else "cpu")
    )
    if place != HOST and not has_gpu():
        raise InvalidArgumentError(NO_GPU)
    return place


def _generated(kernels: Sequence[Kernel], place: Place, elements: int | None, dtype: Any) -> Arguments:
    kernel = next((each for each in kernels if each.backend in (place.backend, Backend.ALL_BACKEND)), kernels[0])
    dtype = DataType(dtype or (DataType.FLOAT32 if DataType.FLOAT32 in kernel.dtypes else kernel.dtypes[0]))
    emulated = place != HOST and place.device.type == "cpu"
    elements = elements or (_COLUMNS if emulated else ELEMENTS[place.backend])
    width = math.gcd(elements, _COLUMNS)

    def objection(arguments: Arguments, dtype: DataType) -> str | None:
        try:
            key = pin(kernel, False, arguments, partial(meta_of, place=place)).plan.key
        except Exception as error:
            return str(error)
        return None if key.dtype is dtype else f"the key's dtype is {key.dtype}"

    recipe = recipe_of(kernel.schema) or Guesser(kernel, objection)
    for dims in (
        (elements // width, width),
        (elements,),
        (1, elements // width, width),
        (1, 1, elements // width, width),
    ):
        arguments = next(iter(recipe(dims, dtype).values()), None)
        if arguments and objection(arguments, dtype) is None:
            return with_own_seeds(arguments)
    raise InvalidArgumentError(f"no {dtype} arguments were found for {kernel.op}; pass them as to phi.run")


def _check_room(arguments: Arguments, place: Place) -> None:
    """For what is still to be generated, its copy, the outputs and the plain copy."""
    metas = [each.meta() for value in arguments.values() for each in _listed(value) if isinstance(each, Sample)]
    memory: float
    if place.device.type == "cuda":
        memory = torch.cuda.get_device_properties(place.device).total_memory
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    needed = _COPIES_AT_ONCE * sum(max(Footprint.of(meta).span, meta.nbytes) for meta in metas)
    if needed > memory:
        raise InvalidArgumentError(f"bench: it would take some {size(needed)}, more than the memory of {place}")


class _Copies:
    """The tensors that the kernels get, with the originals' strides and alignment."""

    def __init__(self, op: Op, arguments: Arguments, place: Place) -> None:
        self._places: dict[int, Place] = {}
        self._spans: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.arguments = dict(arguments)
        for name in arguments.keys() & op.inputs:
            value = arguments[name]
            if isinstance(value, Sequence):
                self.arguments[name] = [self._copy(item, place) for item in value]
            elif isinstance(value, Sample) or hasattr(value, "__dlpack__"):
                self.arguments[name] = self._copy(value, place)

    def _copy(self, source: Any, place: Place) -> torch.Tensor:
        if isinstance(source, Sample):
            original = source.tensor(place)
        else:
            view = DenseTensor(source)
            original, place = view.data.detach().resolve_conj().resolve_neg(), view.place
        count = Footprint.of(meta_of(original, place)).span // original.itemsize
        offset = original.data_ptr() % 64 // original.itemsize
        storage = original.new_empty(offset + count)
        self._spans.append((storage[offset:], original.as_strided((count,), (1,))))
        copy = storage.as_strided(original.shape, original.stride(), offset)
        self._places[id(copy)] = place
        return copy

    def meta_of(self, tensor: torch.Tensor) -> TensorMeta:
        return meta_of(tensor, self._places[id(tensor)])

    def restore(self) -> None:
        for copy, original in self._spans:
            copy.copy_(original)


def _raced(
    asked: Kernel | None,
    pinned: dict[Kernel, Pinned],
    data: _Copies,
    rounds: int,
    progress: Callable[[int, int], None] | None,
) -> Benchmark:
    fitting = {kernel: each for kernel, each in pinned.items() if not each.objection}
    mine = [kernel for kernel in (kernels_named_by(asked) if asked else pinned) if kernel in pinned]
    if fitting.keys().isdisjoint(mine):
        reasons = "".join(f"\n  {kernel.name}: {pinned[kernel].objection}" for kernel in mine)
        raise NotFoundError(f"bench: {'the kernel does not take' if asked else 'no kernel takes'} the call:{reasons}")
    first = fitting[next(kernel for kernel in mine if kernel in fitting)]
    plan, names = first.plan, [kernel.name for kernel in fitting]
    assert plan.place is not None
    device, moved = plan.place.device, _bytes_moved(plan, first.call.op)
    labels = {
        each: f"{each.name} ({each.layout}, {each.priority:g})" if names.count(each.name) > 1 else each.name
        for each in fitting
    }

    data.restore()
    contestants: dict[str, Work] = {COPY: copy_of(moved, device)}
    contestants |= {labels[kernel]: each.whole_call() for kernel, each in fitting.items()}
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
    rows = [
        KernelTiming(
            **timing.model_dump(),
            share_of_copy=limit.median / timing.median,
            copied_bytes=sum(copy.nbytes for copy in each.plan.transforms),
        )
        for timing, each in zip(timings, fitting.values(), strict=True)
    ]
    backends = (plan.key.backend, Backend.ALL_BACKEND)
    return Benchmark(
        op=first.form.name,
        kernel=labels.get(plan.kernel) if asked and plan.kernel else None,
        key=str(plan.key),
        inputs={name: _brief(meta) for name, meta in plan.inputs.items()},
        bytes_moved=moved,
        copy_limit=limit,
        timings=sorted(rows, key=lambda each: each.median),
        not_timed={k.name: each.objection for k, each in pinned.items() if each.objection and k.backend in backends},
    )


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
