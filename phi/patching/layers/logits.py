"""Logits that have not been computed. They follow scales, a `tanh`, casts and views of the tokens into a cross-entropy.

Any other use computes them, by the very calls that the model has made. They are no tensor, so Dynamo can trace them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from phi.core.errors import UnsupportedError
from phi.core.torch_internals import version_of
from phi.nn import cross_entropy, linear_cross_entropy
from phi.nn.arguments import after_autocast, autocast_of, under_autocast
from phi.patching.internals import is_in_a_custom_function

Tensor = torch.Tensor


class _Formula(NamedTuple):
    """`outer * tanh(inner * z)` if it has an `outer`, and else `inner * z`. The `rows` give `z`."""

    rows: Tensor
    dtype: torch.dtype
    inner: float = 1.0
    outer: float | None = None


class Projection:
    """One call of a head. If its logits are to be kept, they are computed at once and are themselves the rows."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, keeps: bool) -> None:
        self.hidden, self.weight, self.bias, self.keeps = hidden, weight, bias, keeps
        self.autocast, self.records = autocast_of(hidden), torch.is_grad_enabled()
        self.version = 0 if torch.compiler.is_dynamo_compiling() else version_of(hidden)
        self.descendants: list[Logits] = []
        self.is_fused = False
        self.needed_by: str | None = None

    def logits(self) -> "Logits":
        kept = functional.linear(self.hidden, self.weight, self.bias) if self.keeps else None
        return Logits(self, _Formula(self.hidden if kept is None else kept, after_autocast(self.hidden)), None, kept)

    def compute(self) -> Tensor:
        self.check()
        with under_autocast(self.hidden.device, self.autocast):
            return functional.linear(self.hidden, self.weight, self.bias)

    def check(self) -> None:
        if not (self.keeps or torch.compiler.is_dynamo_compiling()) and version_of(self.hidden) != self.version:
            raise _unsupported("changes its head's input in place before it uses the logits")


def _unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"patch: the model {what}. Unpatch it, and pass only=['norm', 'mlp', 'rope']")


class Logits:
    def __init__(self, source: Projection, formula: _Formula, origin: Any, value: Tensor | None = None) -> None:
        self.source, self.formula, self.origin, self.known = source, formula, origin, value
        source.descendants.append(self)

    def value(self) -> Tensor:
        if self.known is None:
            with torch.set_grad_enabled(self.source.records):
                if self.origin is None:
                    self.known = self.source.compute()
                else:
                    parent, name, args, kwargs = self.origin
                    self.known = getattr(parent.value(), name)(*args, **kwargs)
        return self.known

    def escape(self, user: str) -> Tensor:
        """All of its kin are computed too, since the user may change it in place."""
        self._check_autograd()
        if self.source.needed_by is None:
            self.source.needed_by = user
            for each in self.source.descendants:
                each.value()
        return self.value()

    def _check_autograd(self) -> None:
        if self.source.records and not torch.compiler.is_dynamo_compiling() and is_in_a_custom_function():
            raise _unsupported("passes its logits to an autograd.Function, which would drop their gradient")

    @property
    def shape(self) -> torch.Size:
        if self.source.needed_by:
            return self.value().shape
        return torch.Size([*self.formula.rows.shape[:-1], self.source.weight.shape[0]])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.formula.dtype

    @property
    def device(self) -> torch.device:
        return self.formula.rows.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.escape(name), name)

    def method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._check_autograd()
        follows = name in _STEPS and not self.source.needed_by and torch.is_grad_enabled() == self.source.records
        formula = _STEPS[name](self, args, kwargs) if follows else None
        if formula is not None:
            return Logits(self.source, formula, (self, name, args, kwargs))
        return getattr(self.escape(name), name)(*_escaped(args, name), **_escaped(kwargs, name))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.cross_entropy and (loss := _fused_loss(*args, **kwargs)) is not None:
            return loss
        if args and isinstance(args[0], Logits) and (func is torch.tanh or func is torch.mul or func is torch.div):
            return args[0].method(func.__name__, tuple(args[1:]), kwargs)
        name = getattr(func, "__name__", "a function")
        return func(*_escaped(args, name), **_escaped(kwargs, name))


def _escaped(value: Any, user: str) -> Any:
    if isinstance(value, Logits):
        return value.escape(user)
    if type(value) in (list, tuple):
        return type(value)([_escaped(each, user) for each in value])
    return {key: _escaped(each, user) for key, each in value.items()} if type(value) is dict else value


