"""What a cast is for, which decides the advice."""

import linecache
import re
from functools import lru_cache
from typing import Any

import torch

from phi.debug.torch_internals import running_node
from phi.debug.watching.moves import Move
from phi.interop.torch_internals import callers_autocast

_SPELLS_A_CAST = re.compile(r"dtype|\.(to|float|half|bfloat16|double|type|type_as)\(")


def is_autocasts(cast: Move, line: str) -> bool:
    """Whether autocast has made it, and not the line itself."""
    is_on = cast.target.device.type in callers_autocast()
    return is_on and cast.op == "to" and cast.source.is_floating_point() and not _spells_a_cast(line)


@lru_cache(maxsize=4096)
def _spells_a_cast(line: str) -> bool:
    file, _, number = line.rpartition(":")
    return not number.isdigit() or bool(_SPELLS_A_CAST.search(linecache.getline(file, int(number))))


def is_of_a_param(source: Any, node: str | None) -> bool:
    if node == "ToCopyBackward0":
        source = getattr(running_node().next_functions[0][0], "variable", None)
    return isinstance(source, torch.nn.Parameter)
