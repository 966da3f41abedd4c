"""Time calls, and hand them to the traces that are open."""

import sys
import threading
from collections.abc import Callable
from time import perf_counter_ns as now
from typing import Protocol

from phi.core.support.locks import fork_safe_lock
from phi.registry.define.source import caller
from phi.registry.observe.event import Event
from phi.registry.plan.route import Plan

Follower = Callable[..., None]
"""Takes an event, one of its parts, the function that does that part, and the function's arguments. It calls that."""


class Log(Protocol):
    """An open trace."""

    time_gpu: bool
    follower: Follower | None

    def admit(self, event: Event) -> bool:
        """Keep a call that is about to run, if there is room."""

    def count(self, event: Event) -> None:
        """Take note of a call that was not kept, now that it is over."""

    def overlook(self, what: str, line: str) -> None:
        """Take note of something that may have copied, but that it has no record of."""


class Recording:
    """A call that is under way. One that fails its checks has no plan, and reaches no trace."""

    __slots__ = ("_full_logs", "_outer", "_paused_part", "announced", "event")

    def __init__(self) -> None:
        self.event = Event(sys.intern(caller(2)[0]), this_thread.name)
        self._full_logs: tuple[Log, ...] = ()
        self.announced = False
        self.resume()

    def resume(self) -> None:
        outer = self._outer = this_thread.recording
        this_thread.recording = self
        if outer is not None:
            self._paused_part = outer.event.laps[-2]
            outer.event.laps += None, now()
        self.event.laps += "dispatch", now()

    def announce(self, plan: Plan) -> None:
        event = self.event
        event.plan, self.announced = plan, True
        for log in recorder.logs:
            if not log.admit(event):
                self._full_logs += (log,)

    def stop(self) -> None:
        self.event.laps += None, now()
        for log in self._full_logs:
            log.count(self.event)
        outer = this_thread.recording = self._outer
        if outer is not None:
            outer.event.laps += self._paused_part, now()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.name = threading.current_thread().name
        self.recording: Recording | None = None


class Recorder:
    def __init__(self) -> None:
        self._lock = fork_safe_lock()
        self.logs: tuple[Log, ...] = ()  # replaced whole, so that a call needs no lock
        self.times_gpu = False
        self.followers: tuple[Follower, ...] = ()

    def open(self, log: Log) -> None:
        with self._lock:
            self._publish((*self.logs, log))

    def close(self, log: Log) -> None:
        with self._lock:
            self._publish(tuple(other for other in self.logs if other is not log))
            if not self.logs:
                this_thread.recording = None  # an interrupt may have kept a call from its `stop`

    def tell_of_torchs_copy(self, what: str) -> None:
        """One that phi has torch make, outside any call. A trace that follows all of torch's ops lists it anyway."""
        for log in self.logs:
            if log.follower is None:
                log.overlook(f'{what} (torch_copies="all" lists them)', caller()[0])

    def _publish(self, logs: tuple[Log, ...]) -> None:
        self.logs, self.times_gpu = logs, any(log.time_gpu for log in logs)
        self.followers = tuple(log.follower for log in logs if log.follower)


this_thread = _ThisThread()
recorder = Recorder()
