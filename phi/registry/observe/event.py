"""What a trace keeps of one call."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from phi.registry.define.kernel import Kernel
from phi.registry.define.key import KernelKey
from phi.registry.plan.route import Plan, Transform

Part = Literal["dispatch", "compile", "copy", "kernel"]
NO_ALIASES: Mapping[str, str] = MappingProxyType({})


class Times(NamedTuple):
    """Microseconds."""

    dispatch: float = 0.0
    compile: float = 0.0
    copy: float = 0.0
    kernel: float = 0.0


class Compile(NamedTuple):
    """One binary that was built, or loaded from a cache on disk."""

    what: str
    cause: str
    microseconds: float


class Event:
    """One call: the plan that it executed, the "file:line" that it came from, and where its time went.

    Its time is a list of laps. A compile or a nested call interrupts the running lap, so no time counts twice.
    """

    __slots__ = ("aliases", "caller", "compiles", "laps", "plan", "site", "thread")
    plan: Plan  # set once the call has passed its checks, which is before any trace sees it

    def __init__(self, caller: str, thread: str) -> None:
        self.caller = caller
        self.thread = thread
        self.site: Any = None  # what a follower has charged it to
        self.aliases = NO_ALIASES  # for each output that is a view of an input, that input
        self.compiles: tuple[Compile, ...] = ()
        self.laps: list[Any] = []  # in turns a part, or None for a pause, and the nanosecond at which it began

    @property
    def op(self) -> str:
        return self.plan.key.op

    @property
    def key(self) -> KernelKey:
        return self.plan.key

    @property
    def inplace(self) -> bool:
        return self.plan.inplace

    @property
    def kernel(self) -> Kernel:
        assert self.plan.kernel is not None
        return self.plan.kernel

    @property
    def transforms(self) -> list[Transform]:
        return list(self.plan.transforms)

    @property
    def fallback(self) -> bool:
        return self.plan.fallback

    @property
    def times(self) -> Times:
        """Calls that its kernel made are events of their own, and do not count here."""
        totals = dict.fromkeys(Times._fields, 0)
        for part, start, end in self.spans():
            totals[part] += end - start
        return Times(*[nanoseconds / 1e3 for nanoseconds in totals.values()])

    def spans(self) -> Iterator[tuple[Part, int, int]]:
        """Each part in order, with its start and end on the clock of `time.perf_counter_ns`."""
        laps = self.laps
        return ((laps[at], laps[at + 1], laps[at + 3]) for at in range(0, len(laps) - 2, 2) if laps[at])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Event) and (self.plan, self.caller) == (other.plan, other.caller)

    def __repr__(self) -> str:
        copies = ", ".join(f"{each.argument} ({each.kind})" for each in self.plan.transforms[:8]) or "nothing"
        return f"<event {self.op}{'_' * self.inplace} on {self.kernel.name} at {self.caller}, copied {copies}>"
