"""The strided ops against eager and compiled torch.

The copy reads each full-size operand once, and writes each full-size result.
"""

import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch

import phi
from phi.testing.timer.timing import Work, copy_of, device_clock, host_clock, race
from tools.bench.cpu_races import cpu_race, thread_counts, under_each_set
from tools.bench.ops.random_layouts import COUNT, random_layouts
from tools.bench.results import Fact, Race
from tools.bench.settings import Settings

EAGER, COMPILED = "torch eager", "torch.compile"
SMALL_ADD = 1024


def gpu_suite(settings: Settings) -> Iterator[Race | Fact]:
    side = math.isqrt(settings.elements // 2)
    for dtype in (torch.bfloat16, torch.float32):
        yield from _against_a_copy(settings, side, dtype)
    yield _host_time(settings)
    yield from _random_layouts(settings)
    yield _extra_memory(settings, side)


def cpu_suite(settings: Settings) -> Iterator[Race]:
    side = math.isqrt(settings.elements // 2)
    x, d, row = torch.randn(side, side), torch.randn(side, side), torch.randn(side)
    rows: dict[str, tuple[Work, Work]] = {
        "`x + d.T`": (partial(torch.add, x, d.T), partial(phi.run, "add", x, d.T)),
        "`multiply_grad`, `y` a row": (partial(gradients, x, row, d), partial(phi.run, "multiply_grad", x, row, d)),
        "`x + d`": (partial(torch.add, x, d), partial(phi.run, "add", x, d)),
        "`x += d.T`": (partial(x.add_, d.T), partial(phi.run, "add_", x, d.T)),
        "`x += d`": (partial(x.add_, d), partial(phi.run, "add_", x, d)),
    }
    for name, (theirs, ours) in rows.items():
        for threads in thread_counts():
            timings = cpu_race({EAGER: theirs, **under_each_set(ours)}, x.numel(), settings.rounds)
            yield Race(title=f"{name}, {threads}", timings=timings, table=f"Views of {side} x {side} float32")


def gradients(x: torch.Tensor, y: torch.Tensor, dout: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What autograd runs for `x * y`."""
    return dout * y, (dout * x).sum_to_size(y.shape)


def _against_a_copy(settings: Settings, side: int, dtype: torch.dtype) -> Iterator[Race]:
    new = partial(torch.randn, dtype=dtype, device=settings.device)
    x, d, row, column = new(side, side), new(side, side), new(side), new(side, 1)
    image = max(side // 128, 1)
    nchw = new(max(side * side // (256 * image * image), 1), 256, image, image)
    nhwc = torch.randn_like(nchw, memory_format=torch.channels_last)

    def one(title: str, op: str, peer: Callable[..., object], passes: int, *tensors: torch.Tensor) -> Race:
        torch.compiler.reset()
        compiled = torch.compile(lambda *given: peer(*given), dynamic=False)
        contestants: dict[str, Work] = {
            "plain copy": copy_of(passes * tensors[0].nbytes, settings.device),
            "phi": partial(phi.run, op, *tensors),
            EAGER: partial(peer, *tensors),
            COMPILED: partial(compiled, *tensors),
        }
        timings = race(contestants, device_clock(), settings.rounds)
        return Race(title=title, timings=timings, table=f"Views of {side} x {side} {str(dtype).removeprefix('torch.')}")

    yield one("`x + d.T`", "add", torch.add, 3, x, d.T)
    yield one("`contiguous(d.T)`", "contiguous", torch.Tensor.contiguous, 2, d.T)
    yield one("`x + d`", "add", torch.add, 3, x, d)
    yield one("`x + row`", "add", torch.add, 2, x, row)
    yield one(f"NCHW + NHWC, {tuple(nchw.shape)}", "add", torch.add, 3, nchw, nhwc)
    for y_name, y in (("row", row), ("column", column)):
        for dout_name, dout in (("dense", d), ("transposed", d.T)):
            yield one(f"`multiply_grad`, `y` a {y_name}, `dout` {dout_name}", "multiply_grad", gradients, 3, x, y, dout)


def _host_time(settings: Settings) -> Race:
    x, y = torch.randn(2, SMALL_ADD, device=settings.device).unbind()
    left, right = x.view(32, -1), y.view(-1, 32).T
    contestants = {
        "`torch.add`": lambda: torch.add(x, y),
        "phi": lambda: phi.run("add", x, y),
        "phi, `y` transposed": lambda: phi.run("add", left, right),
        "phi, `y` a number": lambda: phi.run("add", x, 2.0),
    }
    timings = race(contestants, host_clock(), 5 * settings.rounds)
    return Race(title=f"Host time of one `add` call, {SMALL_ADD:,} float32 elements", timings=timings)


def _random_layouts(settings: Settings) -> Iterator[Fact]:
    at_least, speeds = settings.elements // 8, {}
    for seed in range(COUNT):
        op, x, y = layouts = random_layouts(seed, at_least, settings.device)
        contestants = {EAGER: partial(getattr(torch, op), x, y), "phi": partial(phi.run, op, x, y)}
        theirs, ours = race(contestants, device_clock(), settings.rounds)
        speeds[f"seed {seed}: {layouts}"] = theirs.median / ours.median
    slowest = min(speeds, key=speeds.__getitem__)
    name = f"{COUNT} random layouts of {at_least:,} elements or more, speed against eager torch"
    mean = statistics.geometric_mean(speeds.values())
    yield Fact(name=name, value=f"geometric mean {mean:.2f}x; {speeds[slowest]:.2f}x to {max(speeds.values()):.2f}x")
    yield Fact(name="The slowest of them", value=slowest)


def _extra_memory(settings: Settings, side: int) -> Fact:
    new = partial(torch.randn, dtype=torch.bfloat16, device=settings.device)
    full, row, column, shares = new(side, side), new(side), new(side, 1), []
    for x, y in ((full, row), (full, column), (column, row)):
        for dout in (full, full.T):
            torch.cuda.reset_peak_memory_stats()
            outputs = phi.run("multiply_grad", x, y, dout)
            shares.append((torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / dout.nbytes)
            del outputs
    name = "Extra GPU memory of `multiply_grad` in bfloat16, the most for a row, a column or both"
    return Fact(name=name, value=f"{max(shares):.1%} of `dout`")
