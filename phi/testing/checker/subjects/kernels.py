"""A registered kernel, called as the registry would call it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from phi.core.dtype import DataType
from phi.core.meta import TensorMeta
from phi.core.place import Place
from phi.registry.define.kernel import Kernel
from phi.testing.calls.guessing import Guesser
from phi.testing.calls.pinned import Pinned, pin
from phi.testing.calls.recipes import Recipe, recipe_of
from phi.testing.calls.samples import Arguments, materialised, meta_of
from phi.testing.checker.cases import lists
from phi.testing.checker.cases.case import Case
from phi.testing.checker.guarded import run_guarded
from phi.testing.checker.references import FunctionReference, KernelReference, NoAnswer, Reference, first_line
from phi.testing.checker.subjects.subject import HOW_TO_SUPPLY, Call, Ran, Refused, Subject
from phi.testing.checker.values.tolerances import TOLERANCES

REFERENCE_FAILS = "the reference fails on them"


class KernelSubject(Subject):
    def __init__(
        self, kernel: Kernel, place: Place, recipe: Recipe | None = None, reference: Reference | None = None
    ) -> None:
        """Without a `recipe` it has the op's own, or guesses arguments that the op and the `reference` accept."""
        self.kernel, self.name, self.place, self.dtypes = kernel, kernel.name, place, kernel.dtypes
        known = recipe or recipe_of(kernel.schema)
        self._reference = reference
        self._guesser = Guesser(kernel, self._objection_to_a_guess, varies_values=reference is not None)
        self.recipe, self.guesses = known or self._guesser, known is None
        if kernel.schema.rule and kernel.schema.rule.on_matrices:  # they are bfloat16, whatever the key is
            self.rtol = TOLERANCES[DataType.BFLOAT16]

    def cases(self, dtype: DataType) -> Iterator[Case]:
        yield from lists.more_cases(self.recipe, dtype)
        yield from lists.cases_of_a_schema(self.kernel.schema)

    def pinned(self, arguments: Arguments, inplace: bool = False) -> Pinned:
        return pin(self.kernel, inplace, arguments, partial(meta_of, place=self.place))

    def prepare(self, arguments: Arguments, inplace: bool = False) -> Call:
        pinned = self.pinned(arguments, inplace)
        plan = pinned.plan
        conversions = {copy.argument.partition("[")[0]: copy.target.dtype for copy, *_ in plan.route.before}
        run = partial(_run, pinned)
        return Call(arguments, plan.key.dtype, plan.outputs, run, pinned.objection, conversions, self._size_of_terms)

    def planned(self, case: Case) -> Call:
        try:
            arguments = self.arguments_of(case)
        except Refused as reason:
            raise Refused(self._guesser.objections.get(len(case.dims), str(reason))) from None
        try:
            call = self.prepare(arguments, case.inplace)
            shrinks = case.shrunk_to and not call.objection and not self._broadcasts(case, call)
        except Exception as error:  # shape inference may refuse in any way, as by unpacking the dims
            raise Refused(self.refusal(error)) from None
        if shrinks:
            raise Refused("the op's outputs shrink with the input")
        return call

    def as_code(self, inplace: bool) -> tuple[str, str]:
        return self.kernel.op + "_" * inplace, self.name

    def itself(self) -> Reference:
        return KernelReference(self.kernel, self.place)

    def notes(self, ran: Sequence[Case]) -> Iterator[str]:
        if self.guesses and (fixed := self._guesser.unvaried(case.variant for case in ran)):
            yield f"other values of {', '.join(fixed)}; to supply them, {HOW_TO_SUPPLY}"

    def refusal(self, error: Exception) -> str:
        op = self.kernel.op
        return f"the op refuses them ({first_line(error).removeprefix(f'{op}: ').removeprefix(f'{op}_: ')})"

    def _broadcasts(self, case: Case, call: Call) -> bool:
        whole = self.prepare(self.arguments_of(replace(case, shrunk_to="", subject=""))).outputs
        metas = ((meta, whole.get(name)) for name, meta in call.outputs.items())
        return not whole or any(isinstance(a, TensorMeta) and b and a.dims == b.dims for a, b in metas)

    def _objection_to_a_guess(self, arguments: Arguments, dtype: DataType) -> str | None:
        try:
            key_dtype = self.prepare(arguments).dtype
            if isinstance(self._reference, FunctionReference):
                next(self._reference.answers(materialised(arguments), self.place))
        except NoAnswer as reason:
            return f"{REFERENCE_FAILS} ({reason})" if reason.raised else None
        except Exception as error:
            return self.refusal(error)
        return None if key_dtype is dtype else f"their key's dtype is {key_dtype}"

    def _size_of_terms(self, arguments: Arguments) -> float:
        """For a gradient over rows. That of a constant row, or of a row of one, is what is left of such terms."""
        forward = self.kernel.schema.gradient_of
        if forward is None or forward.saving is None:
            return 0
        incoming = (arguments.get(f"d{name}") for name in forward.outputs)
        return max((each.abs().max().item() for each in incoming if each is not None and each.numel()), default=0)


def _run(pinned: Pinned, arguments: Arguments, salt: int) -> Ran:
    outputs, fault = run_guarded(pinned, pinned.form.tensors(tuple(arguments.values())), salt)
    return Ran(outputs, [fault] if fault else [])
