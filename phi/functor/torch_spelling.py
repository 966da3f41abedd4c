"""torch's functions and a tensor's methods, in the functor language. So a formula may be written as it is in torch.

Each gives torch's value and gradient. One that would mean something else here is refused, with what to write.
"""

import copy
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch

from phi.compiler.value import FROM_OUTSIDE, LastDim, Numeric, UntraceableError, Value, where
from phi.core.dtype import DataType
from phi.functor import functions as fn
from phi.functor import rows

_KNOWN_AS = {"linalg_vector_norm": "vector_norm", "log_sigmoid": "logsigmoid"}
_UNUSED = {"out": None, "dtype": None, "inplace": False}  # torch's Python functions pass their defaults on


def _check_dim(name: str, x: Value, dim: Any) -> None:
    """A function over rows has only the last dimension, and an optimizer's rule only the whole param."""
    if x.tracer.over_tensors:
        if dim is not None:
            raise UntraceableError(f"an optimizer's rule sees a param as a whole, so {name} takes no dim")
    elif not x.tracer.over_rows:
        raise UntraceableError(f"{name} looks along a row, so it needs a function under @phi.rowwise")
    elif dim is None:
        raise UntraceableError(
            f"in torch, {name} without a dim is over the whole tensor, but this function sees one row. Give it dim=-1"
        )
    elif dim not in (-1, (-1,), [-1]):
        raise UntraceableError(f"{name} has dim={dim}, but a row is the last dimension. Give it dim=-1")
    if not x.instruction.per_element:
        raise UntraceableError(f"{name} is given one number, where it needs a value for each element")
    if x.last_dim is LastDim.ONE:
        raise UntraceableError(
            f"{name} is given a value that is broadcast along the row. torch would see one element there, and phi the "
            "whole row. Expand that input before the call"
        )


def _with_last_dim(x: Value, last_dim: LastDim | None) -> Value:
    x = copy.copy(x)
    x.last_dim = last_dim if x.tracer.over_rows else None
    return x


def _keeping_dim(x: Value, keeps: bool) -> Value:
    return _with_last_dim(x, LastDim.ONE if keeps else LastDim.DROPPED)


def _reduction(name: str, reduce: Callable[[Value], Value]) -> Callable[..., Value]:
    def reduced(x: Value, dim: Any = None, keepdim: bool = False) -> Value:
        _check_dim(name, x, dim)
        return _keeping_dim(reduce(x), keepdim)

    reduced.__qualname__ = name
    return reduced


def _extreme(name: str, of_two: Callable[[Numeric, Numeric], Value]) -> Callable[..., Value]:
    def extreme(x: Value, other: Any = None, keepdim: bool = False, *, dim: Any = None) -> Value:
        if isinstance(other, Value):
            return of_two(x, other)
        if other is not None or dim is not None:
            raise UntraceableError(
                f"{name} with a dim also gives indices. Write x.a{name}(-1, keepdim=True), or clamp for a bound"
            )
        return _reduction(name, getattr(rows, f"a{name}"))(x)

    return extreme


def _root(squares: Value) -> Value:
    """Its gradient at 0 is 0, as for torch's norm and std."""
    return where(squares == 0, 0, fn.sqrt(squares))


def _var(x: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None) -> Value:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    _check_dim("var or std", x, dim)
    freedom = fn.maximum(rows.width() - (int(unbiased) if correction is None else correction), 0)
    return _keeping_dim(rows.sum((x - rows.mean(x)) ** 2) / freedom, keepdim)


