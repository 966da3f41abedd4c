"""`bench`: a kernel's time against the op's other kernels, torch, and a copy of as many bytes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from phi.core.errors import InvalidArgumentError, NotFoundError, naming
from phi.core.place import HOST, Backend, Place
from phi.registry.define.kernel import Kernel
from phi.registry.define.op import Op
from phi.registry.define.table import find_definition, list_kernels
from phi.registry.plan.form import CallForm
from phi.testing.calls.pinned import pin
from phi.testing.calls.samples import Arguments
from phi.testing.calls.targets import NO_GPU, has_gpu, kernels_named_by
from phi.testing.checker.references import FunctionReference
from phi.testing.timer.backward import Backward, check_has_backward
from phi.testing.timer.bench_data import Copies, generated
from phi.testing.timer.bench_report import Benchmark
from phi.testing.timer.contest import Contest, Progress

ROUNDS = 15
OPTIONS = ("elements", "dtype", "device", "rounds", "inplace", "reference", "backward", "compile")


def bench(kernel: Kernel | Op | str, /, *args: Any, **kwargs: Any) -> Benchmark:
    """Time every kernel of an op that accepts a call, beside a plain copy of as many bytes. It returns a `Benchmark`.

    It takes a kernel, an op or its name, and then the arguments of `phi.run`. Without tensors it generates some. These
    keywords are options, unless the op has an argument of the same name:

    - `rounds`: the samples of each kernel, by default 15.
    - `inplace`: the same as an underscore on the op's name.
    - `backward`: time the forward and the backward pass together.
    - `reference`: a torch function as for `check`, which is timed on the same arguments.
    - `compile`: time `torch.compile` too. It is on by default if there is a reference.
    - `elements`, `dtype`, `device`: of generated tensors. The defaults are 2^24 elements (2^26 on a GPU), float32, and
      the kernel's device.
    """
    options = options_among(kwargs, kernel, OPTIONS)
    return bench_with(kernel, args, kwargs, **options)


def options_among(kwargs: Arguments, target: Kernel | Op | str, names: Sequence[str]) -> dict[str, Any]:
    """Takes them out of `kwargs`, but for those that are the op's own arguments."""
    kernels = kernels_named_by(target)
    if not kernels:
        raise NotFoundError(f"bench: {target} has no kernels")
    return {name: kwargs.pop(name) for name in names if name in kwargs and name not in kernels[0].schema.argument_names}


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
    backward: bool = False,
    compile: bool | None = None,
    progress: Progress | None = None,
) -> Benchmark:
    """`bench`, with the options apart from the call's arguments. A `Sample` may stand for a tensor."""
    kernels = kernels_named_by(target)
    op = kernels[0].schema
    inplace = inplace or (isinstance(target, str) and find_definition(target).inplace)
    with naming("bench"):
        for name, value, least in (("rounds", rounds, 2), ("elements", 1 if elements is None else elements, 1)):
            if not isinstance(value, int) or value < least:
                raise InvalidArgumentError(f"{name} is {value!r:.100}; expected a whole number from {least}")
        for name, switch in (("backward", backward), ("compile", compile)):
            if not isinstance(switch, bool | None):
                raise InvalidArgumentError(f"{name} is {switch!r:.100}; expected True or False")
        if backward:
            check_has_backward(op, inplace)
        if compile and reference is None and op.math is None:
            raise InvalidArgumentError(f"there is nothing to compile, since {op.name} has no reference; give it one")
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
    with (
        torch.random.fork_rng(devices=range(torch.cuda.device_count()) if place != HOST else []),
        torch.inference_mode(torch.is_inference_mode_enabled() and not backward),
        torch.set_grad_enabled(bool(backward)),
    ):
        data = Copies(op, arguments, place, backward)
        pinned = {each: pin(each, inplace, data.arguments, data.meta_of) for each in list_kernels(op.name)}
        with naming("bench"):
            both_passes = Backward(find_definition(op.name), data) if backward else None
        compiles = rival is not None if compile is None else compile
        asked = target if isinstance(target, Kernel) else None
        return Contest(asked, pinned, data, both_passes, rival, compiles).run(rounds, progress)


def _place_for(kernels: Sequence[Kernel], device: Any) -> Place:
    backends = {kernel.backend for kernel in kernels}
    place = Place(
        device or ("gpu" if backends == {Backend.GPU} or (backends != {Backend.CPU} and has_gpu()) else "cpu")
    )
    if place != HOST and not has_gpu():
        raise InvalidArgumentError(NO_GPU)
    return place
