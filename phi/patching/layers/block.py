"""A module whose `forward` stays its own, but calls phi for its rotation and for the adds beside its norms."""

import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch

from phi.patching.layers.residual import add_and_norm, norm_and_fork
from phi.patching.layers.residual_source import ADD_AND_NORM, NORM_AND_FORK, with_fused_adds
from phi.patching.layers.rope import find_rotation
from phi.patching.proving.guard import Guard
from phi.patching.swap import Proofs, Refusal, own_class


class Block:
    """The function is rebuilt over a copy of its globals, so its file and its class stay as they are."""

    def __init__(self, forward: Any, norms: frozenset[str], takes_rotations: bool) -> None:
        self._guard, self.rotates, self.refusal, self.fused = Guard(), False, "", set[str]()
        inner = inspect.unwrap(forward)
        try:
            read = self._guard.expect_globals(inner) if isinstance(inner, FunctionType) else None
        except Refusal:
            read = None
        if read is None:
            return
        swapped: dict[str, Any] = {}
        for name, value in read.items() if takes_rotations else ():
            try:
                if rotation := find_rotation(value, self._guard):
                    swapped[name] = rotation
            except Refusal as refusal:
                self.refusal = f"{name}: {refusal}"
        code, fused = with_fused_adds(inner, norms) if norms.intersection(inner.__code__.co_names) else (None, set())
        if not (swapped or fused):
            return
        scope = {**inner.__globals__, **swapped, ADD_AND_NORM: add_and_norm, NORM_AND_FORK: norm_and_fork}
        scope.pop("__name__", None)  # or Dynamo would look the new names up in the real file
        if rebuilt := _through_decorators(forward, _copy(inner, code or inner.__code__, scope, inner.__closure__)):
            self._forward, self.rotates, self.fused = rebuilt, bool(swapped), fused
        elif swapped:
            self.refusal = "a decorator of its forward cannot be rebuilt"

    def __call__(self, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self._forward(module, *args, **kwargs) if self._guard.holds(module) else NotImplemented


def _copy(function: FunctionType, code: Any, scope: dict[str, Any], closure: Any) -> FunctionType:
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _through_decorators(function: Any, innermost: FunctionType) -> Callable[..., Any] | None:
    """A wrapper holds the function that it wraps in its closure."""
    if (wrapped := getattr(function, "__wrapped__", None)) is None:
        return innermost
    cells = function.__closure__ or () if isinstance(function, FunctionType) else ()
    holds = [cell == CellType(wrapped) for cell in cells]
    if not any(holds) or (inner := _through_decorators(wrapped, innermost)) is None:
        return None
    closure = tuple(CellType(inner) if is_it else cell for cell, is_it in zip(cells, holds, strict=True))
    return _copy(function, function.__code__, function.__globals__, closure)


def find_block(module: torch.nn.Module, norms: frozenset[str], takes_rotations: bool, proofs: Proofs) -> Block:
    """`norms` names its children that are patched norms."""
    key = own_class(module), "block", norms, takes_rotations
    if key not in proofs:
        proofs[key] = Block(own_class(module).forward, norms, takes_rotations)
    return proofs[key]  # type: ignore[no-any-return]
