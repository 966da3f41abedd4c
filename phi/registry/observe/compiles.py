"""Tell a trace that code is being built, and why no earlier binary would do."""

import sys
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from time import perf_counter_ns as now
from typing import Any

from phi.core.support.locks import fork_safe_lock
from phi.registry.observe.event import Compile
from phi.registry.observe.recorder import this_thread

Traits = Mapping[str, str]
"""What a binary is specialised on, in words."""

_lock = fork_safe_lock()
_built: deque[tuple[Hashable, Traits]] = deque(maxlen=1024)


@contextmanager
def compiling(what: str, family: Hashable, traits: Traits) -> Iterator[None]:
    """Binaries of one `family` do the same work, so the cause of one is how it differs from the nearest other."""
    recording, start = this_thread.recording, now()
    this_thread.recording = None  # so that Triton's listener does not report it again
    try:
        yield
    finally:
        this_thread.recording = recording
    _note(what, family, traits, start)


@contextmanager
def loading_a_compiler() -> Iterator[None]:
    """Its first import counts as time spent compiling."""
    modules, start = len(sys.modules), now()
    yield
    if this_thread.recording is not None and len(sys.modules) > modules:
        laps = this_thread.recording.event.laps
        laps += "compile", max(start, laps[-1]), laps[-2], now()


def _note(what: str, family: Hashable, traits: Traits, start: int) -> None:
    recording = this_thread.recording
    with _lock:
        relatives = [known for other, known in _built if other == family] if recording else []
        _built.append((family, traits))
    if recording is not None:
        event, end = recording.event, now()
        part, start = event.laps[-2], max(start, event.laps[-1])
        event.laps += "compile", start, part, end
        cause = _cause(traits, relatives) + " (for a copy)" * (part == "copy")
        event.compiles += (Compile(what, cause, (end - start) / 1e3),)


def _cause(traits: Traits, relatives: list[Traits]) -> str:
    if not relatives:
        return "first use"
    differences = (
        [
            f"{name}: {value}, was {known.get(name, 'none')}"
            for name, value in traits.items()
            if known.get(name) != value
        ]
        for known in reversed(relatives)
    )
    fewest = min(differences, key=len)
    return "; ".join(fewest) or "a variant of an earlier binary, or that one was evicted"


class _TritonListener:
    """Stands in front of the listener that was there, for as long as any traced kernel runs."""

    def __init__(self) -> None:
        self.users = 0
        self.previous: Any = None

    def __call__(self, **report: Any) -> None:
        with suppress(AttributeError, KeyError, TypeError):  # a report in another form goes unlisted
            source = report["src"]
            if this_thread.recording is not None and hasattr(source, "fn"):
                what = f"{source.name} with Triton{', from its cache on disk' if report['cache_hit'] else ''}"
                start = now() - 1000 * report["times"].total
                _note(what, id(source.fn), _specialisation(source, report["metadata"]), start)
        if self.previous is not None:
            self.previous(**report)


def _specialisation(source: Any, metadata: Mapping[str, Any]) -> Traits:
    traits = {"warps": str(metadata.get("num_warps"))}
    for index, (name, kind) in enumerate(source.signature.items()):
        aligned = ", a multiple of 16" if source.attrs.get((index,)) else ""
        traits[name] = f"{source.constants[index,]!r:.60}" if (index,) in source.constants else f"{kind}{aligned}"
    return traits


_listener = _TritonListener()


@contextmanager
def triton_compiles() -> Iterator[None]:
    """Report the compiles of a user's own Triton kernels, if Triton is loaded."""
    settings: Any = getattr(sys.modules.get("triton.knobs"), "compilation", None)
    if not hasattr(settings, "listener"):
        yield
        return
    with _lock:
        if not _listener.users:
            _listener.previous, settings.listener = settings.listener, _listener
        _listener.users += 1
    try:
        yield
    finally:
        with _lock:
            _listener.users -= 1
            if not _listener.users and settings.listener is _listener:
                settings.listener = _listener.previous
