"""The generator's own conversions and functions, and the exact roundings of the compatible mode."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import phi
from phi import functor as fn
from tests.adam_support import adam_arguments
from tests.support import register_functor, same_bits

HALVES = [torch.float16, torch.bfloat16]


@pytest.fixture
def apply(define_op, isa):
    """Runs a function of `x` and a scalar as a generated kernel."""

    def run(expression, x, dtype=None, s=1.0):
        @define_op()
        def op(x: phi.TensorMeta, *, s: phi.Runtime[float]):
            return phi.TensorMeta(x.dims, dtype or x.dtype)

        register_functor(op.name, fn.Functor(lambda x, s: {"out": expression(x, s)}))
        return phi.run(op.name, x, s=s)

    return run


def every_value(dtype):
    return torch.arange(2**16).to(torch.int16).view(dtype)


def assert_equal_or_both_nan(got, want):
    assert torch.equal(got.isnan(), want.isnan())
    assert same_bits(got[~want.isnan()], want[~want.isnan()])


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_value_is_widened_exactly(apply, dtype):
    assert_equal_or_both_nan(apply(lambda x, s: x, every_value(dtype), "float32"), every_value(dtype).float())


@pytest.mark.parametrize("dtype", HALVES)
def test_float32_is_rounded_to_nearest_even(apply, dtype):
    """Each half value, the tie above it, the neighbours of both, and random bits."""
    values = every_value(dtype).double()
    near = torch.cat([values, (values + values.roll(1)) / 2, torch.tensor([65520.0])]).float().view(torch.int32)
    random = torch.randint(-(2**31), 2**31, (200_000,)).to(torch.int32)
    x = torch.cat([near - 1, near, near + 1, random]).view(torch.float32)
    assert_equal_or_both_nan(apply(lambda x, s: x, x, dtype), x.to(dtype))


def test_float64_is_rounded_to_float16_once(apply):
    values = every_value(torch.float16).double()
    ties = (values + values.roll(1)) / 2
    x = torch.cat([ties * (1 + nudge) for nudge in (-(2**-40), 0, 2**-40)])
    with np.errstate(all="ignore"):
        want = torch.from_numpy(x.numpy().astype("float16"))
    assert_equal_or_both_nan(apply(lambda x, s: x, x, "float16"), want)


@pytest.mark.parametrize("scale", [1.5, 1 + 2**-8, 1 + 2**-8 + 2**-23, 0.7, 2.0**-9])
@pytest.mark.parametrize("dtype", HALVES)
def test_half_in_and_half_out(apply, dtype, scale):
    x = every_value(dtype)
    assert_equal_or_both_nan(apply(lambda x, s: x * s, x, s=scale), (x.float() * scale).to(dtype))


def test_a_nan_with_a_full_payload_is_not_rounded_into_a_number(apply):
    nan = torch.tensor(2**63 - 1).view(torch.float64).item()
    assert apply(lambda x, s: x * s, torch.ones(70, dtype=torch.bfloat16), s=nan).isnan().all()


def test_conditions_are_stored_as_bools(apply):
    x = torch.randn(70)
    assert torch.equal(apply(lambda x, s: x > s, x, "bool", s=0.25), x > 0.25)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("name", "units"), [("exp", 1.5), ("log", 1.5), ("floor", 0)])
def test_functions_are_accurate_over_the_whole_range(apply, name, units, dtype):
    info = torch.finfo(dtype)
    every_size = torch.randint(0, 256, (100_000 * dtype.itemsize,)).to(torch.uint8).view(dtype)
    spread = [torch.randn(50_000, dtype=dtype) * scale + 1 for scale in (0.01, 0.5, 40, 400)]
    special = torch.tensor([0, -0.0, 1, -1, math.inf, -math.inf, math.nan, info.max, info.tiny / 8], dtype=dtype)
    x = torch.cat([every_size, *spread, special])
    got = apply(lambda x, s: getattr(fn, name)(x), x).numpy()
    with np.errstate(all="ignore"):
        want = getattr(np, name)(x.numpy().astype(np.longdouble))
        rounded = want.astype(got.dtype)
        close = np.abs(got - want) <= units * np.spacing(np.abs(rounded))
    assert (close | (got == rounded) | (np.isnan(got) & np.isnan(want))).all()
    assert np.array_equal(np.signbit(got[got == 0]), np.signbit(rounded[got == 0]))


def exact_fma(kind):
    def fma(x, y, z):
        exact = Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z))
        guess = kind(float(exact))
        neighbours = guess, np.nextafter(guess, kind(np.inf)), np.nextafter(guess, kind(-np.inf))
        return min(neighbours, key=lambda each: abs(Fraction(float(each)) - exact))

    return np.vectorize(fma, otypes=[kind])


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_compatible_mode_rounds_exactly_as_specified(isa, kind):
    arguments = adam_arguments((300,), "cpu", torch.from_numpy(np.zeros(0, kind)).dtype, coeff=0.1)
    for name in ("grad", "moment2"):  # down to denormals
        arguments[name] *= torch.logspace(0, -42, 300)
    p, g, m, v = (arguments[name].numpy() for name in ("param", "grad", "moment1", "moment2"))
    lr, coeff, beta1, beta2, epsilon = map(kind, (0.05, 0.1, 0.9, 0.999, 1e-8))
    fma = exact_fma(kind)
    p = fma(-(lr * coeff), p, p)
    m, v = fma(beta1, m, fma(-beta1, g, g)), fma(beta2, v, fma(-beta2, g * g, g * g))
    size, correction = lr / (1 - kind(math.pow(beta1, 3))), np.sqrt(1 - kind(math.pow(beta2, 3)))
    p = p - (size * m) / (np.sqrt(v) / correction + epsilon)
    with phi.flags(use_accuracy_compatible_kernel=True):
        result = phi.run("adamw", **arguments)
    assert all(same_bits(*pair) for pair in zip(result[:3], (p, m, v), strict=True))
