"""`check` and `check_call`."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch

from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError, NotFoundError, naming, unknown
from phi.core.place import HOST, Backend
from phi.core.strides import Dims
from phi.registry.define.kernel import Kernel
from phi.registry.define.op import Op
from phi.registry.define.source import caller, is_built_in
from phi.registry.define.table import find_definition, list_kernels
from phi.testing.calls.recipes import Recipe
from phi.testing.calls.samples import Arguments, map_tensors, tensors_in
from phi.testing.calls.targets import NO_GPU, has_gpu, kernels_named_by, places_for
from phi.testing.checker.guarded import Outputs
from phi.testing.checker.references import FunctionReference, KernelReference, Reference, reference_kernel
from phi.testing.checker.report import Report
from phi.testing.checker.survey import Survey
from phi.testing.checker.trial import Trial

Function = Callable[..., Any]
MakeArguments = Callable[[Dims, torch.dtype], Arguments | Sequence[Arguments]]


def check(
    kernel: Kernel | Op | str,
    reference: Function | Kernel | None = None,
    *,
    arguments: MakeArguments | None = None,
    rtol: float | None = None,
    thorough: bool | None = None,
) -> Report:
    """Run a kernel, or all of an op's, on generated calls in guarded memory, and compare it with a reference.

    `reference` takes torch tensors and attributes by name; without one, the op's reference kernel serves.
    `arguments(dims, dtype)` returns a call's arguments by name, or a list of such dicts, where phi cannot guess them.
    Unless it is `thorough`, as by default for a built-in kernel, only the core cases are run in every dtype.
    """
    kernels = kernels_named_by(kernel)
    if not kernels:
        raise NotFoundError(f"check: {kernel} has no kernels")
    with naming("check"):
        reports = list(check_each(kernels, reference, arguments, rtol, thorough))
    report = Report.merged(kernels[0].name if isinstance(kernel, Kernel) else kernels[0].op, reports)
    if report.status == "skipped":
        warnings.warn(f"{report.kernel} was not checked: {report.not_covered[0]}", stacklevel=caller()[1])
    return report


def check_each(
    kernels: Sequence[Kernel],
    reference: Function | Kernel | None = None,
    arguments: MakeArguments | None = None,
    rtol: float | None = None,
    thorough: bool | None = None,
) -> Iterator[Report]:
    """A report for each of one op's kernels, which share the work of their reference."""
    kept: dict[Hashable, Any] = {}
    for kernel in kernels:
        if kernel not in list_kernels(kernel.op):
            raise InvalidArgumentError(f"{kernel!r} is not registered")
        whole = not is_built_in(kernel.source) if thorough is None else thorough
        with _isolated():
            trials = (
                Trial(kernel, place, _reference(kernel, reference), _checked(rtol)) for place in places_for(kernel)
            )
            reports = [Survey(trial, arguments and _recipe(arguments), whole, kept).report() for trial in trials]
        report = Report.merged(kernel.name, reports)
        if kernel.backend is not Backend.CPU and not has_gpu():
            report.not_covered.append(f"{'the GPU' if reports else 'everything'}: {NO_GPU}")
        yield report


def check_call(
    op: str,
    kernel: Kernel | str,
    arguments: Mapping[str, Any],
    reference: Function | Kernel | Literal[False] | None = None,
    *,
    rtol: float | None = None,
) -> Outputs:
    """One call, as `phi.run(op, **arguments)` but on this kernel and under guard. A fault is an AssertionError.

    With `reference=False` it compares the kernel only with itself. It returns the outputs by name, on the host.
    """
    known = list_kernels(op)
    named = [kernel] if isinstance(kernel, Kernel) else [each for each in known if each.name == kernel]
    if not named:
        raise NotFoundError(f"{op}: {unknown('kernel', kernel, (each.name for each in known))}")
    given = map_tensors(lambda _, x: x.resolve_conj().resolve_neg() if torch.is_tensor(x) else x, arguments)
    wants_gpu = any(torch.is_tensor(tensor) and tensor.is_cuda for tensor in tensors_in(given))
    choices = sorted(((x, at) for x in named for at in places_for(x)), key=lambda each: (each[1] != HOST) != wants_gpu)
    objections = []
    with _isolated():
        for each, place in choices:
            trial = Trial(each, place, None if reference is False else _reference(each, reference), _checked(rtol))
            pinned = trial.pin(given, find_definition(op).inplace)
            if pinned.objection:
                objections.append(pinned.objection)
                continue
            verdict = trial.judge(pinned)
            if verdict.fault is not None:
                raise AssertionError(f"{each.name}: {verdict.fault.kind}: {verdict.fault.message}")
            if not verdict.ran or (reference and not verdict.compared):
                raise InvalidArgumentError(f"{op}: {'; '.join(f'{kind} {why}' for kind, why in verdict.gaps.items())}")
            return verdict.outputs
    raise NotFoundError(f"{op}: {named[0].name} does not take the call: {'; '.join(objections) or NO_GPU}")


def _reference(kernel: Kernel, given: Function | Kernel | None) -> Reference | None:
    if isinstance(given, Kernel):
        if given.schema is not kernel.schema or not places_for(given):
            raise InvalidArgumentError(f"the reference {given!r} is no kernel of {kernel.op} that can run here")
        return KernelReference(given, places_for(given)[0])
    if given is not None:
        return FunctionReference(given, kernel.schema)
    found = reference_kernel(kernel)
    return None if found is None else KernelReference(found)


def _checked(rtol: float | None) -> float | None:
    if rtol is not None and not (isinstance(rtol, int | float) and 0 <= rtol < math.inf):
        raise InvalidArgumentError(f"rtol is {rtol!r:.100}; expected a number from 0")
    return rtol


def _recipe(make: MakeArguments) -> Recipe:
    if not callable(make):
        raise InvalidArgumentError(
            "arguments is a function from dims and a dtype to a dict; for one call, use check_call"
        )

    def recipe(dims: Dims, dtype: DataType) -> dict[str, Arguments]:
        torch.default_generator.manual_seed(0)  # so that a case is the same each time it is made
        made = make(dims, dtype.torch_dtype)
        return {f"arguments[{at}]": dict(each) for at, each in enumerate([made] if isinstance(made, Mapping) else made)}

    return recipe


@contextmanager
def _isolated() -> Iterator[None]:
    """From the caller's random state, default device and autograd mode."""
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
        warnings.filterwarnings("ignore", "ComplexHalf support|Casting complex values")
        if torch.get_default_device().type == "cpu":
            yield
        else:
            with torch.device("cpu"):
                yield
