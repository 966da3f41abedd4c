"""The functions of the functor language."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import TypeVar

import torch

from phi.compiler import expansions, primitives
from phi.compiler.complex_value import Complex
from phi.compiler.graph import Level
from phi.compiler.value import Numeric, UntraceableError, Value, tracer_of, where
from phi.core.dtype import FLOAT8_TYPES, DataType, dtype_of
from phi.core.errors import InvalidArgumentError

_Number = TypeVar("_Number", Value, Complex)


def sqrt(x: Value) -> Value:
    """The square root. In float32 on a GPU it may be two units in the last place off, and so may `/`."""
    return primitives.sqrt(x)


def sqrt_rounded(x: Value) -> Value:
    """The square root, rounded as IEEE 754 prescribes."""
    return primitives.sqrt_rounded(x)


def divide_rounded(x: Numeric, y: Numeric) -> Value:
    """`x / y`, rounded as IEEE 754 prescribes."""
    return primitives.divide_rounded(x, y)


def fma(x: Numeric, y: Numeric, z: Numeric) -> Value:
    """`x * y + z` as one operation."""
    return primitives.fma(x, y, z)


def multiply_add(x: Numeric, y: Numeric, z: Numeric) -> Value:
    """`x * y + z`, as one operation where the hardware has one."""
    return primitives.multiply_add(x, y, z)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The polynomial in `x` with these coefficients, of which there are at least two. The constant comes first."""
    return expansions.polynomial(x, coefficients)


def exp(x: Value) -> Value:
    return primitives.exp(x)


def fast_exp2(x: Value) -> Value:
    """`2 ** x`, within two units in the last place. Near the ends of the normal range it may already be 0 or inf."""
    return primitives.fast_exp2(x)


def log(x: Value) -> Value:
    return primitives.log(x)


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def sigmoid(x: Value) -> Value:
    return primitives.sigmoid(x)


def tanh(x: Value) -> Value:
    return primitives.tanh(x)


def erf(x: Value) -> Value:
    return primitives.erf(x)


def normal_cdf(x: Value) -> Value:
    """`(1 + erf(x / sqrt(2))) / 2`, in half the steps. In float32 it is within 2e-7, and within 0.2% down to -6."""
    return primitives.normal_cdf(x)


def log1p(x: Value) -> Value:
    """`log(1 + x)`, with all of its digits near 0."""
    return primitives.log1p(x)


def expm1(x: Value) -> Value:
    """`exp(x) - 1`, with all of its digits near 0."""
    return primitives.expm1(x)


def sin(x: Value) -> Value:
    return primitives.sin(x)


def cos(x: Value) -> Value:
    return primitives.cos(x)


def sign(x: Value) -> Value:
    """1, -1 or 0. As in torch, it is 0 for NaN."""
    tracer_of("sign", x)
    return expansions.sign(x)


def clamp(x: Value, min: Numeric | None = None, max: Numeric | None = None) -> Value:
    """NaN if any is NaN, and `max` if the bounds cross. At a bound the gradient goes to `x`, as in torch 2.13."""
    tracer_of("clamp", x)
    if min is None and max is None:
        raise UntraceableError("phi.functor.clamp needs min, max or both")
    for bound, is_beyond in ((min, operator.lt), (max, operator.gt)):
        if isinstance(bound, Value):
            x = where(is_beyond(x, bound) | (bound != bound), bound, x)
        elif bound is not None:
            x = x + bound if math.isnan(bound) else where(is_beyond(x, bound), bound, x)
    return x


def stop_gradient(x: Value) -> Value:
    """`x`, taken as a constant by every derivative."""
    is_flat = isinstance(x, Value) and not x.instruction.dtype.is_floating
    return x if is_flat else primitives.stop_gradient(x)


def round_to(value: Numeric, x: Value | tuple[Value, ...] | torch.dtype | str) -> Value:
    """`value`, rounded to the dtype of the input `x`. `x` may also be a dtype, or a tuple of inputs, which promote.

    Gradients pass through. As the last step of a result, it sets that result's dtype. It does nothing where another
    function has passed a computed value for `x`.
    """
    if isinstance(x, torch.dtype | str):
        tracer, dtype = tracer_of("round_to", value), DataType(x)  # type: ignore[arg-type]
    else:
        inputs = x if isinstance(x, tuple) and x else (x,)
        given = [each for each in inputs if isinstance(each, Value) and (each.is_input or each.stands_for_input)]
        if len(given) < len(inputs):
            raise UntraceableError("phi.functor.round_to takes one of the function's inputs second, for its dtype")
        if any(each.stands_for_input for each in given):
            return given[0].tracer.as_value(value)
        tensors = [each for each in given if each.instruction.level is not Level.CALL] or given
        promoted = functools.reduce(torch.promote_types, (each.stored_as.torch_dtype for each in tensors))
        tracer, dtype = given[0].tracer, dtype_of(promoted)
    if not (dtype.is_floating and tracer.compute_type.is_floating):
        raise InvalidArgumentError(f"phi.functor.round_to rounds to a float type, but that input is {dtype}")
    if dtype in FLOAT8_TYPES:
        raise UntraceableError(f"a value cannot be rounded to {dtype}, only to a float of 16 bits or more")
    (unrounded,) = tracer.unify((value,))
    return tracer.emit("round", [unrounded], unrounded.instruction.dtype, dtype.value)


def floor(x: Value) -> Value:
    return primitives.floor(x)


def maximum(x: Numeric, y: Numeric) -> Value:
    """The larger value, or NaN if either is NaN. A tie shares the gradient evenly, as in torch."""
    return primitives.maximum(x, y)


def minimum(x: Numeric, y: Numeric) -> Value:
    """The smaller value, with the rules of `maximum`."""
    return primitives.minimum(x, y)


def power(base: Numeric, exponent: Numeric) -> Value:
    """`base ** exponent` for per-call scalars. On a GPU it has the bits of `torch.pow`, and costs two launches."""
    result = primitives.power(base, exponent)
    if result.instruction.per_element or result.tracer.over_rows:
        raise InvalidArgumentError("phi.functor.power takes per-call scalars; on elements, use exp and log")
    return result


def round_stochastically(x: Value, draw: Value) -> Value:
    """One of the two bfloat16 numbers around a float32, the nearer the likelier. `draw` is uniform on 0 to 65,535."""
    return where(x != x, x, primitives.round_stochastically(x, draw))


def conj(x: _Number) -> _Number:
    return Complex(x.real, -x.imag) if isinstance(x, Complex) else x


def narrow(x: _Number) -> _Number:
    """Bring a float64 scalar or a condition to the compute type now, and not when it first meets an element."""
    if isinstance(x, Complex):
        return Complex(narrow(x.real), narrow(x.imag))
    return x.tracer.convert(x, x.tracer.compute_type)


def is_normal(x: Value, like: Value | None = None) -> Value:
    """Whether `x` is not zero, denormal, infinite or NaN in the dtype that it is stored in, or that `like` is."""
    limits = torch.finfo((x if like is None else like).stored_as.torch_dtype)
    return (abs(x) >= limits.smallest_normal) & (abs(x) <= limits.max)
