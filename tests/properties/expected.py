"""What an output may hold: for each element, the values that one rounding of a correct result can give."""

import math
from typing import NamedTuple

import torch

from tests.properties.bounded import Bounded, Complex, computed_in


class Interval(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor
    unspecified: torch.Tensor | bool = False


class Expected(NamedTuple):
    dtype: torch.dtype
    parts: list[Interval]  # two for a complex type
    signed_zeros: bool = False
    unchanged: bool = False  # so that an in-place call need not write it

    def reshaped(self, dims):
        parts = [
            Interval(*(each.reshape(dims) for each in torch.broadcast_tensors(*_tensors(part)))) for part in self.parts
        ]
        return self._replace(parts=parts)

    def check(self, got, name):
        dims = self.parts[0].low.shape
        assert (got.dtype, got.shape) == (self.dtype, dims), (
            f"{name} is {got.dtype} {got.shape}, not {self.dtype} {dims}"
        )
        for have, (low, high, unspecified) in zip(real_parts(got), self.parts, strict=True):
            have = have.to(low.dtype)
            right = (low <= have) & (have <= high) | low.isnan() & have.isnan()
            if self.signed_zeros:
                right &= (
                    (low != 0) | (high != 0) | (have.signbit() == low.signbit()) | (have.signbit() == high.signbit())
                )
            if (wrong := ~(right | unspecified)).any():
                at = tuple(wrong.nonzero()[0].tolist())
                raise AssertionError(
                    f"{name}{list(at)} is {have[at].item()}, not from {low[at].item()} to {high[at].item()}; "
                    f"{wrong.sum()} of {wrong.numel()} are wrong"
                )


def _tensors(part):
    return map(torch.as_tensor, part)


def real_parts(tensor):
    return torch.view_as_real(tensor).unbind(-1) if tensor.is_complex() else [tensor]


def exactly(tensor):
    wide = torch.double if tensor.is_floating_point() or tensor.is_complex() else torch.long
    return Expected(tensor.dtype, [Interval(part.to(wide), part.to(wide)) for part in real_parts(tensor)], True)


def unchanged(tensor):
    return exactly(tensor)._replace(unchanged=True)


def stored(value, dtype, signed_zeros=False):
    """A `Bounded`, a `Complex` or a tensor of integers, converted to `dtype`."""
    if torch.is_tensor(value):
        is_integer = not (dtype.is_floating_point or dtype.is_complex)
        return exactly(value.to(dtype)) if is_integer else stored(computed_in(dtype, value), dtype)
    parts = [value.real, value.imag] if isinstance(value, Complex) else [value]
    if dtype == torch.bool:
        nonzero = sum(part.value != 0 for part in parts) > 0
        return Expected(
            dtype, [Interval(nonzero.long(), nonzero.long(), sum(p.sign_in_doubt | p.unknown for p in parts) > 0)]
        )
    if dtype.is_complex:
        real, imag, *_ = *parts, Bounded(torch.zeros_like(parts[0].value), 0, parts[0].precision)
        return Expected(dtype, [_rounded(part, dtype.to_real()) for part in (real, imag)], signed_zeros)
    if dtype.is_floating_point:
        return Expected(dtype, [_rounded(parts[0], dtype)], signed_zeros)
    low, high, unknown = ends(parts[0], torch.trunc)
    fits = (low >= torch.iinfo(dtype).min) & (high < float(torch.iinfo(dtype).max + 1))
    return Expected(dtype, [Interval(low, high, unknown | ~fits)])


def stored_stochastically(value):
    """Either of the bfloat16 numbers around it."""
    low, high, unknown = ends(value, lambda each: each)
    down, up = nearest(low, torch.bfloat16, torch.floor), nearest(high, torch.bfloat16, torch.ceil)
    return Expected(torch.bfloat16, [Interval(down, up, unknown)])


def ends(value, convert):
    """`convert` must never decrease."""
    low, high = (torch.where(value.error == 0, value.value, value.value + way * value.error) for way in (-1, 1))
    return Interval(convert(low), convert(high), value.unknown)


def nearest(value, dtype, to_whole=torch.round):
    """One rounding from float64, where torch would go through float32."""
    if dtype == torch.float64:
        return value
    limits = torch.finfo(dtype)
    power_of_two = (value.view(torch.long) & 0x7FF << 52).view(torch.double)
    spacing = power_of_two.clamp(limits.tiny, 2.0**1000) * limits.eps
    result = to_whole(value / spacing) * spacing
    return torch.where(result.abs() > limits.max, result * math.inf, result)


def _rounded(value, dtype):
    low, high, unknown = ends(value, lambda each: nearest(each, dtype))
    if dtype == torch.float8_e4m3fn:  # it has no inf, and versions of torch differ on what stands in for one
        unknown = unknown | low.isinf() | high.isinf()
    return Interval(low, high, unknown)
