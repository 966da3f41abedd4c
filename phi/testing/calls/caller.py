"""Call any function of torch tensors with arguments by name, and name the tensors that it returns."""

import functools
import inspect
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from phi.core.errors import InvalidArgumentError, item_name
from phi.registry.define.source import name_of
from phi.testing.calls.samples import Arguments

_Parameter = inspect.Parameter
_POSITIONAL = _Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD
_VARIADIC = _Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD
_UNNAMED = "arg"
STATE = "self."  # in front of a module's parameter, when that is passed as an argument


class Caller:
    """For a function, an `autograd.Function` or its `apply`, or a module."""

    def __init__(self, target: Any, role: str, like: "Caller | None" = None) -> None:
        """One that is `like` another is its reference, and may leave out arguments that it has no use for."""
        if not callable(target):
            raise InvalidArgumentError(f"{role} is {target!r:.100}, which is not callable")
        if isinstance(target, type) and issubclass(target, torch.nn.Module):
            raise InvalidArgumentError(f"{role} is the class {target.__name__}; pass an instance of it")
        self.target, self._like = target, like
        self.by_position = False  # whether the user has given the arguments so
        self.module = target if isinstance(target, torch.nn.Module) else None
        self._class = autograd_class(target)
        self.function: Callable[..., Any] = self._class.apply if self._class else target
        self.name = type(target).__name__ if self.module is not None else _name(self._class or target)
        found = _parameters(self._class, self.module.forward if self.module is not None else target)
        self.parameters = {each.name: each for each in found if each.kind not in _VARIADIC}
        self._variadic = {each.kind for each in found if each.kind in _VARIADIC} if found else set(_VARIADIC)

    @property
    def required(self) -> list[inspect.Parameter]:
        return [each for each in self.parameters.values() if each.default is each.empty]

    def names(self) -> Iterator[str]:
        """For arguments that come by position."""
        known = [name for name, each in self.parameters.items() if each.kind in _POSITIONAL]
        return itertools.chain(known, (f"{_UNNAMED}{at}" for at in itertools.count(len(known))))

    def takes_state(self, name: str) -> bool:
        """Whether it has a use for the module's parameter of this name."""
        return name in (self.parameters if self.module is None else dict(self.module.named_parameters()))

    def __call__(self, arguments: Arguments) -> dict[str, torch.Tensor]:
        call, args, kwargs = self.bound(arguments)
        return named_outputs(call(*args, **kwargs))

    def bound(self, arguments: Arguments) -> tuple[Callable[..., Any], list[Any], Arguments]:
        state = {name.removeprefix(STATE): value for name, value in arguments.items() if name.startswith(STATE)}
        given = {name: value for name, value in arguments.items() if not name.startswith(STATE)}
        if self.module is None:
            args, kwargs = self._split(given, state)
            return self.function, args, kwargs | {name: state[name] for name in state if name in self.parameters}
        module, state = self.module, self._state_beside(given) | state

        def call(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(module, state, args, kwargs)

        return call, *self._split(given, {})

    def _state_beside(self, given: Arguments) -> dict[str, torch.Tensor]:
        """Copies, with the dtype and device of the input, so that the module stays as it is."""
        assert self.module is not None
        tensors = [each for each in given.values() if isinstance(each, torch.Tensor)]
        dtype = next((each.dtype for each in tensors if each.is_floating_point()), None)
        return {
            name: own.detach().to(tensors[0].device, dtype if own.is_floating_point() else None, copy=True)
            for name, own in (*self.module.named_parameters(), *self.module.named_buffers())
        }

    def _split(self, given: Arguments, state: Arguments) -> tuple[list[Any], Arguments]:
        values, is_reference = list(given.values()), self._like is not None
        by_position = (self._like or self).by_position or f"{_UNNAMED}0" in given
        if not self.parameters and not by_position:  # as torch's own functions take them: tensors, then options
            count = len(list(itertools.takewhile(torch.is_tensor, values)))
            if self._variadic != {_Parameter.VAR_KEYWORD}:
                return values[:count], dict(list(given.items())[count:])
        if by_position or any(each.name not in given and each.name not in state for each in self.required):
            slots = [name for name, each in self.parameters.items() if each.kind in _POSITIONAL and name not in state]
            if not is_reference or _Parameter.VAR_POSITIONAL in self._variadic:
                return values, {}
            rest = list(given.items())[len(slots) :]
            return values[: len(slots)], {x: value for x, value in rest if x in self.parameters and x not in slots}
        if is_reference and _Parameter.VAR_KEYWORD not in self._variadic:
            given = {name: value for name, value in given.items() if name in self.parameters}
        # `apply` takes no keywords, and its backward returns a gradient for each parameter. A wrapper may take none.
        slots = [name for name, each in self.parameters.items() if each.kind in _POSITIONAL]
        slots = slots if self._class else list(itertools.takewhile(given.__contains__, slots))
        args = [given.get(name, self.parameters[name].default) for name in slots]
        return args, {name: value for name, value in given.items() if name not in slots}


def autograd_class(target: Any) -> Any:
    owner = getattr(target, "__self__", None) if getattr(target, "__name__", "") == "apply" else target
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def _name(target: Any) -> str:
    if isinstance(target, functools.partial):
        return _name(target.func)
    return name_of(autograd_class(target) or target)


def _parameters(owner: Any, function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        found = list(inspect.signature(owner.forward if owner else function).parameters.values())
    except ValueError:  # a built-in has no signature
        return []
    takes_a_context = owner and owner.setup_context is torch.autograd.Function.setup_context
    return found[1:] if takes_a_context and found[0].kind in _POSITIONAL else found


def named_outputs(result: Any) -> dict[str, torch.Tensor]:
    """A dict names them; otherwise they are out, out1, out2. None, and whatever else is no number, is left out."""
    if not isinstance(result, Mapping):
        several = result if isinstance(result, tuple | list) else (result,)
        result = {f"out{at or ''}": each for at, each in enumerate(several)}
    return dict(pair for name, value in result.items() for pair in _tensors_of(str(name), value))


def _tensors_of(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, tuple | list):
        for at, each in enumerate(value):
            yield from _tensors_of(item_name(name, at), each)
    elif isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, np.ndarray | np.generic | numbers.Number):
        yield name, torch.from_numpy(np.array(value))
