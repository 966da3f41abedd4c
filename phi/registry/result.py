"""The named tuple in which an op's outputs come back."""

import functools
from collections import namedtuple
from typing import Any


@functools.lru_cache(maxsize=1024)
def result_type(op: str, outputs: tuple[str, ...]) -> Any:
    members = {"__slots__": (), "__reduce__": lambda result: (restore, (op, outputs, tuple(result)))}
    return type(f"{op}_result", (namedtuple("Result", outputs),), members)


def restore(op: str, outputs: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    """Users' pickles name this function, so its module, name and parameters must stay."""
    return result_type(op, outputs)(*values)
