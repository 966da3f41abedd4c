"""The memory limit: the speed of a plain copy."""

from functools import cache
from time import perf_counter_ns as now

import torch

from phi.patching.proving.watch import apart
from phi.patching.swap import Refusal

_NBYTES = {"cpu": 64 << 20, "cuda": 256 << 20}  # past the caches


@cache
def bytes_per_second(device: torch.device) -> float | None:
    """Those read and those written. None if there is no room to try."""
    try:
        return apart(_measured, device)  # where no other trace sees it
    except Refusal:
        return None


def _measured(device: torch.device) -> float:
    source, target = torch.ones(2, _NBYTES[device.type] // 4, dtype=torch.float32, device=device)
    copies, times = 10 if device.type == "cuda" else 1, []
    for _ in range(4):
        target[0].item()
        start = now()
        for _ in range(copies):
            target.copy_(source)
        target[0].item()
        times.append(now() - start)
    return 2e9 * copies * _NBYTES[device.type] / min(times)
