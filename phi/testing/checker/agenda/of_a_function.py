"""The check of a plain function: its forward pass, its backward pass, and both under `torch.compile`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.core.place import HOST, Backend, Place
from phi.core.strides import Dims
from phi.testing.calls.caller import STATE, Caller
from phi.testing.calls.recipes import Recipe
from phi.testing.calls.samples import Arguments, materialised
from phi.testing.calls.supplied import FromSignature, MakeArguments, Supplied
from phi.testing.calls.targets import NO_GPU, has_gpu
from phi.testing.checker.agenda.parts import as_an_extra, as_gradients, complex_gap, joined
from phi.testing.checker.cases.case import COMPILED, Case
from phi.testing.checker.cases.lists import plain_variants
from phi.testing.checker.gradients.reference import GradientReference
from phi.testing.checker.references import CallableReference, NoAnswer
from phi.testing.checker.report import Report
from phi.testing.checker.settings import Settings
from phi.testing.checker.subjects.functions import FunctionBackward, FunctionSubject
from phi.testing.checker.survey import Survey
from phi.testing.checker.trial import Trial

_DTYPES = DataType.FLOAT32, DataType.FLOAT16, DataType.BFLOAT16  # many a function computes float64 in float32
COMPILED_DIMS: Dims = (6, 8)


def check_function(
    function: Callable[..., Any], reference: Any, arguments: MakeArguments | None, device: Any, settings: Settings
) -> Report:
    caller = Caller(function, "the function")
    formula = None if reference is None else Caller(reference, "the reference", like=caller)
    expected = None if formula is None else CallableReference(formula)
    subject, marked = _subject(caller, formula, arguments, device, settings.dtypes or _DTYPES)
    thorough = settings.thorough is not False

    parts = [forward := Survey(Trial(subject, expected, settings.rtol, {}), settings, thorough).report()]
    last = Trial(subject, expected, settings.rtol, {})
    if forward.cases and "gradients" not in settings.skip and any(each.is_floating for each in subject.dtypes):
        gradients = GradientReference(expected or CallableReference(caller), uses_autograd=expected is not None)
        trial = Trial(FunctionBackward(subject, expected, marked), gradients, settings.rtol, {})
        parts.append(as_gradients(Survey(trial, settings, thorough).report(), forward.not_covered))
        last = trial if parts[-1].gradient_reference else last
        if unshared := [name for name in _parameters(caller) if name not in _shared(caller, formula)]:
            parts[-1].not_covered.append(f"gradients: those of {', '.join(unshared):.200}, which the reference lacks")
    forward.not_covered += complex_gap(subject.dtypes)
    if all(parts) and "compile" not in settings.skip:
        case = Case(COMPILED, COMPILED_DIMS, dtype=last.subject.dtypes[0])
        parts.append(as_an_extra(COMPILED, Survey(last, replace(settings, dtypes=None), thorough).report([case])))
    return joined(caller.name, parts)


def _subject(
    caller: Caller, formula: Caller | None, arguments: MakeArguments | None, device: Any, dtypes: tuple[DataType, ...]
) -> tuple[FunctionSubject, set[str]]:
    """And the inputs that the user has marked as requiring grad."""
    state = _shared(caller, formula)
    devices = {name: each.device for name, each in _parameters(caller).items()}
    marked: set[str] = set()
    recipe: Recipe
    if arguments is None:
        recipe = FromSignature(caller, formula, lambda given: _both_take(subject, formula, given))
    else:
        recipe = supplied = Supplied(arguments, caller.names)
        for dtype in dtypes:  # which shows where its tensors are, and how they are passed
            plain_variants(supplied, dtype)
        caller.by_position, marked, devices = supplied.by_position, supplied.requiring_grad, devices | supplied.devices
    if marked:
        marked.update(STATE + name for name, each in state.items() if each.requires_grad)
    elsewhere = [each for each in devices.values() if each.type != "cpu"]
    place = Place(device) if device is not None else Place(elsewhere[0]) if elsewhere else HOST
    if place.backend is Backend.GPU and not has_gpu():
        raise InvalidArgumentError(f"device is {device!r}, but {NO_GPU}")
    on_host = [name for name, each in devices.items() if each.type == "cpu"] if elsewhere else []

    def with_state(dims: Dims, dtype: DataType) -> dict[str, Arguments]:
        own = {STATE + name: each.detach().to("cpu", dtype.torch_dtype) for name, each in state.items()}
        return {variant: given | own for variant, given in recipe(dims, dtype).items()}

    subject = FunctionSubject(caller, place, dtypes, with_state if state else recipe, arguments is None, on_host)
    return subject, marked


def _parameters(caller: Caller) -> dict[str, torch.Tensor]:
    return {} if caller.module is None else dict(caller.module.named_parameters())


def _shared(caller: Caller, formula: Caller | None) -> dict[str, torch.Tensor]:
    """The module's parameters that the reference takes too. They are then arguments like any other."""
    return {name: each for name, each in _parameters(caller).items() if formula is None or formula.takes_state(name)}


def _both_take(subject: FunctionSubject, formula: Caller | None, arguments: Arguments) -> bool:
    try:
        if formula is not None and subject.caller.module is None:
            next(CallableReference(formula).answers(materialised(arguments), subject.place))
    except NoAnswer:
        return False
    return subject.works_on(arguments)
