"""Arithmetic in float64 that keeps, for each element, how far a correct kernel's result may lie from it."""

import math
from typing import NamedTuple

import torch

# A kernel adds a long sum in short runs, so its error stops growing with the number of terms.
LONGEST_RUN = 128


class Precision(NamedTuple):
    dtype: torch.dtype
    relative: float  # what one operation may lose
    absolute: float
    highest: float  # beyond this a kernel may have overflowed
    literal: bool  # whether a kernel does these very operations


def literal(dtype):
    """For a formula that a kernel follows. In float64 half of the allowance is for the reference's own rounding."""
    limits = torch.finfo(compute_type(dtype))
    return Precision(compute_type(dtype), limits.eps, limits.tiny * limits.eps, limits.max, True)


def rearranged(dtype):
    """For one that it may reorder, with division and roots two units off, and with denormals flushed."""
    limits = torch.finfo(compute_type(dtype))
    return Precision(compute_type(dtype), 3 * limits.eps, limits.tiny * 2**10, limits.max / 2**10, False)


def compute_type(dtype):
    return torch.float64 if dtype in (torch.float64, torch.cdouble) else torch.float32


class Bounded:
    """`value`, give or take `error`. An infinite error allows anything, as after an overflow that order could avoid."""

    def __init__(self, value, error, precision):
        self.value, self.error = torch.broadcast_tensors(value, torch.as_tensor(error, dtype=torch.float64))
        self.precision = precision

    @classmethod
    def of(cls, given, precision):
        """An input, as the compute type holds it."""
        value = given.double() if torch.is_tensor(given) else torch.tensor(float(given), dtype=torch.float64)
        size = value.abs()
        exact = value.to(precision.dtype) == value
        if not (given.is_floating_point() if torch.is_tensor(given) else isinstance(given, float)):
            exact &= size < 2**53
        if not precision.literal:
            exact &= (size == 0) | (size > precision.absolute)
        error = torch.where(exact, 0, precision.relative * size + precision.absolute)
        error = torch.where(size > torch.finfo(precision.dtype).max, math.inf, error)
        return cls(value, torch.where(value.isfinite(), error, 0), precision)

    @property
    def unknown(self):
        return self.error == math.inf

    @property
    def sign_in_doubt(self):
        return (self.error > 0) & (self.value.abs() <= self.error)

    def unless(self, unknown):
        return Bounded(self.value, torch.where(unknown, math.inf, self.error), self.precision)

    def within(self, precision):
        """Carried on in another type."""
        if precision.relative <= self.precision.relative:
            return Bounded(self.value, self.error, precision)
        return Bounded(self.value, self.error + Bounded.of(self.value, precision).error, precision)

    def __neg__(self):
        return Bounded(-self.value, self.error, self.precision)

    def __add__(self, other):
        a, b = self._with(other)
        return _rounded(a.value + b.value, a.error + b.error, a, b)

    def __sub__(self, other):
        return self + -self._with(other)[1]

    def __rsub__(self, other):
        return -self + other

    def __mul__(self, other):
        a, b = self._with(other)
        product = _rounded(a.value * b.value, a.value.abs() * b.error + (b.value.abs() + b.error) * a.error, a, b)
        return product.unless(a.value.isinf() & b.sign_in_doubt | b.value.isinf() & a.sign_in_doubt)

    def __truediv__(self, other):
        a, b = self._with(other)
        value = a.value / b.value
        error = (a.error + value.abs() * b.error) / (b.value.abs() - b.error)
        quotient = _rounded(value, error, a, b, special=b.value == 0)
        return quotient.unless(b.sign_in_doubt | (b.value == 0) & a.sign_in_doubt)

    def sqrt(self):
        value = self.value.sqrt()
        return _rounded(value, torch.fmin(self.error.sqrt(), self.error / value), self)

    def maximum(self, other):
        a, b = self._with(other)
        value = torch.maximum(a.value, b.value)
        error = torch.maximum(*(each.error - (value - each.value) for each in (a, b)))
        return Bounded(value, torch.where(value.isfinite(), error, 0), a.precision).unless(a.unknown | b.unknown)

    def minimum(self, other):
        return -(-self).maximum(-other)

    def sum_to_size(self, dims):
        if self.value.shape == dims:
            return self
        value, error = self.value.sum_to_size(dims), self.error.sum_to_size(dims)
        size = self.value.abs().nan_to_num(0, 0).sum_to_size(dims)
        terms = min(self.value.numel() // max(value.numel(), 1), LONGEST_RUN)
        # Whole numbers add up exactly in any order. Only so does one term that is lost from a million show.
        whole = ((self.value != self.value.round()) | (self.error > 0)).sum_to_size(dims) == 0
        error = error + torch.where(whole & (size < 2**24), 0, terms * self.precision.relative * (size + error))
        unknown = ~(size + error < self.precision.highest)
        return Bounded(value, torch.where(value.isfinite(), error, 0), self.precision).unless(unknown)

    def _with(self, other):
        other = other if isinstance(other, Bounded) else Bounded.of(other, self.precision)
        precision = max(self.precision, other.precision, key=lambda each: each.relative)
        return self.within(precision), other.within(precision)


def _rounded(value, error, *operands, special=False):
    """One operation's result, given the error that it inherits. With a NaN or an inf it has only one right answer."""
    precision, unknown = operands[0].precision, False
    for each in operands:
        special, unknown = ~each.value.isfinite() | special, each.unknown | unknown
    fits = value.float() == value if precision.literal and precision.dtype == torch.float32 else value == 0
    error = torch.where(fits & (error == 0), 0, error + precision.relative * value.abs() + precision.absolute)
    unknown = unknown | ~special & ~(value.abs() + error <= precision.highest)
    return Bounded(value, torch.where(special, 0, error), precision).unless(unknown)


def where(test, first, second):
    value, error = torch.where(test, first.value, second.value), torch.where(test, first.error, second.error)
    return Bounded(value, error, first.precision)


class Complex:
    def __init__(self, real, imag):
        self.real, self.imag = real, imag

    def __neg__(self):
        return Complex(-self.real, -self.imag)

    def __add__(self, other):
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other):
        return self + -other

    def __mul__(self, other):
        real = self.real * other.real - self.imag * other.imag
        return Complex(real, self.real * other.imag + self.imag * other.real)

    def sum_to_size(self, dims):
        return Complex(self.real.sum_to_size(dims), self.imag.sum_to_size(dims))


def conj(value):
    return Complex(value.real, -value.imag) if isinstance(value, Complex) else value


def computed_in(dtype, given):
    """A tensor or a number, ready for arithmetic in this type. Integers and bools are int64, and wrap when stored."""
    if not torch.is_tensor(given):
        given = torch.tensor(given, dtype={float: torch.double, complex: torch.cdouble}.get(type(given)))
    if dtype == torch.bool:
        return given.bool().long()
    if given.is_complex():
        given = given.to(torch.cdouble)
    real, imag = (given.real, given.imag) if given.is_complex() else (given, torch.zeros(given.shape))
    if dtype.is_complex:
        return Complex(Bounded.of(real, literal(dtype)), Bounded.of(imag, literal(dtype)))
    return Bounded.of(real, literal(dtype)) if dtype.is_floating_point else real.long()
