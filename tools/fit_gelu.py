"""Fit the polynomials of phi/compiler/gelu_tables.py, and print them with their errors."""

from collections.abc import Callable
from typing import Any

import mpmath
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[np.float64]

POINTS = np.linspace(0, 6, 3000)[1:]  # past these both tails are below 4e-8, and P, which only falls, takes them to 0
REWEIGHTINGS = 500


def for_float32(values: Array) -> Array:
    """The relative error to aim for: half of the last place of `1 - value`, and three digits far out."""
    return np.minimum(2**-25 / values, 2**-10)


def for_half_types(values: Array) -> Array:
    """At most half of float16's last place, until that is below 2^-22 even after a multiplication by z."""
    return np.maximum(2**-22 / values / np.maximum(POINTS, 1), 2**-12)


def gate_tail(a: Any) -> Any:
    return mpmath.ncdf(-a)


def slope_tail(a: Any) -> Any:
    return mpmath.ncdf(-a) - a * mpmath.npdf(a)


def scaled_tail(u: Any) -> Any:
    t = (u + 1) / 2
    a = 4 / t - 4
    return gate_tail(a) * mpmath.exp(a * a / 2) / t


def fit_exponent(
    exact: Callable[[Any], Any], factor: Callable[[Any], Any], degree: int, tolerance: Callable[[Array], Array]
) -> str:
    """P such that `factor(a) * 2**P(a)` is near `exact(a)`, and equal at 0. Reweighting levels the errors."""
    first, *rest = (float(mpmath.log(exact(a) / factor(a), 2)) for a in (0, *POINTS))
    strictness = np.log(2) / tolerance(np.array([float(abs(exact(a))) for a in POINTS]))
    powers = np.arange(1, degree + 1)
    basis, target = POINTS[:, None] ** powers * strictness[:, None], (np.array(rest) - first) * strictness
    weights: Array = np.ones_like(POINTS)
    for _ in range(REWEIGHTINGS):
        root = np.sqrt(weights)
        found = np.linalg.lstsq(basis * root[:, None], target * root)[0]
        errors = np.abs(basis @ found - target)
        weights = weights * errors / (weights @ errors)
    turns = map(complex, np.roots((found * powers)[::-1]))
    if found[-1] >= 0 or any(turn.imag == 0 and turn.real > 0 for turn in turns):
        raise ValueError(f"at degree {degree} P rises again, so the tail would grow; try another degree")
    return f"({', '.join(f'{each:.9g}' for each in (first, *found))})  # {errors.max():.2f} of the tolerance"


def main() -> None:
    mpmath.mp.dps = 40
    lowest = mpmath.findroot(slope_tail, 0.75)
    print("LOWEST_AT =", float(lowest))
    print("GATE =", fit_exponent(gate_tail, lambda _: 1, 8, for_float32))
    print("SLOPE =", fit_exponent(slope_tail, lambda a: lowest - a, 10, for_float32))
    print("COARSE_GATE =", fit_exponent(gate_tail, lambda _: 1, 5, for_half_types))
    print("COARSE_SLOPE =", fit_exponent(slope_tail, lambda a: lowest - a, 5, for_half_types))
    coefficients, error = mpmath.chebyfit(scaled_tail, [-0.82, 1], 22, error=True)  # up to a = 40
    print(f"SCALED_GATE = {tuple(map(float, reversed(coefficients)))}  # off by {float(error):.1e}")


if __name__ == "__main__":
    main()
