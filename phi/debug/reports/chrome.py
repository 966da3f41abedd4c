"""A trace in Chrome's trace event format, which Perfetto opens."""

import json
import os
from typing import TYPE_CHECKING, Any

from phi.registry.observe.event import Event

if TYPE_CHECKING:
    from phi.debug.trace import Trace


def chrome_trace(trace: "Trace") -> str:
    threads: dict[str, int] = {}
    process, slices = os.getpid(), []

    def add(name: str, category: str, thread: str, start: int, end: int, **details: Any) -> None:
        where = {"pid": process, "tid": threads.setdefault(thread, len(threads) + 1)}
        when = {"ts": (start - trace.start_ns) / 1e3, "dur": (end - start) / 1e3}
        slices.append({"name": name, "cat": category, "ph": "X", **where, **when, "args": details})

    for event in list(trace.events):
        add(event.op + "_" * event.inplace, "call", event.thread, *_extent(event), **_details(event))
        for part, start, end in event.spans():
            if part != "dispatch":
                add(event.kernel.name if part == "kernel" else part, part, event.thread, start, end)
    for copy in trace.torch_copies:
        details = {"caller": copy.caller, "nbytes": copy.nbytes, "reason": copy.reason}
        details |= {"kind": copy.kind, "module": copy.module} if copy.site else {}
        add(f"torch {copy.op}", "torch copy", copy.thread, copy.start_ns, copy.end_ns, **details)

    names = [
        {"name": "thread_name", "ph": "M", "pid": process, "tid": number, "ts": 0, "args": {"name": name}}
        for name, number in threads.items()
    ]
    summary = trace.summary()
    about = {"calls": summary.calls, "dropped_calls": summary.dropped_calls, "notes": summary.notes()}
    extras = {"otherData": about, "summary": summary.model_dump(mode="json")}
    return json.dumps({"traceEvents": slices + names, "displayTimeUnit": "ns", **extras})


def _extent(event: Event) -> tuple[int, int]:
    """Slices must nest, so an optimizer's call, whose checks come before those of others, is drawn from its launch."""
    laps = event.laps
    resumed = (laps[at + 3] for at in range(0, len(laps) - 2, 2) if laps[at] is None and laps[at + 2] == "dispatch")
    first_work = next((start for part, start, _ in event.spans() if part in ("copy", "kernel")), laps[-1])
    return max((laps[1], *(at for at in resumed if at <= first_work))), laps[-1]


def _details(event: Event) -> dict[str, Any]:
    details = {
        "transforms": [f"{each.argument}: {each.kind}, {each.nbytes} bytes" for each in event.plan.transforms[:16]],
        "copied_bytes": sum(each.nbytes for each in event.plan.transforms),
        "aliases": dict(event.aliases),
        "fallback": event.fallback,
        "compiles": [f"{each.what}: {each.cause}" for each in event.compiles],
    }
    always = {"kernel": event.kernel.name, "key": str(event.key), "caller": event.caller}
    return always | {name: value for name, value in details.items() if value}
