"""Any function of torch tensors. With no shape inference to ask, a call is tried to see whether it is accepted."""

import dis
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.core.meta import TensorMeta
from phi.core.place import HOST, Place
from phi.registry.define.source import is_library_code
from phi.testing.calls.caller import Caller
from phi.testing.calls.recipes import Recipe
from phi.testing.calls.samples import Arguments, materialised, meta_of, tensors_in
from phi.testing.checker.cases import lists
from phi.testing.checker.cases.case import COMPILED, EMPTIES, SCALARS, TAILS, Case
from phi.testing.checker.gradients.names import COMPILE, WANTED, parts_of
from phi.testing.checker.references import Reference, first_line
from phi.testing.checker.subjects.backward import Backward
from phi.testing.checker.subjects.guarded_function import run_function
from phi.testing.checker.subjects.subject import Call, Ran, Refused, Subject
from phi.testing.checker.values.tolerances import tolerance_of


class FunctionSubject(Subject):
    declares_outputs = False

    def __init__(
        self,
        caller: Caller,
        place: Place,
        dtypes: Sequence[DataType],
        recipe: Recipe,
        guesses: bool,
        on_host: Collection[str] = (),
    ) -> None:
        """The tensors that are named `on_host` stay there."""
        self.name, self.place, self.dtypes, self.recipe, self.guesses = caller.name, place, dtypes, recipe, guesses
        self.caller, self._on_host = caller, on_host
        self._ranks: dict[tuple[int, DataType], bool] = {}

    def cases(self, dtype: DataType) -> Iterator[Case]:
        return self.meaningful(lists.more_cases(self.recipe, dtype), dtype)

    def meaningful(self, cases: Iterator[Case], dtype: DataType) -> Iterator[Case]:
        """A user's arguments say what broadcasts. And a guessed label would be out of bounds in a shrunk input."""
        plain = next(iter(lists.plain_variants(self.recipe, dtype)[1].values()))
        may_shrink = self.guesses and all(meta_of(each, HOST).dtype is dtype for each in tensors_in(plain))
        return (case for case in cases if may_shrink or not case.shrunk_to)

    def prepare(self, arguments: Arguments, inplace: bool = False) -> Call:
        dtypes = [meta_of(each, HOST).dtype for each in tensors_in(parts_of(arguments).forward)]
        if not dtypes:
            raise InvalidArgumentError(f"the arguments of {self.name} hold no tensor")
        coarsest = max(dtypes, key=lambda each: tolerance_of(each.torch_dtype))
        return Call(arguments, coarsest, {}, partial(run_function, self.caller, self.place, self._on_host))

    def planned(self, case: Case) -> Call:
        arguments = self.arguments_of(case)
        call = self._tried(arguments, case)
        return replace(call, arguments=arguments | {COMPILE: True}) if case.family == COMPILED else call

    def _tried(self, arguments: Arguments, case: Case) -> Call:
        """A call that raises by accident is accepted, so that it can be seen to fail."""
        call = self.prepare(arguments)
        try:
            outputs = call.run(materialised(arguments), 0).outputs
        except Exception as error:
            is_odd = case.family in (EMPTIES, SCALARS) or (case.may_be_meaningless and self.guesses)
            if is_odd or _is_deliberate(error) or not self._takes_rank_of(case):
                raise Refused(f"the function refuses them ({first_line(error)})") from None
            return call
        return replace(call, outputs={name: meta_of(each, HOST) for name, each in outputs.items()})

    def works_on(self, arguments: Arguments) -> bool:
        try:
            self.prepare(arguments).run(materialised(arguments), 0)
        except Exception:
            return False
        return True

    def as_code(self, inplace: bool) -> tuple[Any, None]:
        return self.caller.target, None

    def _takes_rank_of(self, case: Case) -> bool:
        rank, dtype = key = len(case.dims), case.dtype
        if key not in self._ranks:
            probes = (Case(TAILS, dims, dtype=dtype) for dims in ((2, 3, 4, 6)[4 - rank :], (2, 2, 16, 16)[4 - rank :]))
            self._ranks[key] = any(self.works_on(each.arguments(self.recipe) or {}) for each in probes)
        return self._ranks[key]


class FunctionBackward(Backward):
    """What autograd makes of it."""

    forward: FunctionSubject

    def __init__(
        self,
        forward: FunctionSubject,
        reference: Reference | None,
        inputs: Collection[str] = (),
        outputs: Collection[str] = (),
    ) -> None:
        """Only the named `inputs` and `outputs` have gradients, if any are named."""
        super().__init__(forward, reference)
        self.name, self.dtypes = f"{forward.name} (backward)", [each for each in forward.dtypes if each.is_floating]
        self._named_inputs, self._named_outputs = inputs, outputs

    def cases(self, dtype: DataType) -> Iterator[Case]:
        return self.forward.meaningful(super().cases(dtype), dtype)

    def has_gradient(self, name: str) -> bool:
        return not self._named_inputs or name in self._named_inputs

    def differentiable(self, forward: Call, wanted: Sequence[str]) -> dict[str, TensorMeta]:
        try:
            outputs = forward.run(materialised(parts_of(forward.arguments).forward) | {WANTED: wanted}, 0).outputs
        except Exception as error:
            raise Refused(f"the function refuses inputs that require grad ({first_line(error)})") from None
        named = self._named_outputs or outputs
        return {x: meta_of(each, HOST) for x, each in outputs.items() if x in named and each.is_floating_point()}

    def accepted(self, arguments: Arguments, case: Case) -> Call:
        call = self.prepare(arguments)
        upstream = {name: meta_of(each, HOST) for name, each in parts_of(arguments).upstream.items()}
        return replace(call, outputs=upstream, run=partial(_unless_refused, call, case.family in (EMPTIES, SCALARS)))

    def prepare(self, arguments: Arguments, inplace: bool = False) -> Call:
        return self.forward.prepare(arguments)

    def as_code(self, inplace: bool) -> tuple[Any, None]:
        return self.forward.as_code(inplace)


def _unless_refused(call: Call, is_odd: bool, arguments: Arguments, salt: int) -> Ran:
    try:
        return call.run(arguments, salt)
    except Exception as error:
        if is_odd or (_is_deliberate(error) and isinstance(error, NotImplementedError)):
            raise Refused(f"its backward pass raised {first_line(error)}") from None
        raise


def _is_deliberate(error: Exception) -> bool:
    """Whether it comes from a `raise` or an `assert` of the function's own, and not from a library that it calls."""
    last = error.__traceback__
    assert last is not None
    while last.tb_next is not None:
        last = last.tb_next
    frame = last.tb_frame
    is_a_raise = dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return is_a_raise and not is_library_code(frame.f_code.co_filename) and package not in ("triton", "numpy")
