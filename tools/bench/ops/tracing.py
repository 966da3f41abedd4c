"""What a trace adds to the host time of a small call."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

import torch

import phi
from phi.testing.timer.timing import Work, cpu_clock, host_clock, race
from tools.bench.ops.strided import SMALL_ADD
from tools.bench.results import Race
from tools.bench.settings import Settings


def suite(settings: Settings) -> Iterator[Race]:
    x, y = torch.randn(2, SMALL_ADD, device=settings.device).unbind()
    blocks: dict[str, Callable[[], AbstractContextManager[object]]] = {
        "no trace": nullcontext,
        "in a trace": phi.trace,
        "in a trace that is full": lambda: phi.trace(max_events=0),
    }
    contestants: dict[str, Work] = {name: lambda: phi.run("add", x, y) for name in blocks}
    block_of = {contestants[name]: block for name, block in blocks.items()}
    inner = host_clock() if settings.device.type == "cuda" else cpu_clock(100)

    def clock(work: Work) -> float:
        with block_of[work]():
            return inner(work)

    title = f"Host time of one traced `add` call, {SMALL_ADD:,} float32 elements"
    yield Race(title=title, timings=race(contestants, clock, 5 * settings.rounds))
