"""A copy of a function with other code and globals, within copies of its decorators. Its file stays as it is."""

import inspect
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any


def rebuilt(function: Any, code: CodeType | None, names: Mapping[str, object]) -> Callable[..., Any] | None:
    """None if a decorator does not hold the function that it wraps in its closure."""
    inner = inspect.unwrap(function)
    scope = {**inner.__globals__, **names}
    scope.pop("__name__", None)  # or Dynamo would look the new names up in the real file
    return _around(function, _copy(inner, code or inner.__code__, scope, inner.__closure__))


def _around(function: Any, innermost: FunctionType) -> FunctionType | None:
    if (wrapped := getattr(function, "__wrapped__", None)) is None:
        return innermost
    cells = function.__closure__ or () if isinstance(function, FunctionType) else ()
    holds = [_content(cell) is wrapped for cell in cells]
    if not any(holds) or (inner := _around(wrapped, innermost)) is None:
        return None
    closure = tuple(CellType(inner) if is_it else cell for cell, is_it in zip(cells, holds, strict=True))
    return _copy(function, function.__code__, function.__globals__, closure)


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return None


def _copy(function: FunctionType, code: CodeType, scope: dict[str, Any], closure: Any) -> FunctionType:
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
