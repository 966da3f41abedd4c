"""`phi.trace`: the calls made inside a block."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from time import perf_counter_ns
from typing import TYPE_CHECKING

from phi.core.errors import InvalidArgumentError
from phi.core.support.locks import fork_safe_lock
from phi.debug.tally import Tally
from phi.debug.text import counted
from phi.debug.torch_copies import TorchCopy, TorchCopyWatch
from phi.registry.observe.event import Event
from phi.registry.observe.recorder import recorder

if TYPE_CHECKING:
    from phi.debug.summary import Summary

MAX_EVENTS = 100_000
# An event holds its plan, so a run of ever new shapes or long lists fills a trace sooner. A unit is about 200 bytes.
_PLAN_UNITS, _UNITS_FOR_ANY_PLAN = 400_000, 40

_lock = fork_safe_lock()


class Trace:
    """The first `max_events` calls, in `events`. Later ones are `dropped`, but still count in the summary."""

    def __init__(self, time_gpu: bool = False, max_events: int = MAX_EVENTS) -> None:
        if isinstance(max_events, bool) or not isinstance(max_events, int) or max_events < 0:
            raise InvalidArgumentError(f"trace: max_events is {max_events!r:.100}; expected a whole number from 0")
        self.events: list[Event] = []
        self.time_gpu = time_gpu
        self.max_events = max_events
        self.start_ns = perf_counter_ns()
        self.dropped = 0
        self._torch_copies: list[TorchCopy] = []
        self._dropped_torch_copies = 0
        self._watch: TorchCopyWatch | None = None
        self._of_dropped = Tally()
        self._plans: set[int] = set()
        self._plan_units = 0

    @property
    def torch_copies(self) -> list[TorchCopy]:
        """The layout copies that torch made, if they were asked for."""
        if self._watch is not None:
            self._watch.flush()
        return self._torch_copies

    def summary(self) -> "Summary":
        """Print it: the time of each part, and the copies ranked by bytes, for each call site and argument."""
        from phi.debug.summary import summarise  # its models take a while to build

        copies = list(self.torch_copies)
        with _lock:
            tally = self._of_dropped.copy()
        for event in list(self.events):
            tally.add_call(event)
        for copy in copies:
            tally.add_torch_copy(copy)
        return summarise(tally, self.dropped, self._dropped_torch_copies, self.time_gpu)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace to a ".json" path, or one self-contained page to an ".html" one."""
        from phi.debug.reports.chrome import chrome_trace
        from phi.debug.reports.page import page

        target = checked_path(path)
        text = chrome_trace(self) if target.suffix.lower() == ".json" else page(self)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, encoding="utf-8", errors="backslashreplace")

    def __repr__(self) -> str:
        return f"<trace of {counted(len(self.events) + self.dropped, 'call')}; print it for its summary>"

    def __str__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    # What the recorder and the watch call.

    def admit(self, event: Event) -> bool:
        events = self.events
        if not events:  # the user may have cleared them
            self._plans, self._plan_units = set(), 0
        if len(events) >= self.max_events or self._plan_units > max(_PLAN_UNITS, 4 * self.max_events):
            return False
        if id(plan := event.plan) not in self._plans:
            self._plans.add(id(plan))
            self._plan_units += _UNITS_FOR_ANY_PLAN + len(plan.route.metas)
        events.append(event)
        return True

    def count(self, event: Event) -> None:
        with _lock:
            self.dropped += 1
            self._of_dropped.add_call(event)

    def _add_torch_copy(self, copy: TorchCopy) -> None:
        with _lock:
            if len(self._torch_copies) < self.max_events:
                self._torch_copies.append(copy)
            else:
                self._dropped_torch_copies += 1
                self._of_dropped.add_torch_copy(copy)


def checked_path(path: str | os.PathLike[str]) -> Path:
    target = Path(path).expanduser()
    if target.suffix.lower() not in (".json", ".html", ".htm"):
        raise InvalidArgumentError(
            f"cannot save a trace as {target.name!r}; end the name in .json for a Chrome trace, or .html for a page"
        )
    return target


@contextmanager
def trace(*, torch_copies: bool = False, time_gpu: bool = False, max_events: int = MAX_EVENTS) -> Iterator[Trace]:
    """Record the calls that any thread makes until the block ends. Events hold no tensors.

        with phi.trace(torch_copies=True) as t:
            model(batch)
        print(t)
        t.save("trace.html")

    `torch_copies` also lists the layout copies that torch makes on this thread and in its backward passes.
    `time_gpu` waits for the GPU around each copy and kernel; without it, their times are those of the launches.
    """
    recording = Trace(time_gpu, max_events)
    if torch_copies:
        recording._watch = TorchCopyWatch(recording._add_torch_copy)
        recording.start_ns = perf_counter_ns()
    recorder.open(recording)
    try:
        with recording._watch or nullcontext():
            yield recording
    finally:
        recorder.close(recording)
