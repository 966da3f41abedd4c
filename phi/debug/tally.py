"""Totals by call site, in bounded memory."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from phi.debug.watching.record import TorchCopy
from phi.debug.watching.sites import Site
from phi.registry.define.kernel import Kernel
from phi.registry.observe.event import Compile, Event, Times
from phi.registry.plan.route import Transform

MAX_SITES = 4096
MAX_COMPILES = 1024
OTHER_SITES = "(other call sites)"


class CopyKey(NamedTuple):
    caller: str
    by: str  # "phi" or "torch"
    op: str
    argument: str  # the items of a list share one
    kind: str
    forward_caller: str | None = None  # of torch's copy in a backward pass
    like: str = ""  # the like modules of all layers share one


def key_of(copy: TorchCopy | tuple[Event, Transform]) -> CopyKey:
    if isinstance(copy, TorchCopy):
        argument = " ".join(filter(None, (copy.node, copy.within, "param" * copy.is_of_a_param))) or "input"
        return CopyKey(copy.caller, "torch", copy.op, argument, copy.kind, copy.forward_caller, _like(copy.site))
    event, transform = copy
    argument = transform.argument.partition("[")[0]
    return CopyKey(event.caller, "phi", event.op, argument, transform.kind, None, _like(event.site))


def _like(site: Site | None) -> str:
    return site.like if site else ""


@dataclass
class Copies:
    largest: Transform | TorchCopy
    count: int = 0
    nbytes: int = 0
    modules: frozenset[str] = frozenset()
    function: str | None = None


@dataclass
class Calls:
    count: int = 0
    fallbacks: int = 0
    aliased: int = 0
    nanoseconds: dict[str | None, int] = field(default_factory=lambda: dict.fromkeys((*Times._fields, None), 0))


class Tally:
    def __init__(self) -> None:
        self.calls: dict[tuple[str, Kernel], Calls] = {}
        self.copies: dict[CopyKey, Copies] = {}
        self.compiles: list[tuple[str, Kernel, Compile]] = []
        self.compile_count = 0

    def copy(self) -> "Tally":
        other = Tally()
        other.calls = {key: replace(row, nanoseconds=dict(row.nanoseconds)) for key, row in self.calls.items()}
        other.copies = {key: replace(row) for key, row in self.copies.items()}
        other.compiles, other.compile_count = list(self.compiles), self.compile_count
        return other

    def add_call(self, event: Event) -> None:
        plan, kernel, laps = event.plan, event.kernel, event.laps
        row = self.calls.get((event.caller, kernel))
        if row is None:
            site = event.caller if len(self.calls) < MAX_SITES else OTHER_SITES
            row = self.calls.setdefault((site, kernel), Calls())
        row.count += 1
        row.fallbacks += plan.fallback
        row.aliased += len(event.aliases)
        nanoseconds = row.nanoseconds
        for at in range(0, len(laps) - 2, 2):
            nanoseconds[laps[at]] += laps[at + 3] - laps[at + 1]
        for each in plan.transforms:
            self._add_copy(key_of((event, each)), each, event.site)
        if event.compiles:
            self.compile_count += len(event.compiles)
            room = MAX_COMPILES - len(self.compiles)
            self.compiles += [(event.caller, kernel, each) for each in event.compiles[:room]]

    def add_torch_copy(self, copy: TorchCopy) -> None:
        self._add_copy(key_of(copy), copy, copy.site)

    def _add_copy(self, key: CopyKey, copy: Transform | TorchCopy, site: Site | None) -> None:
        if key not in self.copies and len(self.copies) >= MAX_SITES:
            key, site = key._replace(caller=OTHER_SITES, forward_caller=None, like=""), None
        row, nbytes = self.copies.get(key) or self.copies.setdefault(key, Copies(copy)), copy.nbytes
        row.count += 1
        row.nbytes += nbytes
        if site and site.module not in row.modules:
            row.modules, row.function = row.modules | {site.module}, site.function
        if row.largest is not copy and nbytes > row.largest.nbytes:
            row.largest = copy
