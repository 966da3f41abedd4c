"""Where a function was defined, and where phi was called from."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from phi.core.support.printed_code import PACKAGE
from phi.core.torch_internals import frame_waiting_for_backward

_PACKAGE = PACKAGE + os.sep
_LIBRARY_FOLDERS = _PACKAGE, os.path.dirname(torch.__file__) + os.sep
_NOT_CALLERS = *_LIBRARY_FOLDERS, "<eval_with_key>"


def is_built_in(source: str) -> bool:
    return source.startswith(_PACKAGE)


def is_library_code(source: str) -> bool:
    return source.startswith(_LIBRARY_FOLDERS)


def _definition(function: Callable[..., Any]) -> Any:
    found = inspect.unwrap(function)
    if isinstance(found, functools.partial):
        return _definition(found.func)
    return found if hasattr(found, "__code__") else type(found).__call__


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", None) or _definition(function).__qualname__)


def source_of(function: Callable[..., Any]) -> str:
    code = getattr(_definition(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "<built-in>:0"


def file_of(source: str) -> str:
    """Without the line."""
    return source.rpartition(":")[0]


def same_definition(old: Callable[..., Any], new: Callable[..., Any]) -> bool:
    """Whether `new` is `old` defined again, as when a notebook cell runs twice."""
    if old is new:
        return True
    name = getattr(old, "__qualname__", None)
    if name is None or name != getattr(new, "__qualname__", None) or old.__module__ != new.__module__:
        return False
    return name_of(old) not in ("<lambda>", "_") or source_of(old) == source_of(new)


def redefined_elsewhere(old: Callable[..., Any], new: Callable[..., Any]) -> bool:
    """Whether it is also in another file, as an edited notebook cell is. One file may reuse a name on purpose."""
    return same_definition(old, new) and file_of(source_of(old)) != file_of(source_of(new))


def caller(level: int = 1) -> tuple[str, int]:
    """The "file:line" of the nearest frame outside phi and torch, and its `stacklevel` from the function that asks.

    A GPU's backward pass runs on a thread with no such frame. The line is then the one that waits for that pass.
    """
    frame: FrameType = sys._getframe(level)
    while _is_a_librarys(frame):
        if (outer := frame.f_back) is None:
            frame = _outside_libraries(frame_waiting_for_backward() or frame)
            break
        frame, level = outer, level + 1
    return f"{frame.f_code.co_filename}:{frame.f_lineno}", level


def _is_a_librarys(frame: FrameType) -> bool:
    """The code that `torch.compile` generates is in no file, or in a cache but under torch's name."""
    return frame.f_code.co_filename.startswith(_NOT_CALLERS) or str(frame.f_globals.get("__name__")).startswith(
        "torch."
    )


def _outside_libraries(frame: FrameType) -> FrameType:
    while _is_a_librarys(frame) and (outer := frame.f_back) is not None:
        frame = outer
    return frame
