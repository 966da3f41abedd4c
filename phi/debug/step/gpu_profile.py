"""The GPU's kernels, and the host's waits for them, from torch's profiler."""

import re
import warnings
from time import perf_counter_ns, time_ns
from typing import Any, NamedTuple

import torch

from phi.core.torch_internals import PROFILER_IS_ON, profiler_state

_WAITS = re.compile(r"cu(da)?(Device|Ctx|Stream|Event)Synchronize")


class Kernel(NamedTuple):
    """Times are nanoseconds, on the clock of `perf_counter_ns`."""

    launched: int
    start: int
    end: int
    name: str


class Wait(NamedTuple):
    start: int
    end: int


class GpuProfile:
    """It leaves out the profiler's ranges on the host. They cost ten times as much, and none may be open at a stop."""

    def __init__(self) -> None:
        self._profile: Any = None
        self.obstacle = ""
        if profiler_state[PROFILER_IS_ON]:
            self.obstacle = "torch's profiler was in use"
        elif torch.profiler.ProfilerActivity.CUDA not in torch.profiler.supported_activities():
            self.obstacle = "this torch cannot profile a GPU"
        else:
            self._profile = torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True)
            self._profile.__enter__()
        self._epoch = time_ns() - perf_counter_ns()

    def stop(self) -> None:
        if self._profile is None:
            return
        try:
            with warnings.catch_warnings(action="ignore"):
                self._profile.__exit__(None, None, None)
        except RuntimeError as error:  # the trace's other findings still hold
            self._profile, self.obstacle = None, f"torch's profiler failed ({str(error).splitlines()[0]})"

    def read(self) -> tuple[list[Kernel], list[Wait]]:
        if self._profile is None:
            return [], []
        calls, on_gpu, waits = {}, [], []
        for event in self._profile.kineto_results.events():
            start = event.start_ns() - self._epoch
            span = start, start + event.duration_ns()
            if event.device_type().name == "CUDA":
                on_gpu.append((event.correlation_id(), span, event.name()))
            elif (name := event.name()).startswith("cu"):
                calls[event.correlation_id()] = span
                waits += [Wait(*span)] * bool(_WAITS.match(name))
        on_gpu = [each for each in on_gpu if each[0] in calls]
        waits += [Wait(*calls[call]) for call, _, name in on_gpu if name.endswith("-> Pageable)")]
        return [Kernel(calls[call][0], *span, name) for call, span, name in on_gpu], sorted(waits)
