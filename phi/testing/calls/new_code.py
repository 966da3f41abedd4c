"""Compile a function without touching anybody else's graphs."""

from collections.abc import Callable
from types import FunctionType
from typing import Any


def with_new_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps its graphs, and counts them against its limit, for each code object."""
    return FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
