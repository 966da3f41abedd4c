"""A plan: everything that a call will do. `run` executes one, `explain` returns one, and `trace` records one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from phi.core.dense_tensor import Signs
from phi.core.errors import item_name
from phi.core.meta import TensorMeta
from phi.core.place import Place
from phi.registry.define.kernel import Arg, Kernel
from phi.registry.define.key import KernelKey


class TransformKind(StrEnum):
    LAYOUT = "layout"
    DTYPE = "dtype"
    BACKEND = "backend"
    WRITE_BACK = "write_back"


@dataclass(frozen=True)
class Transform:
    """One copy. Of several changes, `kind` is the first of backend, dtype and layout; `reason` names them all."""

    argument: str
    kind: TransformKind
    reason: str
    source: TensorMeta
    target: TensorMeta
    advice: str = field(default="", compare=False)  # what to change, so that there is no copy

    @property
    def nbytes(self) -> int:
        """The bytes that it writes."""
        return self.target.nbytes


class Candidate(NamedTuple):
    kernel: Kernel
    reason: str | None  # why it lost; None for the winner


class Copy(NamedTuple):
    """A transform, with the positions of its two ends among the call's tensors."""

    transform: Transform
    source: int
    target: int


@dataclass
class ListRoute:
    """As in a `Route`, with a position for each item."""

    inputs: dict[str, Sequence[int]] = field(default_factory=dict)
    outputs: dict[str, Sequence[int]] = field(default_factory=dict)
    results: dict[str, Sequence[int]] = field(default_factory=dict)
    targets: dict[str, Sequence[int]] = field(default_factory=dict)


@dataclass
class Route:
    """How tensors travel through a call. Positions count the tensors given, then the lists' items, then buffers."""

    metas: list[TensorMeta] = field(default_factory=list)
    before: list[Copy] = field(default_factory=list)
    after: list[Copy] = field(default_factory=list)
    inputs: dict[str, int] = field(default_factory=dict)  # what the kernel reads
    outputs: dict[str, int] = field(default_factory=dict)  # what the kernel writes
    aliases: dict[int, int] = field(default_factory=dict)  # buffers that are views of what the kernel reads
    signs: dict[int, Signs] = field(default_factory=dict)  # lazy ones that the kernel applies
    results: dict[str, int] = field(default_factory=dict)  # new tensors that the caller gets
    returned_inputs: dict[str, str] = field(default_factory=dict)  # outputs for which it gets an input back
    targets: dict[str, int] = field(default_factory=dict)  # the inputs that are overwritten
    lists: ListRoute = field(default_factory=ListRoute)
    unread: frozenset[str] = frozenset()  # the inputs whose memory is never touched

    @property
    def read(self) -> dict[str, int]:
        """The position of each tensor that the kernel reads, with an entry for each item of a list."""
        return self.inputs | _items(self.lists.inputs)

    @property
    def written(self) -> dict[str, int]:
        return self.outputs | _items(self.lists.outputs)


def _items(lists: dict[str, Sequence[int]]) -> dict[str, int]:
    return {item_name(name, index): at for name, each in lists.items() for index, at in enumerate(each)}


@dataclass(frozen=True)
class Plan:
    key: KernelKey
    kernel: Kernel | None
    candidates: list[Candidate]
    inplace: bool
    fallback: bool = False
    transforms: list[Transform] = field(default_factory=list)
    input_overrides: dict[str, Arg] = field(default_factory=dict)
    output_overrides: dict[str, Arg] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)  # each a meta, a list of them, or None
    place: Place | None = None  # where the kernel runs
    route: Route = field(default_factory=Route, repr=False)
    inputs: dict[str, Any] = field(default_factory=dict)  # as they were given: each a meta or a list of them

    @property
    def aliases(self) -> dict[str, str]:
        """For each output that is planned as a view of an input, that input."""
        route = self.route
        names = {position: name for name, position in route.inputs.items()}
        return {name: names[route.aliases[at]] for name, at in route.outputs.items() if at in route.aliases}

    def rejections(self) -> str:
        """A line for each kernel that lost, and why."""
        lost = [(kernel, reason) for kernel, reason in self.candidates if reason]
        return "".join(f"\n  {kernel.name} ({kernel.source}): {reason}" for kernel, reason in lost)
