"""An op as a plain function: through autograd twice, and under `torch.compile`."""

from dataclasses import replace
from typing import Any

import torch

from phi.core.dtype import DataType
from phi.core.errors import PhiError
from phi.core.place import Place
from phi.debug.explain import explain
from phi.registry.define.kernel import Kernel
from phi.registry.define.table import find_definition, registered
from phi.registry.define.wiring import wiring_of
from phi.registry.run import run
from phi.testing.calls.caller import Caller
from phi.testing.calls.recipes import Recipe
from phi.testing.calls.samples import materialised
from phi.testing.calls.targets import places_for
from phi.testing.checker.agenda.of_a_function import COMPILED_DIMS
from phi.testing.checker.agenda.of_an_op import Agenda, gradient_kernels
from phi.testing.checker.agenda.parts import as_an_extra, joined
from phi.testing.checker.cases.case import COMPILED, WHOLE_OP, Case, at_other_ranks, made_easier
from phi.testing.checker.references import plain_copies
from phi.testing.checker.report import Report
from phi.testing.checker.settings import Settings
from phi.testing.checker.subjects.functions import FunctionBackward, FunctionSubject
from phi.testing.checker.subjects.kernels import KernelSubject
from phi.testing.checker.subjects.subject import Refused
from phi.testing.checker.survey import Survey
from phi.testing.checker.trial import Trial


class WholeOp(FunctionSubject):
    """On whichever kernels the registry chooses."""

    declares_outputs = True

    def __init__(self, op: str, place: Place, dtype: DataType, recipe: Recipe) -> None:
        definition = find_definition(op)
        outputs = definition.op.outputs

        def call(**arguments: Any) -> dict[str, Any]:
            result = run(op, **arguments)
            results = zip(outputs, result if len(outputs) > 1 else (result,), strict=True)
            return {name: x.detach() if name in unused and torch.is_tensor(x) else x for name, x in results}

        # A compiled graph would ask for the gradient of each output that it returns.
        has_wiring = gradient_kernels(definition.kernels, Settings())
        unused = set(outputs) - wiring_of(definition).incoming.keys() if has_wiring else set()
        super().__init__(Caller(call, op), place, [dtype], recipe, guesses=False)
        self.name = op

    def as_code(self, inplace: bool) -> tuple[str, None]:
        return self.name, None


def in_torch(agenda: Agenda, kernel: Kernel) -> Report | None:
    """None unless the registry chooses this kernel for a plain call. A gradient op runs in its forward op's case."""
    if any(each.grad == kernel.op for each in registered()):
        return None
    settings, op = agenda.settings, kernel.schema
    subjects = (agenda.subject(kernel, place) for place in places_for(kernel)[::-1])
    chosen = ((each, _chosen_case(each, dtype)) for each in subjects for dtype in settings.among(kernel.dtypes))
    subject, case = next((each for each in chosen if each[1]), (None, None))
    if subject is None or case is None:
        return None
    whole, reference = WholeOp(op.name, subject.place, case.dtype, subject.recipe), agenda.reference(kernel)
    trial, parts = Trial(whole, reference, settings.rtol, {}), []
    whole.rtol = subject.rtol
    if case.dtype.is_floating and any(map(places_for, gradient_kernels([kernel], settings))):
        wiring = wiring_of(find_definition(op.name))
        backward = FunctionBackward(whole, reference, wiring.outgoing, wiring.incoming)
        backward.name = op.name
        through = Trial(backward, agenda.gradient_reference([subject]), settings.rtol, {})
        report = Survey(through, settings, True).report([case])
        parts.append(as_an_extra(WHOLE_OP, report))
        trial = through if report.cases else trial
    if all(parts) and "compile" not in settings.skip:
        parts.append(as_an_extra(COMPILED, Survey(trial, settings, True).report([replace(case, family=COMPILED)])))
    return joined(kernel.name, parts)


def _chosen_case(subject: KernelSubject, dtype: DataType) -> Case | None:
    plain = Case(WHOLE_OP, COMPILED_DIMS, dtype=dtype)
    for case in (plain, *at_other_ranks(plain), *made_easier(plain)):
        try:
            call = subject.planned(case)
            if not call.objection:
                # Under emulation a bare tensor counts as the GPU's, so the plan is asked for with real ones.
                given = plain_copies(materialised(call.arguments), subject.place.device)
                plan = explain(subject.kernel.op, **given)
                return case if plan.kernel is subject.kernel and not plan.fallback else None
        except (Refused, PhiError):
            continue
    return None
