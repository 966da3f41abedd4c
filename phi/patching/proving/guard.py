"""All that a layer's code has read besides its tensors. A proof holds while none of that changes."""

import builtins
import dis
import enum
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from phi.patching.internals import is_intercepted
from phi.patching.swap import Refusal

MISSING = object()
_CONSTANTS = bool, int, float, str, type(None), torch.dtype, enum.Enum
_PURE_PACKAGES = "torch", "math", "builtins", "operator", "typing", "einops"
_IMPURE_BUILT_INS = "print", "open", "setattr", "exec", "eval", "globals", "input", "breakpoint"


def is_constant(value: object) -> bool:
    return all(map(is_constant, value)) if isinstance(value, tuple | list) else isinstance(value, _CONSTANTS)


def global_names(code: CodeType) -> Iterator[str]:
    """Of the code and of the functions within it."""
    for step in dis.get_instructions(code):
        if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            raise Refusal(f"it changes the global {step.argval}")
        if step.opname == "LOAD_GLOBAL":
            yield step.argval
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from global_names(inner)


class Guard:
    def __init__(self) -> None:
        self._values: dict[str, object] = {}  # by their paths from the module
        self._read: Callable[[Any], Any] = lambda _: ()
        self._expected: Any = ()
        self._absent: dict[str, Callable[[Any], Any]] = {}
        self._skipped: dict[str, Callable[[Any], Any]] = {}
        self._outside: list[tuple[Callable[[], object], object]] = []
        self._functions: set[FunctionType] = set()

    def holds(self, module: object) -> bool:
        try:
            if self._read(module) != self._expected:
                return False
            for child in self._skipped.values():
                if is_intercepted(child(module)):
                    return False
        except (AttributeError, RuntimeError):  # it is gone, or has become a tensor
            return False
        for read, value in self._outside:
            if read() is not value:
                return False
        return not self._absent or not any(_has(read, module) for read in self._absent.values())

    def expect(self, path: str, value: object) -> object:
        """Gives the first value that was expected there."""
        if value is MISSING:
            self._absent[path] = attrgetter(path)
        elif path not in self._values:
            self._values[path] = value
            values = tuple(self._values.values())
            self._read, self._expected = attrgetter(*self._values), values if len(values) > 1 else value
        return self._values.get(path, MISSING)

    def expect_no_hooks(self, path: str) -> None:
        """On a child that will no longer be called."""
        self._skipped[path] = attrgetter(path)

    def expect_globals(self, function: FunctionType) -> dict[str, object]:
        """Gives those that it reads."""
        found = {name: function.__globals__.get(name, MISSING) for name in global_names(function.__code__)}
        for name, value in found.items():
            if value is not MISSING and not isinstance(value, ModuleType):
                self._outside.append((partial(function.__globals__.get, name), value))
        return found

    def follow(self, name: str, value: object, must_be_pure: bool = True) -> None:
        """Take in something that the code calls or reads from outside, with all that this does in turn.

        A side effect would be lost with the code, so all must be constants, torch, or functions of those. Unless it
        `must_be_pure`, the function itself may read any global.
        """
        owner = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        package = str(owner).partition(".")[0]
        if package == "phi":
            raise Refusal("it runs on phi already")
        if package in _PURE_PACKAGES or (is_constant(value) and not isinstance(value, list)):
            return
        if isinstance(value, list) and value and all(isinstance(each, str) for each in value):  # a table of names
            self._outside.append((partial(value.__eq__, list(value)), True))
        elif isinstance(value, partial):
            for each in (value.func, *value.args, *value.keywords.values()):
                self.follow(name, each)
        elif isinstance(value, FunctionType):
            self._follow_function(value, must_be_pure)
        elif must_be_pure and not (isinstance(value, type) and issubclass(value, torch.nn.Module)):
            raise Refusal(f"it uses {name}, which may have effects of its own")

    def _follow_function(self, function: FunctionType, must_be_pure: bool) -> None:
        if function in self._functions:
            return
        self._functions.add(function)
        for name, value in self.expect_globals(function).items():
            if value is not MISSING or name in _IMPURE_BUILT_INS or not hasattr(builtins, name):
                self.follow(name, value, must_be_pure or isinstance(value, FunctionType))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._outside.append((partial(getattr, cell, "cell_contents"), cell.cell_contents))
                self.follow(name, cell.cell_contents)


def _has(read: Callable[[Any], Any], module: object) -> bool:
    try:
        read(module)
    except AttributeError:
        return False
    return True
