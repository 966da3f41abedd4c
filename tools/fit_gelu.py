"""Fit the polynomials of phi/ops/activations.py, and print them with their errors."""

from collections.abc import Callable
from typing import Any

import mpmath
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[np.float64]

LAST = 6  # past it both tails are below 4e-8, and a negative highest term takes them to 0
ABSOLUTE, RELATIVE = 2.0**-25, 2.0**-10  # of each point, the stricter one counts
MILLS_SCALE = 4


def slope_tail(a: Any) -> Any:
    """The slope of gelu at -a."""
    return mpmath.ncdf(-a) - a * mpmath.npdf(a)


def fit_exponent(exact: Callable[[Any], Any], factor: Callable[[Any], Any], degree: int) -> tuple[list[float], float]:
    """P such that `factor(a) * 2**P(a)` is near `exact(a)`, and equal at 0. Reweighting levels the errors."""
    points = np.linspace(0, LAST, 3000)[1:]
    first = float(mpmath.log(exact(0) / factor(0), 2))
    values = np.array([float(exact(a)) for a in points])
    target = np.array([float(mpmath.log(exact(a) / factor(a), 2)) for a in points]) - first
    strictness = np.log(2) / np.minimum(ABSOLUTE / np.abs(values), RELATIVE)
    basis = (points[:, None] / LAST) ** np.arange(1, degree + 1) * strictness[:, None]
    weights: Array = np.ones_like(points)
    for _ in range(500):
        root = np.sqrt(weights)
        found = np.linalg.lstsq(basis * root[:, None], target * strictness * root)[0]
        errors = np.abs(basis @ found - target * strictness)
        weights = weights * errors / (weights @ errors)
    return [first, *(found / LAST ** np.arange(1, degree + 1)).tolist()], float(errors.max())


def scaled_tail(u: Any) -> Any:
    """Φ(-a) exp(a²/2) / t, where t = (u + 1) / 2 = MILLS_SCALE / (MILLS_SCALE + a)."""
    t = (u + 1) / 2
    a = MILLS_SCALE / t - MILLS_SCALE
    return mpmath.ncdf(-a) * mpmath.exp(a * a / 2) / t


def main() -> None:
    mpmath.mp.dps = 40
    lowest = mpmath.findroot(slope_tail, 0.75)
    print(f"_LOWEST_AT = {float(lowest)}")
    fits = {
        "_TAIL": fit_exponent(lambda a: mpmath.ncdf(-a), lambda _: 1, 8),
        "_SLOPE_TAIL": fit_exponent(slope_tail, lambda a: lowest - a, 9),
    }
    for name, (coefficients, error) in fits.items():
        print(f"{name} = ({', '.join(f'{each:.9g}' for each in coefficients)})  # {error:.2f} of the tolerance")
    coefficients, error = mpmath.chebyfit(scaled_tail, [-0.82, 1], 22, error=True)  # up to a = 40
    print(f"_SCALED_TAIL = {tuple(map(float, reversed(coefficients)))}  # off by {float(error):.1e}")


if __name__ == "__main__":
    main()
