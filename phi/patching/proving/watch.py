"""Run a layer's code under a list of the torch functions that it may call.

All on the lists are smooth, so a layer that agrees with a formula on random values at several scales agrees everywhere.
Probing alone would miss a clamp that only large values reach, or a rare dropout.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from phi.core.memory.allocation import is_out_of_memory
from phi.patching.swap import Refusal

_Result = TypeVar("_Result")


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ARITHMETIC = names("add sub subtract mul multiply div divide truediv neg negative pow square addcmul")
_CASTS = names("to type type_as float double half bfloat16 promote_types")
_VIEWS = names("view view_as reshape reshape_as flatten unflatten unsqueeze expand expand_as contiguous clone")
_TRAITS = names("shape size dim ndim dtype device is_floating_point is_contiguous")
PIECES = names("getitem chunk split unbind narrow")


class _Length:
    """A size that varies from call to call. It may go into a view, and into nothing that could branch on it."""

    def __init__(self, value: int) -> None:
        self._value = value

    def __index__(self) -> int:
        return self._value

    def _refuse(self, *_: object) -> NoReturn:
        raise Refusal("it depends on its input's length")

    def __mul__(self, other: Any) -> "_Length":
        return _Length(self._value * operator.index(other)) if isinstance(other, int | _Length) else self._refuse()

    __rmul__ = __mul__
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __int__ = __float__ = _refuse


class Watch(TorchFunctionMode):
    """All dimensions but the last count as lengths."""

    def __init__(self, allowed: frozenset[str], tensors: Iterable[torch.Tensor]) -> None:
        """The code may use those `tensors`, and what it makes of them."""
        super().__init__()
        self._allowed = allowed | _ARITHMETIC | _CASTS | _VIEWS | _TRAITS
        self._known = {id(each): each for each in tensors}
        self._refused: str | None = None
        self.steps: list[tuple[str, tuple[float, ...]]] = []  # all but casts and views, each with its floats

    def run(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        with self:
            result = function(*arguments)
        if self._refused is not None:  # the layer has caught it
            raise Refusal(self._refused)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        given = list(_leaves((*args, *kwargs.values())))
        if name not in self._allowed or kwargs.get("rounding_mode"):
            self._refuse(f"it uses {name}")
        if any(isinstance(each, torch.Tensor) and id(each) not in self._known for each in given):
            self._refuse("it uses a tensor from elsewhere")
        if name not in _VIEWS and any(isinstance(each, _Length) for each in given):
            self._refuse("it depends on its input's length")
        result = func(*args, **kwargs)
        if name in ("shape", "size"):
            return _with_lengths(args[0].shape, *args[1:], *kwargs.values())
        if name not in _CASTS | _VIEWS | _TRAITS:
            self.steps.append((name, tuple(each for each in given if isinstance(each, float))))
        made = {id(each): each for each in _leaves(result) if isinstance(each, torch.Tensor)}
        if any(0 in each.shape[:-1] for each in made.values()):
            self._refuse("it treats long inputs differently")
        self._known |= made
        return result

    def _refuse(self, reason: str) -> NoReturn:
        self._refused = reason
        raise Refusal(reason)


def _name_of(func: Any) -> str:
    """`mul_`, `__rmul__` and `__imul__` are all `mul`."""
    name = str(getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", func)).strip("_")
    return name[1:] if name[0] in "ri" and name[1:] in _ARITHMETIC else name


def _with_lengths(shape: torch.Size, axis: int | None = None) -> Any:
    sizes = (*map(_Length, shape[:-1]), *shape[-1:])
    return sizes if axis is None else sizes[axis]


def _leaves(value: object) -> Iterator[object]:
    parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
    if isinstance(parts, tuple | list):
        for each in parts:
            yield from _leaves(each)
    else:
        yield value


def apart(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """On a new thread, which has none of the caller's autocast, grad mode, default device, modes or checkpoint.

    Whatever a layer's code raises there becomes a refusal, but for a lack of memory. A refusal is kept for good.
    """

    def outcome() -> tuple[Any, str | None]:
        """Only an error's text leaves, since its traceback would keep the model alive in a cycle."""
        try:
            return function(*arguments), None
        except Refusal as refusal:
            return None, str(refusal)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None, f"a trial call raised {type(error).__name__}: " + str(error).partition("\n")[0][:200]

    with ThreadPoolExecutor(1) as thread:
        result, reason = thread.submit(outcome).result()
    if reason is not None:
        raise Refusal(reason)
    return result  # type: ignore[no-any-return]
