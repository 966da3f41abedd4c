"""Time contestants in turns, so that drifting clocks and noisy neighbours hit them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from pydantic import BaseModel

from phi.core.flags import flags
from phi.core.torch_internals import keep_gpu_busy

Work = Callable[[], object]
Clock = Callable[[Work], float]

_WARM_UP_CALLS = 3
_QUEUEING_CYCLES = 6_000_000  # about 3 ms
_MOST_QUEUEING_CYCLES = 16 * _QUEUEING_CYCLES  # work that waits for the GPU is never all queued


class Timing(BaseModel):
    """Microseconds per call: the median of the samples, and their 10th and 90th percentiles."""

    name: str
    median: float
    low: float
    high: float


@dataclass(frozen=True)
class PreparedWork:
    """Work that needs phi's flags set, or its data restored before each call. Neither is timed."""

    work: Work
    flags: Mapping[str, object] = field(default_factory=dict)
    restore: Work | None = None

    def __call__(self) -> object:
        return self.work()


def copy_of(bytes_moved: int, device: torch.device) -> Work:
    source = torch.randn(bytes_moved // 8, device=device)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def device_clock(calls: int = 5) -> Clock:
    """Microseconds per call on the GPU itself."""

    def measure(work: Work, cycles: int = _QUEUEING_CYCLES) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        keep_gpu_busy(cycles)  # while the calls are queued, so that nobody's host time is counted
        work()
        start.record()
        for _ in range(calls):
            work()
        end.record()
        began_early = start.query()
        end.synchronize()
        if began_early and cycles < _MOST_QUEUEING_CYCLES:
            return measure(work, 4 * cycles)
        return float(start.elapsed_time(end)) * 1e3 / calls

    return measure


def host_clock(calls: int = 100) -> Clock:
    """Microseconds per call until it returns. A sample is too short to fill the GPU's launch queue."""

    def measure(work: Work) -> float:
        torch.cuda.synchronize()
        return _wall_time(work, calls)

    return measure


def cpu_clock(calls: int) -> Clock:
    """Microseconds per call, after one that plans it, wakes the threads and fills the cache."""

    def measure(given: Work) -> float:
        given = given if isinstance(given, PreparedWork) else PreparedWork(given)
        work, restore = given.work, given.restore
        with flags(given.flags):
            work()
            if restore is None:
                return _wall_time(work, calls)
            total = 0.0
            for _ in range(calls):
                restore()
                total += _wall_time(work, 1)
            return total / calls

    return measure


def step_clock(device: torch.device, calls: int) -> Clock:
    """Microseconds from a call until its device is done. Each call starts on an idle one, after its `restore`."""
    wait: Work = torch.cuda.synchronize if device.type == "cuda" else lambda: None

    def measure(work: Work) -> float:
        assert isinstance(work, PreparedWork)
        assert work.restore is not None
        samples = []
        for _ in range(calls):
            work.restore()
            wait()
            samples.append(_wall_time(lambda: (work(), wait()), 1))
        return statistics.median(samples)

    return measure


def _wall_time(work: Work, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) * 1e6 / calls


def race(contestants: Mapping[str, Work], clock: Clock, rounds: int) -> list[Timing]:
    names = list(contestants)
    for name in names:
        for _ in range(_WARM_UP_CALLS):
            contestants[name]()
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)  # nobody always goes first
        for name in names[first:] + names[:first]:
            samples[name].append(clock(contestants[name]))
    return [_summary(name, values) for name, values in samples.items()]


def _summary(name: str, samples: list[float]) -> Timing:
    low, *_, high = statistics.quantiles(samples, n=10, method="inclusive")
    return Timing(name=name, median=round(statistics.median(samples), 2), low=round(low, 2), high=round(high, 2))