def _norm(x: Value, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Value:
    if isinstance(p, Value) or p not in ("fro", 1, 2, math.inf):
        raise UntraceableError("norm takes a fixed p of 1, 2 or inf, and then dim")
    _check_dim("norm", x, dim)
    norm = rows.sum(abs(x)) if p == 1 else rows.amax(abs(x)) if p == math.inf else _root(rows.sum(x * x))
    return _keeping_dim(norm, keepdim)


def _shifted(name: str, x: Value, dim: Any) -> Value:
    if x.tracer.over_tensors:
        raise UntraceableError(f"{name} looks along a row, so it needs a function under @phi.rowwise")
    if dim is None and x.tracer.over_rows:
        raise UntraceableError(f"{name} needs dim=-1")
    _check_dim(name, x, dim)
    return x - fn.stop_gradient(rows.amax(x))


def _softmax(x: Value, dim: Any = None) -> Value:
    powers = fn.exp(_shifted("softmax", x, dim))
    return powers * (1 / rows.sum(powers))


def _log_softmax(x: Value, dim: Any = None) -> Value:
    shifted = _shifted("log_softmax", x, dim)
    return shifted - fn.log(rows.sum(fn.exp(shifted)))


def _size(x: Value, dim: Any = None) -> Any:
    if dim is None:
        return _Shape(x)
    if x.tracer.over_tensors:
        raise UntraceableError("an optimizer's rule does not see a param's shape; numel() counts its elements")
    _check_dim("size", x, dim)
    return rows.width() if x.length is None else x.length


class _Shape:
    def __init__(self, x: Value) -> None:
        self._x = x

    def __getitem__(self, dim: Any) -> Any:
        return _size(self._x, dim)

    def __eq__(self, other: object) -> NoReturn:
        raise UntraceableError("a function is traced once for all shapes, so it cannot compare them")


def _numel(x: Value) -> Value:
    if not (x.tracer.over_tensors and x.instruction.per_element):
        raise UntraceableError("numel counts a param's elements in an optimizer's rule. A row's length is x.size(-1)")
    return rows.width()


def _resized(keeps: bool, x: Value, dim: Any = None) -> Value:
    if dim != -1 or x.instruction.per_element:
        raise UntraceableError("squeeze and unsqueeze take only dim=-1, and a value that is one number for each row")
    return _keeping_dim(x, keeps)


def _dtype(x: Value) -> torch.dtype:
    if x.is_input or x.stands_for_input:
        return x.stored_as.torch_dtype
    if x.instruction.operation != "round":
        raise UntraceableError("a computed value has no dtype, since all are in float32 or wider. Take an input's")
    return DataType(x.instruction.text).torch_dtype


def _to(x: Value, dtype: Any) -> Value:
    dtype = _dtype(dtype) if isinstance(dtype, Value) else dtype
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise UntraceableError(f"a value can be cast only to a float dtype, not to {dtype!r:.100}")
    return fn.round_to(x, dtype)


def _is_condition(x: Numeric) -> bool:
    return isinstance(x, Value) and x.instruction.dtype is DataType.BOOL


def _filling(x: Value, value: Numeric) -> Numeric:
    """What a tensor like `x` would hold of the value."""
    return value != 0 if _is_condition(x) else value


def _add(x: Numeric, other: Numeric, *, alpha: Numeric = 1) -> Numeric:
    if _is_condition(x) and _is_condition(other):
        raise UntraceableError("in torch, add of two conditions is their `or`. Write a | b, or a.float() + b to count")
    return x + _scaled(other, alpha)


def _full_like(x: Value, fill_value: Numeric) -> Value:
    value = x.tracer.as_value(_filling(x, fill_value))
    return _with_last_dim(x.tracer.spread(value) if x.instruction.per_element else value, x.last_dim)


def _scaled(x: Numeric, factor: Numeric) -> Numeric:
    return x if not isinstance(factor, Value) and factor == 1 else factor * x


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise UntraceableError(f"gelu has approximate={approximate!r:.100}; expected 'none' or 'tanh'")
    if approximate == "none":
        return x * fn.normal_cdf(x)
    return x * fn.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _softplus(x: Value, beta: Numeric = 1, threshold: Numeric = 20) -> Value:
    return where(x * beta > threshold, x, fn.log1p(fn.exp(x * beta)) / beta)


_SAME_NAMES = "clamp cos erf exp expm1 floor log log1p maximum minimum rsqrt sigmoid sign sin sqrt tanh"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(fn, name) for name in _SAME_NAMES.split()},
    **{name: getattr(operator, name) for name in ("abs", "eq", "ge", "gt", "le", "lt", "mul", "ne", "neg", "pow")},
    "add": _add,
    "sub": lambda x, other, *, alpha=1: x - _scaled(other, alpha),
    "div": operator.truediv,
    "addcmul": lambda x, tensor1, tensor2, *, value=1: x + _scaled(tensor1, value) * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, *, value=1: x + _scaled(tensor1, value) / tensor2,
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "ceil": lambda x: -fn.floor(-x),
    "exp2": lambda x: 2**x,
    "log2": lambda x: fn.log(x) / math.log(2),
    "log10": lambda x: fn.log(x) / math.log(10),
    "clip": fn.clamp,
    "clamp_min": lambda x, min: fn.clamp(x, min=min),
    "clamp_max": lambda x, max: fn.clamp(x, max=max),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, _filling(x, value), x),
    "isnan": lambda x: x != x,
    "isfinite": lambda x: abs(x) < math.inf,
    "zeros_like": lambda x: _full_like(x, 0),
    "ones_like": lambda x: _full_like(x, 1),
    "full_like": _full_like,
    "detach": fn.stop_gradient,
    "to": _to,
    "type_as": _to,
    "float": lambda x: _to(x, torch.float32),
    "relu": lambda x: where(x <= 0, 0, x),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "elu": lambda x, alpha=1.0: where(x > 0, x, alpha * fn.expm1(x)),
    "silu": lambda x: x * fn.sigmoid(x),
    "gelu": _gelu,
    "softplus": _softplus,
    "mish": lambda x: x * fn.tanh(_softplus(x)),
    "logsigmoid": lambda x: fn.minimum(x, 0) - fn.log1p(fn.exp(-abs(x))),
    **{name: _reduction(name, getattr(rows, name)) for name in ("amax", "amin", "logsumexp", "mean", "sum")},
    "max": _extreme("max", fn.maximum),
    "min": _extreme("min", fn.minimum),
    "var": _var,
    "std": lambda *arguments, **options: _root(_var(*arguments, **options)),
    "norm": _norm,
    "vector_norm": lambda x, ord=2, dim=None, keepdim=False: _norm(x, ord, dim, keepdim),
    "normalize": lambda x, p=2, dim=1, eps=1e-12: x / fn.clamp(_norm(x, p, dim, keepdim=True), min=eps),
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "size": _size,
    "numel": _numel,
    "squeeze": partial(_resized, False),
    "unsqueeze": partial(_resized, True),
}
_PROPERTIES: dict[str, Callable[[Value], Any]] = {"dtype": _dtype, "shape": _Shape}
NAMES = tuple(sorted({*_FUNCTIONS, *_PROPERTIES}))