def _fused_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """It has the parameters of torch's `cross_entropy`."""
    if not isinstance(input, Logits) or input.source.needed_by or size_average is not None or reduce is not None:
        return None
    source, (rows, dtype, inner, outer) = input.source, input.formula
    are_labels = type(target) is Tensor and target.dtype is torch.int64 and target.shape == rows.shape[:-1]
    if not are_labels or rows.ndim != 2 or isinstance(weight, Logits) or torch.is_grad_enabled() != source.records:
        return None
    scale, bias = inner * (outer or 1), source.bias
    if abs(scale - 1) > 1e-12:  # or it is `c * tanh(z / c)`
        rows, bias = rows * scale, None if bias is None else bias * scale
    options: dict[str, Any] = {"weight": weight, "reduction": reduction, "ignore_index": ignore_index}
    options |= {"label_smoothing": label_smoothing, "softcap": None if outer is None else abs(outer)}
    source.check()
    is_widened = autocast_of(rows) is not None and dtype is not torch.float64
    if source.keeps:
        loss = cross_entropy(rows, target, **options)
    else:
        with under_autocast(rows.device, source.autocast):
            loss = linear_cross_entropy(rows, source.weight, target, linear_bias=bias, **options)
    source.is_fused = True
    return loss.to(torch.float32 if is_widened else dtype)


def _scaled(divides: bool) -> Callable[..., _Formula | None]:
    def step(logits: Logits, args: Any, kwargs: Any) -> _Formula | None:
        if kwargs or len(args) != 1 or type(args[0]) not in (int, float) or not 1e-4 <= abs(args[0]) <= 1e4:
            return None
        (rows, dtype, inner, outer), factor = logits.formula, 1 / args[0] if divides else args[0]
        return _Formula(rows, dtype, inner * factor) if outer is None else _Formula(rows, dtype, inner, outer * factor)

    return step


def _tanh(logits: Logits, args: Any, kwargs: Any) -> _Formula | None:
    rows, dtype, inner, outer = logits.formula
    return None if args or kwargs or outer is not None else _Formula(rows, dtype, inner, 1.0)


def _converted(logits: Logits, args: Any, kwargs: Any) -> _Formula | None:
    """To where they are, or to a dtype that loses nothing."""
    rows, dtype, inner, outer = logits.formula
    for each in (*args, *kwargs.values()):
        if each is torch.float32 and dtype is not torch.float64:
            dtype = torch.float32
        elif each is not dtype and not (isinstance(each, torch.device) and each == rows.device):
            return None
    return _Formula(rows, dtype, inner, outer)


def _reshaped(logits: Logits, args: Any, kwargs: Any) -> _Formula | None:
    dims = args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args
    rows, dtype, inner, outer = logits.formula
    if kwargs or len(dims) < 2 or (dims[-1] != logits.shape[-1] and (dims[-1] != -1 or not _has_rows(rows, dims))):
        return None
    return _Formula(rows.reshape(*dims[:-1], rows.shape[-1]), dtype, inner, outer)


def _has_rows(rows: Tensor, dims: Any) -> bool:
    return math.prod(dims[:-1]) == math.prod(rows.shape[:-1])


def _flattened(logits: Logits, args: Any, kwargs: Any) -> _Formula | None:
    rows, dtype, inner, outer = logits.formula
    last = args[1] if len(args) > 1 else kwargs.get("end_dim", -1)
    return None if last % rows.ndim == rows.ndim - 1 else _Formula(rows.flatten(*args, **kwargs), dtype, inner, outer)


def _sliced(logits: Logits, args: Any, kwargs: Any) -> _Formula | None:
    rows, dtype, inner, outer = logits.formula
    index = args[0] if isinstance(args[0], tuple) else (args[0],)
    if not index or not all(each is Ellipsis or isinstance(each, slice) for each in index):
        return None
    last, reaches_classes = index[-1], len(index) >= rows.ndim or any(each is Ellipsis for each in index)
    is_whole = last is Ellipsis or (last.start is None and last.stop is None and last.step is None)
    return _Formula(rows[index], dtype, inner, outer) if is_whole or not reaches_classes else None


_STEPS: dict[str, Callable[..., _Formula | None]] = {
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), _scaled(False)),
    **dict.fromkeys(("div", "__truediv__"), _scaled(True)),
    **dict.fromkeys(("view", "reshape"), _reshaped),
    **dict.fromkeys(("to", "contiguous"), _converted),
    "float": lambda logits, *_: _converted(logits, (torch.float32,), {}),
    "tanh": _tanh,
    "flatten": _flattened,
    "__getitem__": _sliced,
}


def _method(name: str) -> Callable[..., Any]:
    return lambda logits, *args, **kwargs: logits.method(name, args, kwargs)


_OPERATORS = [side + name for name in ("add", "sub", "mul", "truediv", "pow", "matmul") for side in ("", "r", "i")]
_OPERATORS += ["neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "setitem", "len", "iter", "bool"]
for _name in (*_STEPS, *(f"__{each}__" for each in _OPERATORS)):
    setattr(Logits, _name, _method(_name))
