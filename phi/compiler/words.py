"""Work on the bits of a float32, whatever a functor's compute type is."""

from collections.abc import Callable
from typing import Union

from phi.compiler.value import Value
from phi.core.dtype import DataType

Term = Union["Word", float]


def _binary(operation: str, dtype: DataType | None = None) -> Callable[["Word", Term], "Word"]:
    return lambda left, right: left.apply(operation, right, dtype=dtype)


class Word:
    """An int32, a float32 or a condition. Unlike a `Value` it keeps its type, and a number beside it takes that."""

    def __init__(self, value: Value, dtype: DataType | None = None) -> None:
        self.value = value.tracer.convert(value, dtype) if dtype else value
        self.dtype = self.value.instruction.dtype

    @classmethod
    def loaded(cls, stored: Value) -> "Word":
        """An input of integers, with no float on the way."""
        return cls(stored.tracer.record(stored.instruction._replace(dtype=DataType.INT32)))

    __add__, __sub__, __mul__ = _binary("add"), _binary("sub"), _binary("mul")
    __and__, __or__ = _binary("bit_and"), _binary("bit_or")
    __lshift__, __rshift__ = _binary("shift_left"), _binary("shift_right")
    __lt__, differs_from = _binary("lt", DataType.BOOL), _binary("ne", DataType.BOOL)

    def __rsub__(self, number: float) -> "Word":
        return self._like(number) - self

    @property
    def bits(self) -> "Word":
        return self.apply("reinterpret", dtype=DataType.INT32)

    @property
    def as_float(self) -> "Word":
        return self.apply("reinterpret", dtype=DataType.FLOAT32)

    def at_least(self, bound: float) -> "Word":
        return self.unless(self < bound, bound)

    def at_most(self, bound: float) -> "Word":
        return self.unless(self._like(bound) < self, bound)

    def unless(self, condition: "Word", other: Term) -> "Word":
        return condition.apply("where", self._like(other), self, dtype=self.dtype)

    def apply(self, operation: str, *others: Term, dtype: DataType | None = None) -> "Word":
        operands = [self.value, *(self._like(other).value for other in others)]
        return Word(self.value.tracer.emit(operation, operands, dtype or self.dtype))

    def _like(self, term: Term) -> "Word":
        return term if isinstance(term, Word) else Word(self.value.tracer.convert(term, self.dtype))
