"""`phi.trace`: the calls made inside a block."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter_ns
from types import MappingProxyType
from typing import TYPE_CHECKING, Literal

from phi.core.errors import InvalidArgumentError
from phi.core.support.locks import fork_safe_lock
from phi.debug.step.steps import Steps
from phi.debug.step.window import Window
from phi.debug.tally import MAX_SITES, OTHER_SITES, Tally
from phi.debug.text import counted
from phi.debug.torch_copies import TorchCopy, TorchCopyWatch
from phi.debug.watching import unseen
from phi.debug.watching.forks import in_this_process_only
from phi.registry.define.source import caller
from phi.registry.observe.event import Event
from phi.registry.observe.recorder import Follower, recorder

if TYPE_CHECKING:
    from phi.debug.step.report import Timing
    from phi.debug.summary import Summary

MAX_EVENTS = 100_000
# An event holds its plan, so a run of ever new shapes or long lists fills a trace sooner. A unit is about 200 bytes.
_PLAN_UNITS, _UNITS_FOR_ANY_PLAN = 400_000, 40

_lock = fork_safe_lock()


class Trace:
    """The first `max_events` calls, in `events`. Later ones are `dropped`, but still count in the summary."""

    follower: Follower | None = None
    _steps: Steps | None = None  # once they are over, and until they are added up
    _timing: "Timing | None" = None
    _unseen: Mapping[tuple[str, str], int] = MappingProxyType({})  # how often each thing happened at each line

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
        """The copies that torch made, if they were asked for."""
        if self._watch is not None:
            self._watch.flush()
        return self._torch_copies

    def summary(self) -> "Summary":
        """Print it: the time of each part, and the copies ranked by bytes, for each call site and argument."""
        from phi.debug.step.timing import timing_of
        from phi.debug.summary import summarise  # its models take a while to build

        if steps := self._steps:
            self._timing, self._steps = timing_of(steps), None
        copies = list(self.torch_copies)
        with _lock:
            tally = self._of_dropped.copy()
        for event in list(self.events):
            tally.add_call(event)
        for copy in copies:
            tally.add_torch_copy(copy)
        dropped = self.dropped, self._dropped_torch_copies
        return summarise(tally, *dropped, self.time_gpu, self._unseen, self._timing, self.follower is not None)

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

    def _notice(self, what: str) -> None:
        line = self._watch.notice(what) if self._watch else caller()[0]
        if what != unseen.WAIT:
            self.overlook(unseen.COMPILED if what == unseen.COMPILING else what, line)

    def overlook(self, what: str, line: str) -> None:
        with _lock:
            key = what, line if (what, line) in self._unseen or len(self._unseen) < MAX_SITES else OTHER_SITES
            self._unseen = {**self._unseen, key: self._unseen.get(key, 0) + 1}

    @contextmanager
    def _watching(self, sees_all: bool) -> Iterator[None]:
        steps = Steps() if sees_all else None
        watch = self._watch = TorchCopyWatch(self._add_torch_copy, self.overlook, steps)
        if steps is not None:
            self.follower = watch.follow
            steps.open = Window()
        try:
            with in_this_process_only(watch, steps.abandon if steps else None):
                yield
        finally:
            watch.flush()
            self._watch = self.follower = None
            if steps is not None:
                steps.finish()
                self._steps = steps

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
def trace(
    *,
    torch_copies: bool | Literal["all"] = False,
    time_gpu: bool = False,
    max_events: int = MAX_EVENTS,
    all_copies: bool = False,
) -> Iterator[Trace]:
    """Record the phi calls that any thread makes until the block ends.

        with phi.trace(torch_copies="all") as t:
            step()
        print(t)
        t.save("trace.html")

    - `torch_copies`: True also lists the copies in which torch changes a tensor's memory order. "all" lists every op
      that only moves data, by line and module, and says where the time of a step goes.
    - `time_gpu`: wait for the GPU before and after each copy and kernel, except under graph capture. Without it, their
      times are those of the launches. It has no effect with "all".
    - `max_events`: how many calls to keep. Later ones still count in the summary's totals.
    - `all_copies`: True is `torch_copies="all"`, by the name that the `phi trace` command has for it.
    """
    torch_copies = "all" if all_copies else torch_copies
    sees_all = isinstance(torch_copies, str) and torch_copies.strip().lower() == "all"
    if isinstance(torch_copies, str) and torch_copies and not sees_all:
        raise InvalidArgumentError(f'trace: torch_copies is {torch_copies!r:.100}; expected True, False or "all"')
    recording = Trace(time_gpu and not sees_all, max_events)  # its waits would pass for the program's
    with ExitStack() as stack:
        if torch_copies:
            stack.enter_context(recording._watching(sees_all))
            recording.start_ns = perf_counter_ns()
        stack.enter_context(unseen.gpu_calls(recording._notice))
        stack.enter_context(unseen.compiled_runs(recording._notice))
        stack.callback(recorder.close, recording)
        recorder.open(recording)
        yield recording
