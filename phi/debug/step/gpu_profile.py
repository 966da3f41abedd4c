"""The GPU's kernels, and the host's waits for them, from torch's profiler."""

import re
from contextlib import suppress
from time import perf_counter_ns, time_ns
from typing import Any, NamedTuple

import torch

from phi.core.torch_internals import PROFILER_IS_ON, profiler_state

_IN_USE = "torch's profiler was in other use"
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

    is_taken = False  # by another trace

    def __init__(self) -> None:
        self._profile: Any = None
        self.obstacle = ""
        if profiler_state[PROFILER_IS_ON] or GpuProfile.is_taken:
            self.obstacle = _IN_USE
        elif torch.profiler.ProfilerActivity.CUDA not in torch.profiler.supported_activities():
            self.obstacle = "this torch cannot profile a GPU"
        else:
            self._profile = torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True)
            self._profile.__enter__()
            # So nothing opens ranges for it, and it shows if another profile takes its place.
            GpuProfile.is_taken, profiler_state[PROFILER_IS_ON] = True, False
        self._epoch = time_ns() - perf_counter_ns()

    def stop(self) -> None:
        if self._profile is None:
            return
        profile, self._profile, self.obstacle, GpuProfile.is_taken = self._profile, None, _IN_USE, False
        if not profiler_state[PROFILER_IS_ON]:
            with suppress(RuntimeError):  # another has come and gone
                profile.__exit__(None, None, None)
                self._profile, self.obstacle = profile, ""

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
