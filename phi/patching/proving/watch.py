"""Run a layer's code under a list of the torch functions that it may call.

All on the lists are smooth, so a layer that agrees with a formula on random values at several scales agrees everywhere.
Probing alone would miss a clamp that only large values reach, or a rare dropout.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from phi.patching.swap import Refusal

_Result = TypeVar("_Result")


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ARITHMETIC = names("add sub subtract mul multiply div divide truediv neg negative pow square addcmul")
_CASTS = names("to type type_as float double half bfloat16 promote_types")
_VIEWS = names("view view_as reshape reshape_as flatten unflatten unsqueeze expand expand_as contiguous clone")
_TRAITS = names("shape size dim ndim dtype device is_floating_point is_contiguous")
PIECES = names("getitem chunk split unbind narrow")


class _Length(int):
    """A size that varies from call to call, so nothing may branch on it."""

    __hash__ = int.__hash__

    def _refuse(self, *_: object) -> NoReturn:
        raise Refusal("it branches on its input's length")

    def __eq__(self, other: object) -> bool:
        return int(self) == int(other) if isinstance(other, _Length) else self._refuse()

    def __ne__(self, other: object) -> bool:
        return not self == other

    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = _refuse


def _as_a_length(operation: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[[int, Any], Any]:
    def method(length: int, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        return _Length(operation(int(other), int(length)) if is_reflected else operation(int(length), int(other)))

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    setattr(_Length, f"__{_name}__", _as_a_length(getattr(operator, _name), False))
    setattr(_Length, f"__r{_name}__", _as_a_length(getattr(operator, _name), True))


class Watch(TorchFunctionMode):
    """All dimensions but the last count as lengths."""

    def __init__(self, allowed: frozenset[str]) -> None:
        super().__init__()
        self._allowed = allowed | _ARITHMETIC | _CASTS | _VIEWS | _TRAITS
        self._refused: str | None = None
        self.steps: list[tuple[str, tuple[float, ...]]] = []  # all but casts and views, each with its floats

    def run(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        with self:
            result = function(*arguments)
        if self._refused is not None:  # the layer has caught it
            raise Refusal(self._refused)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = self._name_of(func), kwargs or {}
        if name not in self._allowed or kwargs.get("rounding_mode"):
            self._refused = f"it uses {name}"
            raise Refusal(self._refused)
        result = func(*args, **kwargs)
        if name in ("shape", "size"):
            return _with_lengths(args[0].shape, *args[1:], *kwargs.values())
        if name not in _CASTS | _VIEWS | _TRAITS:
            self.steps.append((name, tuple(each for each in (*args, *kwargs.values()) if isinstance(each, float))))
        for each in _tensors_in(result):
            if 0 in each.shape[:-1]:
                raise Refusal("it treats long inputs differently")
        return result

    def _name_of(self, func: Any) -> str:
        """`mul_`, `__rmul__` and `__imul__` are all `mul`."""
        name = str(getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", func)).strip("_")
        return name[1:] if name[0] in "ri" and name[1:] in _ARITHMETIC else name


def _with_lengths(shape: torch.Size, axis: int | None = None) -> Any:
    sizes = torch.Size([*map(_Length, shape[:-1]), *shape[-1:]])
    return sizes if axis is None else sizes[axis]


def _tensors_in(result: object) -> Iterator[torch.Tensor]:
    return (each for each in (result if isinstance(result, Sequence) else [result]) if isinstance(each, torch.Tensor))


def apart(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """On a new thread, which has none of the caller's autocast, grad mode, default device, modes or checkpoint.

    Whatever a layer's code raises there becomes a refusal.
    """

    def outcome() -> tuple[Any, str | None]:
        """Only an error's text leaves, since its traceback would keep the model alive in a cycle."""
        try:
            return function(*arguments), None
        except Refusal as refusal:
            return None, str(refusal)
        except Exception as error:
            return None, f"a trial call raised {type(error).__name__}: " + str(error).partition("\n")[0][:200]

    with ThreadPoolExecutor(1) as thread:
        result, reason = thread.submit(outcome).result()
    if reason is not None:
        raise Refusal(reason)
    return result  # type: ignore[no-any-return]
