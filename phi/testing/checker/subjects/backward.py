"""The backward pass of a kernel's op or of a function: the forward pass's cases, each with upstream gradients."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from phi.core.dtype import FLOAT_TYPES, DataType
from phi.core.meta import TensorMeta
from phi.core.place import HOST
from phi.testing.calls.samples import Arguments, Sample, materialised, meta_of, tensors_by_name
from phi.testing.checker.cases import lists
from phi.testing.checker.cases.case import COMPILED, LONG_SUMS, OPTIONS, PLAIN, Case, at_other_ranks, viewed
from phi.testing.checker.cases.extremes import WITH_NAN
from phi.testing.checker.gradients.names import COMPILE, GRAD, WANTED
from phi.testing.checker.references import NoAnswer, Reference, TorchReference
from phi.testing.checker.subjects.subject import Call, Refused, Subject

_FIRST_SEED = 100  # past those of the inputs


class Backward(Subject):
    def __init__(self, forward: Subject, reference: Reference | None) -> None:
        """Only outputs that the forward pass's `reference` gives get an upstream gradient."""
        self.forward, self._reference = forward, reference
        self.place, self.recipe, self.guesses = forward.place, forward.recipe, forward.guesses
        self.declares_outputs = forward.declares_outputs

    @abstractmethod
    def has_gradient(self, name: str) -> bool:
        """For an input of floats."""

    @abstractmethod
    def differentiable(self, forward: Call, wanted: Sequence[str]) -> dict[str, TensorMeta]:
        """The outputs through which a gradient can flow."""

    @abstractmethod
    def accepted(self, arguments: Arguments, case: Case) -> Call:
        """`prepare`, with any refusal as `Refused`."""

    def forward_call(self, case: Case) -> Call:
        return self.forward.planned(case)

    def cases(self, dtype: DataType) -> Iterator[Case]:
        yield from lists.more_cases(self.recipe, dtype)
        yield from lists.upstream_cases(self._plain_outputs)
        seen: set[str] = set()
        for variant, arguments in lists.plain_variants(self.recipe, dtype)[1].items():
            if not seen.issuperset(inputs := self._inputs(arguments)):
                yield from lists.subset_cases(inputs, variant if seen else "")
                seen.update(inputs)

    def planned(self, case: Case) -> Call:
        forward = self.forward_call(case)
        if forward.objection:
            return forward
        if not (wanted := case.wanted or self._inputs(forward.arguments)):
            raise Refused("no input has a gradient")
        outputs = self.differentiable(forward, wanted)
        view = case.upstream or ("" if case.subject else case.view)
        low = 0.25 if case.family == LONG_SUMS else -2
        upstream = {
            name + GRAD: viewed(Sample(meta.dims, meta.dtype, low, seed=_FIRST_SEED + at), view)
            for at, (name, meta) in enumerate(outputs.items())
            if case.through in ("", name) and name not in self._unknown_outputs
        }
        if not upstream:
            raise Refused("no output has a gradient")
        arguments = forward.arguments | upstream | {WANTED: wanted}
        return self.accepted(arguments | ({COMPILE: True} if case.family == COMPILED else {}), case)

    def extreme_cases(self, dtype: DataType) -> Iterator[Case]:
        """Where a NaN goes in a backward pass is a matter of convention. Finite differences say nothing here."""
        cases = lists.extreme_cases(dtype) if isinstance(self._reference, TorchReference) else ()
        return (case for case in cases if case.values != WITH_NAN)

    def notes(self, ran: Sequence[Case]) -> Iterator[str]:
        if unknown := sorted(self._unknown_outputs):
            yield f"those that come through {', '.join(unknown)}, which the reference does not give"

    def _inputs(self, arguments: Arguments) -> tuple[str, ...]:
        floats = (x for x, tensor in tensors_by_name(arguments).items() if meta_of(tensor, HOST).dtype in FLOAT_TYPES)
        return tuple(filter(self.has_gradient, floats))

    @cached_property
    def _plain(self) -> tuple[Arguments, list[str]]:
        """The arguments of some call that is accepted, and its differentiable outputs."""
        plain = Case(OPTIONS, PLAIN)
        for case in (replace(each, dtype=dtype) for dtype in self.dtypes for each in (plain, *at_other_ranks(plain))):
            try:
                call = self.forward_call(case)
                if not call.objection:
                    return call.arguments, list(self.differentiable(call, self._inputs(call.arguments)))
            except Refused:
                continue
        return {}, []

    @cached_property
    def _unknown_outputs(self) -> set[str]:
        arguments, outputs = self._plain
        if self._reference is None or len(outputs) < 2:
            return set()
        try:
            return set(outputs) - next(self._reference.answers(materialised(arguments), self.place)).keys()
        except NoAnswer:
            return set()

    @property
    def _plain_outputs(self) -> list[str]:
        return [name for name in self._plain[1] if name not in self._unknown_outputs]
