"""The named tuple in which an op's outputs come back."""

import functools
from collections import namedtuple
from typing import Any

from phi.core.torch_internals import let_export_save


@functools.cache
def result_type(op: str, outputs: tuple[str, ...]) -> Any:
    members = {"__slots__": (), "__reduce__": lambda result: (restore, (op, outputs, tuple(result)))}
    kind = type(f"{op}_result", (namedtuple("Result", outputs),), members)
    if len(outputs) > 1:  # exported programs hold this name
        let_export_save(kind, serialized_type_name=f"phi.{op}({', '.join(outputs)})")
    return kind


def restore(op: str, outputs: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    """Users' pickles name this function, so its module, name and parameters must stay."""
    return result_type(op, outputs)(*values)
