"""A call as text, which is how a graph holds all of it but its tensors and its symbolic numbers.

Exported programs hold this text, so every later version must read it. It is JSON with "arguments" by name, and
"results". An argument is a plain value, or an object with one key that says what it is.
"""

import itertools
import json
import sys
import uuid
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from itertools import islice
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch

from phi.core.errors import InvalidArgumentError, NotFoundError, naming
from phi.core.place import Place
from phi.interop.torch_internals import is_compiling_here
from phi.registry.define.definition import Definition
from phi.registry.plan.form import CallForm

_TORCH_CONSTANTS = torch.dtype, torch.memory_format, torch.layout
_CONTAINERS = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}

_held: dict[str, object] = {}  # for graphs that stay in this process


class Promise(NamedTuple):
    """What a graph has been told of a result. The dims are text, so that a compile cache is keyed on them too."""

    output: str
    item: int | None  # its index in a list
    dtype: str
    fastest_first: Sequence[int]
    where: str  # its device and dims


class Spelled(NamedTuple):
    constants: dict[str, Any]  # with a place for each argument, in the call's order
    tensors: list[tuple[str, Any]]  # each with its position among the graph's tensors, or a list of those
    numbers: list[tuple[str, int]]
    promises: list[Promise]
    definition: Definition | None  # if it is pinned to one

    def arguments(self, tensors: Sequence[torch.Tensor], numbers: Sequence[int]) -> dict[str, Any]:
        arguments = dict(self.constants)
        for name, at in self.tensors:
            arguments[name] = tensors[at] if isinstance(at, int) else [tensors[each] for each in at]
        for name, at in self.numbers:
            arguments[name] = numbers[at]
        return arguments


class Unspellable(InvalidArgumentError):
    """An attribute has no form as text."""


def spell(
    form: CallForm, values: tuple[Any, ...], order: Sequence[int], promises: Sequence[Promise], pins: bool, holds: bool
) -> str:
    """`order` has the positions of the call's tensors as the graph lists them. It `pins` the op's definition of today.

    If it `holds`, the text may name an object of this process.
    """
    slots, numbers = iter(sorted(range(len(order)), key=order.__getitem__)), itertools.count()
    placed: dict[str, Any] = {name: next(slots) for name in form.tensor_names}
    placed |= {name: list(islice(slots, len(values[form.positions[name]]))) for name in form.list_names}
    arguments = {}
    for name, value in zip(form.positions, values, strict=True):
        if name in placed:
            arguments[name] = {"tensors": placed[name]}
        elif isinstance(value, torch.SymInt):
            arguments[name] = {"number": next(numbers)}
        else:
            with naming(form.name), naming(name):
                arguments[name] = _encoded(value, holds)
    pinned = {"definition": _hold(form.definition)} if pins else {}
    return json.dumps({"arguments": arguments, "results": promises, **pinned}, separators=(",", ":"))


@lru_cache(maxsize=4096)
def read(text: str) -> Spelled:
    spelled = json.loads(text)
    arguments = spelled["arguments"]
    tagged = [(name, *item) for name, value in arguments.items() if isinstance(value, dict) for item in value.items()]
    tensors, numbers = ([(name, at) for name, tag, at in tagged if tag == kind] for kind in ("tensors", "number"))
    placed = dict(tensors + numbers)
    constants = {name: None if name in placed else _decoded(value) for name, value in arguments.items()}
    promises = [Promise(output, item, dtype, tuple(order), at) for output, item, dtype, order, at in spelled["results"]]
    return Spelled(
        constants, tensors, numbers, promises, _decoded({"held": x}) if (x := spelled.get("definition")) else None
    )


def _encoded(value: Any, holds: bool) -> Any:
    kind = type(value)
    if kind in (NoneType, bool, int, float, str):
        return value
    if kind in _CONTAINERS.values() or kind is torch.Size:
        items = [_encoded(item, holds) for item in value]
        name = kind.__name__ if kind is not torch.Size else "tuple"
        return {name: sorted(items, key=repr) if kind in (set, frozenset) else items}
    if kind is dict:
        return {"dict": [[_encoded(part, holds) for part in item] for item in value.items()]}
    if kind is complex:
        return {"complex": [value.real, value.imag]}
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if kind is torch.device:
        return {"device": str(value)}
    if isinstance(value, np.number | np.bool_):
        return {"numpy": [value.dtype.name, _encoded(value.item(), holds)]}
    if isinstance(value, Enum) and "<locals>" not in kind.__qualname__:
        return {"enum": [kind.__module__, kind.__qualname__, value.name]}
    if kind is Place:
        return {"place": str(value)}
    if not holds:
        raise Unspellable(
            f"a graph cannot hold a {kind.__name__}; make it a number, a string, an enum or a tuple of those"
        )
    return {"held": _hold(value)}


def _decoded(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    match tag:
        case "dict":
            return {_decoded(key): _decoded(item) for key, item in content}
        case "complex":
            return complex(*content)
        case "torch" if isinstance(constant := getattr(torch, content, None), _TORCH_CONSTANTS):
            return constant
        case "device":
            return torch.device(content)
        case "place":
            return Place(content)
        case "numpy":
            return np.dtype(content[0]).type(_decoded(content[1]))
        case "enum" if content[0] in sys.modules:
            return attrgetter(content[1])(sys.modules[content[0]])[content[2]]
        case "held" if content in _held:
            return _held[content]
        case _ if tag in _CONTAINERS:
            return _CONTAINERS[tag](map(_decoded, content))
    raise NotFoundError(f"a graph's call names {content!r:.100} ({tag}), which this process does not have")


def _hold(value: object) -> str:
    """A compiled graph is traced again in each process, so there the same name may come again, and lets caches hit."""
    name = next((name for name, held in list(_held.items()) if held is value), None)
    if name is None:
        name = f"{next(_names)}" if is_compiling_here() else uuid.uuid4().hex
        _held[name] = value
    return name


_names = itertools.count()
