"""`check` and `check_call`."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch

from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError, NotFoundError, naming, unknown
from phi.core.place import HOST, Backend, Place
from phi.registry.define.kernel import DataTypes, Kernel
from phi.registry.define.op import Names, Op
from phi.registry.define.source import caller
from phi.registry.define.table import find_definition, list_kernels
from phi.testing.calls.caller import Caller
from phi.testing.calls.samples import Arguments, map_tensors, tensors_by_name
from phi.testing.calls.supplied import MakeArguments
from phi.testing.calls.targets import NO_GPU, kernels_named_by, places_for
from phi.testing.checker.agenda.in_torch import WholeOp, in_torch
from phi.testing.checker.agenda.of_a_function import check_function
from phi.testing.checker.agenda.of_an_op import Agenda, Given, gradient_kernels
from phi.testing.checker.agenda.parts import joined
from phi.testing.checker.gradients.names import WANTED
from phi.testing.checker.gradients.reference import GradientReference
from phi.testing.checker.guarded import Outputs
from phi.testing.checker.references import CallableReference, FunctionReference, Reference
from phi.testing.checker.report import Report
from phi.testing.checker.settings import Settings
from phi.testing.checker.subjects.functions import FunctionSubject
from phi.testing.checker.subjects.subject import Subject
from phi.testing.checker.trial import Trial

Function = Callable[..., Any]


def check(
    kernel: Kernel | Op | str | Function,
    reference: Function | Kernel | None = None,
    *,
    arguments: MakeArguments | None = None,
    rtol: float | None = None,
    thorough: bool | None = None,
    dtypes: DataTypes | None = None,
    device: str | torch.device | None = None,
    extremes: bool = False,
    skip: Names = (),
) -> Report:
    """Run a kernel on generated cases in guarded memory, compare it with a reference, and return a `Report`.

    - `kernel`: a kernel, or an op or its name for all of its kernels. It may also be any function of torch tensors, an
      `autograd.Function` or a module.
    - `reference`: the same math as a torch function, or another kernel. By default it is the op's reference kernel.
    - `arguments`: `arguments(dims, dtype)` returns a call's arguments in a dict or a tuple, or a list of such calls. A
      tensor in it is a torch tensor or a `Sample`. By default the arguments are guessed.
    - `rtol`: one tolerance for every dtype.
    - `thorough`: run every case in every dtype. That is the default, except for built-in kernels.
    - `dtypes`: check only this dtype, or these.
    - `device`: where a function runs. For an op, it picks the kernels of that backend.
    - `extremes`: a fault that only extreme values show is a failure, and not a warning.
    - `skip`: any of "gradients", "repeats" and "compile". A kernel that sums with atomics must skip "repeats".
    """
    with naming("check"), isolated():
        settings = Settings.of(rtol, thorough, dtypes, extremes, skip)
        if _is_a_plain_function(kernel):
            return check_function(kernel, reference, arguments, device, settings)  # type: ignore[arg-type]
        kernels = kernels_named_by(kernel)
        if not kernels:
            raise NotFoundError(f"{kernel} has no kernels")
        name = kernels[0].name if isinstance(kernel, Kernel) else kernels[0].op
        report = Report.merged(
            name, _reports(narrowed(kernels, settings, device), settings, Given(reference, arguments))
        )
    if report.status == "skipped":
        warnings.warn(f"{report.kernel} was not checked: {report.not_covered[0]}", stacklevel=caller()[1])
    return report


def _is_a_plain_function(target: object) -> bool:
    is_registered = isinstance(target, Kernel | Op) or any(each.function is target for each in list_kernels())
    return callable(target) and not is_registered


def narrowed(kernels: Sequence[Kernel], settings: Settings, device: str | torch.device | None = None) -> list[Kernel]:
    backends = tuple(Backend) if device is None else (Place(device).backend, Backend.ALL_BACKEND)
    if not (found := [each for each in kernels if each.backend in backends and settings.among(each.dtypes)]):
        wanted = " on ".join(filter(None, (", ".join(settings.dtypes or ()), str(device or ""))))
        raise InvalidArgumentError(f"none of the kernels is for {wanted}")
    return found


def _reports(kernels: Sequence[Kernel], settings: Settings, given: Given) -> list[Report]:
    agenda = Agenda(settings, lambda op: given if op == kernels[0].op else Given())
    reports = [agenda.report(each) for each in kernels]
    ran = [each for each, report in zip(kernels, reports, strict=True) if report.cases]
    behind = (agenda.report(each, is_named=False) for each in gradient_kernels(ran, settings))
    said = {f"gradients: {note}" for each in reports for note in each.not_covered}
    for report in (each for each in behind if each.status != "skipped"):
        reports.append(report.model_copy(update={"not_covered": [x for x in report.not_covered if x not in said]}))
    for at, kernel in enumerate(kernels if all(reports) else ()):
        if kernel in ran and settings.is_thorough_for(kernel) and (extra := in_torch(agenda, kernel)) is not None:
            reports[at] = joined(kernel.name, [reports[at], extra])
            break
    return reports


def check_call(
    op: str | Function,
    kernel: Kernel | str | None,
    arguments: Mapping[str, Any],
    reference: Function | Kernel | Literal[False] | None = None,
    *,
    rtol: float | None = None,
) -> Outputs:
    """Make one call as `check` does, and raise `AssertionError` for a fault. It returns the outputs by name.

    - `op`: an op's name, or a plain function.
    - `kernel`: a kernel or its name. With None the registry chooses. For a function it is None.
    - `arguments`: the call's arguments by name. Add `"out.grad": upstream` and `"requires grad": ("x",)` to check the
      backward pass. `kernel` is then one of the gradient op's.
    - `reference`, `rtol`: as for `check`. With `reference=False` the kernel is compared only with itself.

    The outputs are returned on the host.
    """
    given = map_tensors(lambda _, x: x.resolve_conj().resolve_neg() if torch.is_tensor(x) else x, arguments)
    settings, objections = Settings.of(rtol), []
    with isolated():
        for subject, expected in _subjects(op, kernel, given, None if reference is False else reference):
            call = subject.prepare(given, isinstance(op, str) and find_definition(op).inplace)
            if call.objection:
                objections.append(call.objection)
                continue
            verdict = Trial(subject, None if reference is False else expected, settings.rtol, {}).judge(call)
            if verdict.faults:
                raise AssertionError("\n".join(f"{subject.name}: {x.kind}: {x.message}" for x in verdict.faults))
            if not verdict.ran or (reference and not verdict.compared):
                raise InvalidArgumentError(f"{op}: {'; '.join(f'{kind} {why}' for kind, why in verdict.gaps.items())}")
            return verdict.outputs
    name = kernel.name if isinstance(kernel, Kernel) else kernel
    raise NotFoundError(f"{op}: {name} does not take the call: {'; '.join(objections) or NO_GPU}")


def _subjects(
    op: str | Function, kernel: Kernel | str | None, arguments: Arguments, reference: Any
) -> Iterator[tuple[Subject, Reference | None]]:
    """Those that may take the call, the likeliest first, each with its reference."""
    devices = {name: x.device for name, x in tensors_by_name(arguments).items() if isinstance(x, torch.Tensor)}
    gpu = next((Place(each) for each in devices.values() if each.type == "cuda"), None)
    is_backward = WANTED in arguments
    if kernel is None:
        expected: Reference | None
        if isinstance(op, str):
            subject: FunctionSubject = WholeOp(op, gpu or HOST, DataType.FLOAT32, lambda *_: {})
            expected = None if reference is None else FunctionReference(reference, find_definition(op).op)
        else:
            on_host = [name for name, each in devices.items() if each.type == "cpu"]
            subject = FunctionSubject(Caller(op, "the function"), gpu or HOST, (), lambda *_: {}, False, on_host)
            expected = (
                None if reference is None else CallableReference(Caller(reference, "the reference", subject.caller))
            )
        yield (
            subject,
            GradientReference(expected or CallableReference(subject.caller), expected is not None)
            if is_backward
            else expected,
        )
        return
    schema = find_definition(op).op
    known = list_kernels(schema.grad if is_backward and schema.grad else schema.name)
    named = [kernel] if isinstance(kernel, Kernel) else [each for each in known if each.name == kernel]
    if not named:
        raise NotFoundError(f"{op}: {unknown('kernel', kernel, (each.name for each in known))}")
    agenda = Agenda(Settings(), lambda _: Given(reference))
    for each, place in sorted(
        ((x, at) for x in named for at in places_for(x)), key=lambda x: (x[1] != HOST) != bool(gpu)
    ):
        if not is_backward:
            yield agenda.subject(each, place), agenda.reference(each)
        elif backward := agenda.backward(each, place, schema):
            yield backward, agenda.gradient_reference(backward.forwards)


@contextmanager
def isolated() -> Iterator[None]:
    """From the caller's random state, default device and autograd mode."""
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
        warnings.filterwarnings("ignore", "ComplexHalf support|Casting complex values")
        if torch.get_default_device().type == "cpu":
            yield
        else:
            with torch.device("cpu"):
                yield
