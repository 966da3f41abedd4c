"""Complex numbers, as pairs of real values, so that no backend needs to know them.

Each complex tensor reaches a loop as two real views. A lazy conjugation or negation is one more instruction.
"""

from dataclasses import dataclass
from typing import Union

from phi.compiler.value import Value

ComplexLike = Union["Complex", complex]


@dataclass(frozen=True, eq=False)
class Complex:
    """What each of a functor's inputs is in a complex call. It has `+`, `-` and `*`."""

    real: Value
    imag: Value

    def __add__(self, other: ComplexLike) -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: ComplexLike) -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __rsub__(self, other: ComplexLike) -> "Complex":
        return Complex(other.real - self.real, other.imag - self.imag)

    def __mul__(self, other: ComplexLike) -> "Complex":
        return Complex(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    __radd__, __rmul__ = __add__, __mul__
