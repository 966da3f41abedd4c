"""Run a plan's copies and kernel, so that a trace or torch's profiler can tell them apart."""

from collections.abc import Callable
from functools import partial
from time import perf_counter_ns as now
from typing import Any

import torch

from phi.core.torch_internals import PROFILER_IS_ON, is_capturing, profiler_range, profiler_state
from phi.registry.define.prepared import prepared
from phi.registry.observe.compiles import triton_compiles
from phi.registry.observe.event import Event, Part
from phi.registry.observe.recorder import recorder, this_thread
from phi.registry.plan.route import Plan


class Observer:
    def __init__(self, plan: Plan, on_real_gpu: bool, run_copies: Callable[..., None]) -> None:
        assert plan.kernel is not None
        self._plan, self._on_real_gpu, self._run_copies = plan, on_real_gpu, run_copies
        self._before, self._after = plan.route.before, plan.route.after
        self._aliases = plan.aliases
        self._is_plain_function = not isinstance(plan.kernel.function, prepared)
        self._labels = {"kernel": f"phi::{plan.kernel.name}", "copy": f"phi::transform ({plan.key.op})"}

    def run(self, kernel: Callable[..., None], tensors: Any, *arguments: Any) -> None:
        recording, event = this_thread.recording, None
        if recording is not None and not recording.announced:  # or it is that of a call further out
            recording.announce(self._plan)
            event = recording.event
            if self._aliases:
                event.aliases = self._aliases
        if self._before:
            self._part(event, "copy", self._run_copies, (self._before, tensors))
        if self._is_plain_function and event is not None:
            with triton_compiles():
                self._part(event, "kernel", kernel, (tensors, *arguments))
            event.aliases = self._shared(tensors)
        else:
            self._part(event, "kernel", kernel, (tensors, *arguments))
        if self._after:
            self._part(event, "copy", self._run_copies, (self._after, tensors))

    def _part(self, event: Event | None, part: Part, work: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        laps = [] if event is None else event.laps
        waits = recorder.times_gpu and self._on_real_gpu and not is_capturing()
        if waits:
            laps += None, now()  # earlier work is not this call's
            torch.cuda.current_stream().synchronize()
        for follower in recorder.followers if event is not None else ():
            work = partial(follower, event, part, work)
        laps += part, now()
        if profiler_state[PROFILER_IS_ON]:
            with profiler_range(self._labels[part]):
                work(*arguments)
        else:
            work(*arguments)
        if waits:
            torch.cuda.current_stream().synchronize()
        laps += "dispatch", now()

    def _shared(self, tensors: list[Any]) -> dict[str, str]:
        """What `out.share` has made a view of an input."""
        route = self._plan.route
        return {
            output: name
            for output in route.results
            for name, position in route.inputs.items()
            if isinstance(source := tensors[position], torch.Tensor)
            and source.untyped_storage() is tensors[route.outputs[output]].untyped_storage()
        }
