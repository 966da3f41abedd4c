"""Keep a cached plan apart from attribute values that can change after it is made."""

from collections.abc import Hashable
from enum import Enum
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any

import numpy as np
import torch

SAFE_AS_KEYS = (
    bool,
    int,
    str,
    NoneType,
    Enum,
    torch.dtype,
    torch.memory_format,
    type,
    FunctionType,
    BuiltinFunctionType,
)
CONTAINERS = (tuple, list, set, dict)
_NAMES = frozenset({str})  # as in `outputs=`


def frozen(value: Any) -> Hashable:
    """A cache key that tells apart what `==` does not: 1, 1.0 and True, or 0.0 and -0.0."""
    kind: Any = type(value)
    if (kind is tuple and _NAMES.issuperset(map(type, value))) or issubclass(kind, SAFE_AS_KEYS):
        return kind, value
    if isinstance(value, float | complex | np.generic):
        return kind, np.asarray(value).tobytes()
    if isinstance(value, tuple | list | set | frozenset):
        return kind, *map(frozen, value)
    if isinstance(value, dict):
        return kind, *map(frozen, value.items())
    try:
        if kind.__eq__ is not object.__eq__:
            return kind, hash(value), value
    except TypeError:
        pass
    return object()  # it may change unseen, so the call is planned anew each time


def snapshot(value: Any) -> Any:
    """`value` with lists, sets and dicts of its own."""
    kind = type(value)
    if kind is dict:
        return {key: snapshot(item) for key, item in value.items()}
    return kind(map(snapshot, value)) if kind in CONTAINERS else value
