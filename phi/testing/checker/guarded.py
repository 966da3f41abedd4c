"""Run a kernel in guarded memory, and find what it did besides computing its outputs."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
import torch

from phi.core.torch_internals import version_of
from phi.debug.text import counted
from phi.testing.calls.pinned import Pinned
from phi.testing.checker.arena import Arena, Stray

Outputs = dict[str, torch.Tensor]
"""On the host, by name. A list has an entry for each item."""


class Kind(StrEnum):
    OUT_OF_BOUNDS = "writes out of bounds"
    INPUT_WRITTEN = "writes to an input"
    UNWRITTEN = "leaves an output unwritten"
    WRONG = "wrong values"
    RAISES = "raises"
    UNCHECKED = "not checked"
    UNREPEATABLE = "differs from run to run"
    SECOND_PASS = "differs in a second backward pass"
    NARROWED = "rounds a float32 input"


class Fault(NamedTuple):
    kind: Kind
    message: str
    is_slight: bool = False  # it takes extreme values to put a result out of tolerance
    expected: tuple[str, torch.dtype | None] | None = None  # an output that a function should give, and its dtype


class _Run(NamedTuple):
    outputs: Outputs
    unchanged: dict[str, Any]  # for each new output, a mask of the elements that still hold the noise
    fault: Fault | None


def run_guarded(pinned: Pinned, given: Sequence[torch.Tensor], salt: int = 0) -> tuple[Outputs, Fault | None]:
    """`given` are on the host, and are left as they are. What the kernel raises goes on to the caller."""
    outputs, unchanged, fault = _run(pinned, given, salt)
    if fault is None and any(mask.any() for mask in unchanged.values()):
        again = _run(pinned, given, salt ^ 0xFF).unchanged  # an element may equal the noise by chance, but not both
        for name, mask in unchanged.items():
            if (unwritten := mask & again.get(name, False)).any():
                count, first = int(unwritten.sum()), tuple(np.argwhere(unwritten)[0].tolist())
                message = f"{count:,} of {name}'s {counted(mask.size, 'element')} not written, the first at {first}"
                return outputs, Fault(Kind.UNWRITTEN, message)
    return outputs, fault


def _run(pinned: Pinned, given: Sequence[torch.Tensor], salt: int) -> _Run:
    route = pinned.plan.route
    sources: list[Any] = [*given, *[None] * (len(route.metas) - len(given))]
    for transform, source, target in route.before:
        meta = transform.target
        sources[target] = torch.empty_strided(meta.dims, meta.strides, dtype=meta.dtype.torch_dtype).copy_(
            sources[source]
        )
    inputs = route.read
    outputs = route.written
    written = {position for position in outputs.values() if position not in route.aliases}

    tensors: list[Any] = [torch.empty(0)] * len(route.metas)
    arenas = []
    used = sorted({*inputs.values(), *written})
    for place in {route.metas[position].place for position in used}:
        contents = {at: (route.metas[at], sources[at]) for at in used if route.metas[at].place == place}
        arenas.append(Arena(contents, salt))
        for position in contents:
            tensors[position] = arenas[-1].tensor(position)
    handed = list(tensors)
    versions = {name: version_of(tensors[at]) for name, at in inputs.items() if at not in written}

    pinned.invoke(tensors)

    masks: dict[int, Any] = {}
    fault = None
    for arena in arenas:
        unchanged, stray = arena.inspect(written)
        masks |= unchanged
        if stray is not None:
            fault = fault_of(stray, {position: name for name, position in (inputs | outputs).items()})
    if fault is None and (touched := [name for name, at in versions.items() if version_of(handed[inputs[name]]) != at]):
        fault = raised_version(touched[0])
    new = {name: masks[at] for name, at in outputs.items() if sources[at] is None and tensors[at] is handed[at]}
    return _Run({name: tensors[at].cpu() for name, at in outputs.items()}, new, fault)


def raised_version(name: str) -> Fault:
    return Fault(Kind.INPUT_WRITTEN, f"the input {name} was written in place, which raised its version")


def fault_of(stray: Stray, names: Mapping[int, str]) -> Fault:
    name, distance = names[stray.position], counted(stray.distance, "element")
    if stray.where == "inside":
        return Fault(Kind.INPUT_WRITTEN, f"the input {name} was changed, {distance} from its start")
    where = {
        "after": f"{distance} past the end of {name}",
        "before": f"{distance} before the start of {name}",
        "between": f"into a gap between the elements of {name}, {distance} from its start",
    }
    return Fault(Kind.OUT_OF_BOUNDS, f"it wrote {where[stray.where]}")
