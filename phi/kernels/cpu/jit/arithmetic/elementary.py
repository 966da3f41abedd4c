"""exp, log and floor as vector code, where LLVM would call the C library for each lane.

exp and log are series, within 1.5 units in the last place.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from phi.kernels.cpu.jit.arithmetic.expression import F32, F64, Expr, select


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    exp_terms: int  # of each series, enough to leave a remainder far below the last place
    log_terms: int


_FORMATS = {F32: _Format(23, 127, 8, 5), F64: _Format(52, 1023, 14, 11)}
# ln 2, in a part so short that its product with any exponent is exact, and the rest.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4


def floor(x: Expr) -> Expr:
    whole_from = 2.0 ** _FORMATS[x.element].fraction_bits
    nearest = select(abs(x) < whole_from, (abs(x) + whole_from) - whole_from, x).intrinsic("copysign", x)
    return select(nearest > x, nearest - 1, nearest)


def exp(x: Expr) -> Expr:
    """2^n e^r, with |r| at most half of ln 2."""
    form = _FORMATS[x.element]
    limit = 1.25 * form.bias * math.log(2)  # past which every result is 0 or inf
    clamped = select(x > limit, limit, select(x < -limit, -limit, x))
    rounder = 2.0**form.fraction_bits + 2 * form.bias  # leaves n in the last bits, with the biases of two exponents
    in_last_bits = clamped.intrinsic("fmuladd", 1 / math.log(2), rounder)
    n = in_last_bits - rounder
    r = n.intrinsic("fmuladd", -_LN2_LOW, n.intrinsic("fmuladd", -_LN2_HIGH, clamped))
    series = (r * r).intrinsic("fmuladd", _polynomial(r, [1 / math.factorial(k) for k in range(2, form.exp_terms)]), r)
    half = in_last_bits.bits() >> 1  # 2^n itself may be out of range when the result is not
    return (series + 1) * _with_exponent(half, x) * _with_exponent(in_last_bits.bits() - half, x)


def fast_exp2(x: Expr) -> Expr:
    """2^n 2^r, with |r| at most a half. The lowest n gives 0, so that no slow denormal comes of a large exponent."""
    form = _FORMATS[x.element]
    clamped = select(x > form.bias + 1, form.bias + 1, select(x < -form.bias, -form.bias, x))
    rounder = 2.0**form.fraction_bits + form.bias
    in_last_bits = clamped + rounder
    n = in_last_bits - rounder
    series = _polynomial(clamped - n, [math.log(2) ** k / math.factorial(k) for k in range(form.exp_terms)])
    return series * _with_exponent(in_last_bits.bits(), x)


def log(x: Expr) -> Expr:
    """n ln 2 + 2 atanh(s), where x = 2^n (1 + f), f is between -0.3 and 0.42, and s = f / (2 + f)."""
    form = _FORMATS[x.element]
    shift, whole_from = form.fraction_bits, 2.0**form.fraction_bits
    denormal = x < 2.0 ** (1 - form.bias)
    lowest = x.like(math.sqrt(0.5)).bits()
    bits = select(denormal, x * whole_from, x).bits() + (x.like(1).bits() - lowest)
    f = ((bits & ((1 << shift) - 1)) + lowest).to("bitcast", x.element) - 1
    biased = ((bits >> shift) | x.like(whole_from).bits()).to("bitcast", x.element) - whole_from
    n = biased - select(denormal, x.like(form.bias + shift), form.bias)
    s = f / (f + 2)
    rest = s * s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(1, form.log_terms)])
    result = n * _LN2_HIGH + (f - (s * (f - rest) - n * _LN2_LOW))  # 2s is f - s f, whose larger part is exact
    return select(x > 0, select(x == math.inf, x, result), select(x == 0, x.like(-math.inf), math.nan))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.intrinsic("fmuladd", x, coefficient)
    return result


def _with_exponent(biased: Expr, like: Expr) -> Expr:
    """A power of two. Only the last bits of `biased` count."""
    return (biased << _FORMATS[like.element].fraction_bits).to("bitcast", like.element)
