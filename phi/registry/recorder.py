"""Record calls for the traces that are open."""

from dataclasses import dataclass

from phi.core.locks import fork_safe_lock
from phi.registry.kernel import Kernel
from phi.registry.key import KernelKey
from phi.registry.plan import Plan, Transform
from phi.registry.source import caller


@dataclass(frozen=True)
class Event:
    """One call: the plan that it executed, and the "file:line" that it came from."""

    plan: Plan
    caller: str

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


class Recorder:
    def __init__(self) -> None:
        self._lock = fork_safe_lock()
        self.logs: tuple[list[Event], ...] = ()  # replaced whole, so that `record` needs no lock

    def open(self, log: list[Event]) -> None:
        with self._lock:
            self.logs = (*self.logs, log)

    def close(self, log: list[Event]) -> None:
        with self._lock:
            self.logs = tuple(other for other in self.logs if other is not log)

    def record(self, plan: Plan) -> None:
        event = Event(plan, caller()[0])
        for log in self.logs:
            log.append(event)


recorder = Recorder()
