"""What a survey needs of the thing that it checks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from phi.core.dtype import DataType
from phi.core.place import HOST, Place
from phi.testing.calls.recipes import Recipe
from phi.testing.calls.samples import Arguments
from phi.testing.calls.supplied import Supplied
from phi.testing.checker.cases import lists
from phi.testing.checker.cases.case import Case
from phi.testing.checker.guarded import Fault, Outputs
from phi.testing.checker.references import OTHER_NOISE, NoAnswer, Reference, first_line, plain_copies

HOW_TO_SUPPLY = "pass arguments=, a function from dims and a dtype to the call's arguments by name"


class Refused(Exception):
    """The call is not one that the subject is meant for, and the message says why."""


class Ran(NamedTuple):
    outputs: Outputs
    faults: Sequence[Fault] = ()


@dataclass(frozen=True)
class Call:
    """One that is ready to run."""

    arguments: Arguments
    dtype: DataType  # which sets the tolerance
    outputs: Mapping[str, Any]  # the metas of the forward pass's
    run: Callable[[Arguments, int], Ran]  # under guard, given the arguments as host tensors and a salt for the noise
    objection: str | None = None  # of the kernel's `when`
    conversions: Mapping[str, DataType] = field(default_factory=dict)  # of inputs, before the kernel sees them
    terms: Callable[[Arguments], float] = lambda _: 0  # the size of those that may cancel in a result


class Subject(ABC):
    name: str
    place: Place
    dtypes: Sequence[DataType]
    recipe: Recipe
    guesses: bool  # whether the recipe is a guess
    declares_outputs = True  # whether shape inference vouches for which there are, and for their dtypes
    rtol: float | None = None  # in place of the dtypes' own

    @abstractmethod
    def cases(self, dtype: DataType) -> Iterator[Case]:
        """Those besides the core ones."""

    @abstractmethod
    def prepare(self, arguments: Arguments, inplace: bool = False) -> Call:
        """Raises if the call is refused."""

    @abstractmethod
    def planned(self, case: Case) -> Call:
        """Raises `Refused` if there can be no such call."""

    @abstractmethod
    def as_code(self, inplace: bool) -> tuple[Any, str | None]:
        """The first two arguments of `check_call`."""

    def extreme_cases(self, dtype: DataType) -> Iterator[Case]:
        return lists.extreme_cases(dtype)

    def itself(self) -> Reference:
        return _Itself(self)

    def notes(self, ran: Sequence[Case]) -> Iterator[str]:
        """What else a survey that ran these has not covered."""
        return iter(())

    def arguments_of(self, case: Case) -> Arguments:
        if arguments := case.arguments(self.recipe):
            return arguments
        error = self.recipe.errors.get(case.dims) if isinstance(self.recipe, Supplied) else None
        raise Refused(f"arguments raised {first_line(error)}" if error else "there are no such arguments")


class _Itself:
    """On plain copies, and amid other noise."""

    def __init__(self, subject: Subject) -> None:
        self.name, self._subject = subject.name, subject

    def answers(self, arguments: Arguments, place: Place) -> Iterator[Outputs]:
        given = plain_copies(arguments, HOST.device)
        try:
            call = self._subject.prepare(given)
            if call.objection:
                raise Refused(call.objection)
            outputs, faults = call.run(given, OTHER_NOISE)
        except Exception as error:
            raise NoAnswer(error) from error
        if faults:
            raise NoAnswer(f"it {faults[0].kind} itself")
        yield outputs