def _function(name: str) -> Callable[..., Any]:
    if name.endswith("_") and name[:-1] in _FUNCTIONS:
        raise UntraceableError(f"{name} works in place, but a value never changes. Write x = x.{name[:-1]}(...)")
    if name not in _FUNCTIONS:
        raise AttributeError(f"phi has no {name} for a function's values")
    return _FUNCTIONS[name]


def _attribute(x: Value, name: str) -> Any:
    if name in _PROPERTIES:
        return _PROPERTIES[name](x)
    if name == "where":  # the one method whose order is not its function's
        return lambda condition, other: where(condition, x, other)
    return partial(_function(name), x)


def _call(kind: type, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None) -> Any:
    name, options = _KNOWN_AS.get(function.__name__, function.__name__), options or {}
    if any(isinstance(each, torch.Tensor) for each in (*arguments, *options.values())):
        raise UntraceableError(FROM_OUTSIDE)
    if options.get("inplace"):
        raise UntraceableError(f"{name} has inplace=True, but a value never changes. Leave that out")
    given = {key: x for key, x in options.items() if _UNUSED.get(key, ...) is not x and not key.startswith("_")}
    return _function(name)(*arguments, **given)


def teach_values() -> None:
    """From here, since the compiler lies below these functions. Type checkers see none of it."""
    Value.__getattr__ = _attribute  # type: ignore[attr-defined]
    Value.__torch_function__ = classmethod(_call)  # type: ignore[attr-defined]
