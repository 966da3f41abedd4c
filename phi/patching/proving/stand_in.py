"""What a layer's code gets for `self` in a trial. It changes nothing, and tells a guard all that is read."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from phi.patching.internals import is_intercepted
from phi.patching.proving.guard import MISSING, Guard, is_constant
from phi.patching.proving.watch import apart
from phi.patching.swap import Proofs, Refusal, own_class

_Proof = TypeVar("_Proof")


class _Behind(NamedTuple):
    real: Any
    guard: Guard
    given: Mapping[str, Callable[[], object]]
    training: bool
    path: str  # from the layer


class _StandIn:
    def __getattribute__(self, name: str) -> Any:
        real, guard, given, training, path = _behind(self)
        if name == "__class__":  # so that `super()` and `isinstance` take it
            return type(real) if path else own_class(real)
        if name == "training":
            return training
        if name in given:
            return given[name]()
        if isinstance(static := inspect.getattr_static(real, name, None), property):
            guard.follow(path + name, static.fget)
            return static.__get__(self)
        value = getattr(real, name, MISSING)
        if isinstance(value, MethodType) and value.__self__ is real:
            guard.expect(f"{path}{name}.__func__", value.__func__)
            guard.follow(path + name, value.__func__)
            return MethodType(value.__func__, self)
        if value is MISSING:
            guard.expect(path + name, MISSING)
            raise AttributeError(name)
        return _watched(value, guard, training, path + name)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise Refusal(f"it sets {_behind(self).path}{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        real, guard, _, _, path = _behind(self)
        if path:
            return self.forward(*args, **kwargs)
        for each in own_class(real).__mro__:  # as far as `super()` may lead
            if isinstance(forward := vars(each).get("forward"), FunctionType):
                guard.follow("forward", forward)
                if "super" not in forward.__code__.co_names:
                    break
        return own_class(real).forward(self, *args, **kwargs)


def stand_in(real: Any, guard: Guard, given: Mapping[str, Callable[[], object]], training: bool, path: str = "") -> Any:
    """`given` makes the attributes that are not to be the real one's: its tensors, and its children with weights."""
    made = _StandIn()
    object.__setattr__(made, "behind", _Behind(real, guard, given, training, path))
    return made


def _behind(made: _StandIn) -> _Behind:
    return object.__getattribute__(made, "behind")  # type: ignore[no-any-return]


class _Call(NamedTuple):
    name: Any
    given: torch.Tensor
    result: torch.Tensor


class Stubs:
    """Children for a stand-in, which note what they are given, and each return a tensor of their own."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []

    def stub(self, name: object, result: torch.Tensor, **attributes: object) -> object:
        calls = self.calls

        class Stub:
            def __call__(self, x: torch.Tensor) -> torch.Tensor:
                calls.append(_Call(name, x, result))
                return result

            def __getattribute__(self, attribute: str) -> object:
                if attribute not in attributes:
                    raise Refusal(f"it reads {name}.{attribute}")
                return attributes[attribute]

        return Stub()


def _watched(value: Any, guard: Guard, training: bool, path: str) -> Any:
    if type(value) in (list, dict) and is_constant([*value.items()] if isinstance(value, dict) else value):
        return guard.expect(path, copy.deepcopy(value))  # if the code writes to this copy, the guard no longer holds
    if isinstance(value, torch.Tensor | dict | set | list):
        raise Refusal(f"it keeps state in {path}")
    if isinstance(value, torch.nn.Module):
        guard.expect_no_hooks(path)
        if is_intercepted(value):
            raise Refusal(f"{path} has hooks, which would no longer run")
    elif is_constant(value) or callable(value):
        guard.expect(path, value)
        guard.follow(path, value)
        return value
    guard.expect(f"{path}.__class__", type(value))
    return stand_in(value, guard, {}, training, f"{path}.")


def proved(
    proofs: Proofs, key: object, module: torch.nn.Module, prove: Callable[[Guard], _Proof], most: float = math.inf
) -> _Proof:
    """The result, or the refusal, of any module with this key that has read the same values as this one would."""
    known = proofs.setdefault((own_class(module), key), [])
    outcome = next((outcome for guard, outcome in known if guard.holds(module)), None)
    if outcome is None and len(known) >= most:
        raise Refusal(f"more than {most} variants of it have been tried")
    if outcome is None:
        guard = Guard()
        try:
            outcome = apart(prove, guard)
        except Refusal as refusal:
            outcome = str(refusal)
        if guard.holds(module):  # else it speaks of this module's hooks
            known.append((guard, outcome))
        elif not isinstance(outcome, str):
            outcome = "it changes a list or a dict of its own"
    if isinstance(outcome, str):
        raise Refusal(outcome)
    return outcome


def takes_one_argument(module: torch.nn.Module) -> bool:
    return len(required_parameters(own_class(module).forward)) == 2


def required_parameters(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD]
