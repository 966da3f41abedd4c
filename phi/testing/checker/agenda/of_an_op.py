"""The check of an op's kernels: their own calls, their backward passes, and the op as torch sees it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError, PhiError
from phi.core.place import Backend, Place
from phi.registry.define.kernel import Kernel
from phi.registry.define.op import Op
from phi.registry.define.prepared import prepared
from phi.registry.define.source import is_built_in
from phi.registry.define.table import find_definition, list_kernels, registered
from phi.registry.define.wiring import Wiring, wiring_of
from phi.testing.calls.supplied import MakeArguments, Supplied
from phi.testing.calls.targets import NO_GPU, has_gpu, places_for
from phi.testing.checker.agenda.parts import as_gradients, complex_gap, joined, without_doubts
from phi.testing.checker.gradients.reference import GradientReference
from phi.testing.checker.references import (
    FirstThatAnswers,
    FunctionReference,
    KernelReference,
    Reference,
    reference_kernel,
)
from phi.testing.checker.report import Report
from phi.testing.checker.settings import Settings
from phi.testing.checker.subjects.gradient_kernels import GradientKernel
from phi.testing.checker.subjects.kernels import KernelSubject
from phi.testing.checker.survey import Survey
from phi.testing.checker.trial import Kept, Trial


class Given(NamedTuple):
    """What the user has said of one op."""

    reference: Callable[..., Any] | Kernel | None = None
    arguments: MakeArguments | None = None


class Agenda:
    """The kernels of one op share the work of their reference."""

    def __init__(self, settings: Settings, given_for: Callable[[str], Given]) -> None:
        self.settings, self._given_for = settings, given_for
        self._kept: Kept = {}

    def report(self, kernel: Kernel, is_named: bool = True) -> Report:
        """A kernel that `is_named` is taken through calls of its own op; any other only serves a forward op."""
        if kernel not in list_kernels(kernel.op):
            raise InvalidArgumentError(f"{kernel!r} is not registered")
        reports = [self._report_at(kernel, place, is_named) for place in places_for(kernel)]
        report = Report.merged(kernel.name, reports)
        if kernel.backend is not Backend.CPU and not has_gpu():
            report.not_covered.append(f"{'the GPU' if reports else 'everything'}: {NO_GPU}")
        if report.cases and kernel.schema.grad and "gradients" not in self.settings.skip:
            report.not_covered += _gaps_of_the_gradient(kernel.schema, self.settings.among(kernel.dtypes))
        return report

    def subject(self, kernel: Kernel, place: Place) -> KernelSubject:
        arguments = self._given_for(kernel.op).arguments
        recipe = None if arguments is None else Supplied(arguments, partial(iter, kernel.schema.argument_names))
        return KernelSubject(kernel, place, recipe, self.reference(kernel))

    def reference(self, kernel: Kernel) -> Reference | None:
        given = self._given_for(kernel.op).reference
        if isinstance(given, Kernel) and (given.schema is not kernel.schema or not places_for(given)):
            raise InvalidArgumentError(f"the reference {given!r} is no kernel of {kernel.op} that can run here")
        found = reference_kernel(kernel) if given is None else given
        if isinstance(found, Kernel):
            return self._once(found, lambda: KernelReference(found, places_for(found)[0]))  # type: ignore[no-any-return]
        return None if found is None else self._once(kernel.schema, lambda: FunctionReference(found, kernel.schema))

    def gradient_reference(self, forwards: Sequence[KernelSubject]) -> GradientReference:
        """Unless the user has given a reference, finite differences of the first of these that takes the call."""
        first = forwards[0].kernel
        given = self._given_for(first.op).reference is not None and self.reference(first)
        reference = given or FirstThatAnswers(
            [KernelReference(each.kernel, each.place) for each in sorted(forwards, key=_is_no_reference)]
        )
        math = first.schema.math if not (given or is_built_in(first.schema.source)) else None
        made = partial(
            GradientReference, reference, stops_gradients=lambda: math is not None and _stops_gradients(math)
        )
        return self._once((first, "gradient"), made)  # type: ignore[no-any-return]

    def backward(self, kernel: Kernel, place: Place, op: Op) -> GradientKernel | None:
        """None if `op` has no kernel to make the forward pass."""
        runnable = [(each, at) for each in list_kernels(op.name) for at in places_for(each) if not each.in_torch_ops]
        if not runnable:
            return None
        runnable.sort(key=lambda each: _preference(each[0], each[1] == place))
        forwards = [self.subject(*each) for each in runnable]
        return GradientKernel(
            kernel, place, wiring_of(find_definition(op.name)), forwards, self.reference(runnable[0][0])
        )

    def _report_at(self, kernel: Kernel, place: Place, is_named: bool) -> Report:
        thorough = self.settings.is_thorough_for(kernel)
        forwards = [op for op in self._forward_ops(kernel) if self._needs_backward(kernel, op)]
        backward = [self._backward_report(kernel, place, op) for op in forwards]
        own = []
        if not any(each.cases for each in backward) or (is_named and self._has_calls_of_its_own(kernel)):
            trial = Trial(self.subject(kernel, place), self.reference(kernel), self.settings.rtol, self._kept)
            own = [Survey(trial, self.settings, thorough and (is_named or not is_generated(kernel))).report()]
            if own[0].status == "skipped":
                return own[0]
        backward = [as_gradients(each, own[0].not_covered if own else ()) for each in backward]
        if any(each.gradient_reference for each in backward):
            own = list(map(without_doubts, own))
        return joined(kernel.name, own + backward)

    def _has_calls_of_its_own(self, kernel: Kernel) -> bool:
        """For a gradient kernel. Otherwise its backward passes show all that guessed arguments could."""
        return bool(self.reference(kernel) or self._given_for(kernel.op).arguments or kernel.schema.inplace)

    def _backward_report(self, kernel: Kernel, place: Place, op: Op) -> Report:
        subject = self.backward(kernel, place, op)
        if subject is None:
            return Report(kernel=kernel.name, not_covered=[f"{op.name} has no kernel that can run here"])
        reference = self.gradient_reference(subject.forwards)
        thorough = self.settings.is_thorough_for(kernel) and (not is_generated(kernel) or bool(self.settings.thorough))
        return Survey(Trial(subject, reference, self.settings.rtol, self._kept), self.settings, thorough).report()

    def _forward_ops(self, kernel: Kernel) -> list[Op]:
        if "gradients" in self.settings.skip:
            return []
        return [op for op in registered() if op.grad == kernel.op and isinstance(_wiring(op), Wiring)]

    def _needs_backward(self, kernel: Kernel, op: Op) -> bool:
        """Finite differences are slow, so the kernels of a generated family leave them to its reference kernel."""
        if self._given_for(op.name).reference is not None:
            return True
        if self._given_for(kernel.op).reference is not None:
            return False
        sibling = reference_kernel(kernel)
        return not (sibling and is_generated(sibling))

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]


def is_generated(kernel: Kernel) -> bool:
    return isinstance(kernel.function, prepared)


def _is_no_reference(forward: KernelSubject) -> bool:
    return "reference" not in forward.name.lower()


def _stops_gradients(math: Any) -> bool:
    return bool(math.functor.first_traces and math.functor.first_traces.have_used("stop_gradient"))


def _preference(forward: Kernel, is_beside: bool) -> tuple[int, float]:
    """A generated reference kernel needs no compiling. Else the one that would run beside the gradient kernel."""
    if is_generated(forward) and forward.name.endswith("reference"):
        return 0, -forward.priority
    return 2 - is_beside, -forward.priority


def _wiring(op: Op) -> Wiring | str:
    """Or what is wrong with it."""
    try:
        return wiring_of(find_definition(op.name))
    except PhiError as error:
        return str(error)


def gradient_kernels(forwards: Iterable[Kernel], settings: Settings) -> list[Kernel]:
    """Those that may run the backward pass of these. For a generated kernel, of the generated ones only its twin."""
    found: dict[Kernel, None] = {}
    for forward in () if "gradients" in settings.skip else forwards:
        if forward.schema.grad and isinstance(_wiring(forward.schema), Wiring):
            kernels = [
                each
                for each in list_kernels(forward.schema.grad)
                if set(each.dtypes) & set(settings.among(forward.dtypes))
            ]
            beside = [
                each
                for each in kernels
                if Backend.ALL_BACKEND in (each.backend, forward.backend) or each.backend is forward.backend
            ]
            twin = forward.schema.grad + forward.name.removeprefix(forward.op)
            found |= dict.fromkeys(
                each
                for each in beside or kernels
                if not (is_generated(forward) and is_generated(each)) or each.name == twin
            )
    return list(found)


def _gaps_of_the_gradient(op: Op, dtypes: Sequence[DataType]) -> list[str]:
    if isinstance(wiring := _wiring(op), str):
        return [f"gradients: {wiring}"]
    served = {dtype for each in wiring.gradient.kernels if places_for(each) for dtype in each.dtypes}
    lacking = ", ".join(dtype for dtype in dtypes if dtype.is_floating and dtype not in served)
    return [f"gradients: {op.grad} has no kernel for {lacking} that can run here"] * bool(lacking) + complex_gap(dtypes)
