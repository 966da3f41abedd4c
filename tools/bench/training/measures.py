"""A step's time, where its GPU time goes, and its peak memory."""

import gc
import itertools
import math
import re
from collections.abc import Iterable

import torch
from torch.profiler import ProfilerActivity, profile

from phi.testing.timer.timing import Clock, PreparedWork, Work, step_clock

_PRODUCTS_AND_ATTENTION = re.compile(r"(?!triton_).*(nvjet|gemm|gemv|cutlass|cublas|splitK|cudnn|flash|fmha)", re.I)
_STEPS = 3
GIB = 1 << 30


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def in_a_row(device: torch.device, calls: int) -> Clock:
    """Of calls in a row, as in a training loop: from an idle device until it is idle again."""
    clock = step_clock(device, 1)
    return lambda work: clock(PreparedWork(lambda: [work() for _ in range(calls)], restore=lambda: None)) / calls


def gpu_split(step: Work) -> tuple[float, float]:
    """Microseconds in matrix products and attention, and outside them. Where kernels overlap, time counts once."""
    for _ in range(_STEPS):
        step()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(_STEPS):
            step()
        torch.cuda.synchronize()
    events = [each for each in profiler.events() if each.device_type.name == "CUDA" and not each.is_user_annotation]
    spans = [(each.time_range.start, each.time_range.end, each.name) for each in events]
    heavy = covered(each[:2] for each in spans if _PRODUCTS_AND_ATTENTION.match(each[2]))
    return heavy / _STEPS, (covered(each[:2] for each in spans) - heavy) / _STEPS


def covered(spans: Iterable[tuple[float, float]]) -> float:
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(end, reached)
    return total


def extra_bytes(work: Work, device: torch.device) -> int:
    """The most that torch's allocator has handed out during the work, beyond what it had before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    changes = sorted((each.start_ns(), each.nbytes()) for each in profiler.profiler.kineto_results.events())
    return max(itertools.accumulate((size for _, size in changes), initial=0))
