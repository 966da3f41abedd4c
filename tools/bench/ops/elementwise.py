"""Ops made with `@phi.elementwise`, against the same formulas in eager and compiled torch."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

import phi
from phi import functor as fn
from phi.testing.timer.timing import Work, copy_of, device_clock, race
from tools.bench.cpu_races import cpu_race
from tools.bench.ops.strided import COMPILED, EAGER
from tools.bench.results import Race
from tools.bench.settings import Settings


def swish(x: fn.Value, *, beta: float = 1.0) -> fn.Value:
    return x / (1 + fn.exp(-beta * x))


def swiglu(x: fn.Value, gate: fn.Value) -> fn.Value:
    return x * swish(gate)


def torch_swish(x: torch.Tensor, beta: float = 1.0) -> torch.Tensor:
    return x / (1 + torch.exp(-beta * x))


def torch_swiglu(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return x * torch_swish(gate)


def _rows(settings: Settings) -> Iterator[tuple[str, str, dict[str, Work], Callable[..., object], list[torch.Tensor]]]:
    side = math.isqrt(settings.elements // 2)
    x, gate = torch.randn(2, side, side, device=settings.device)
    one, two = phi.elementwise(swish), phi.elementwise(swiglu)
    calls: dict[str, tuple[Callable[..., object], Callable[..., object], list[torch.Tensor]]] = {
        "`swish(x)`": (one, torch_swish, [x]),
        "`swish(x.T)`": (one, torch_swish, [x.T]),
        "`swiglu(x, gate)`": (two, torch_swiglu, [x, gate]),
        "`swiglu(x, gate.T)`": (two, torch_swiglu, [x, gate.T]),
    }
    for title, (ours, theirs, tensors) in calls.items():
        copy = copy_of((len(tensors) + 1) * x.nbytes, settings.device)
        contestants: dict[str, Work] = {
            "plain copy": copy,
            "phi": partial(ours, *tensors),
            EAGER: partial(theirs, *tensors),
        }
        yield f"`@phi.elementwise`, {side} x {side} float32", title, contestants, theirs, tensors


def gpu_suite(settings: Settings) -> Iterator[Race]:
    for table, title, contestants, theirs, tensors in _rows(settings):
        torch.compiler.reset()
        contestants[COMPILED] = partial(torch.compile(theirs, dynamic=False), *tensors)
        yield Race(title=title, timings=race(contestants, device_clock(), settings.rounds), table=table)


def cpu_suite(settings: Settings) -> Iterator[Race]:
    for table, title, contestants, _, tensors in _rows(settings):
        yield Race(title=title, timings=cpu_race(contestants, tensors[0].numel(), settings.rounds), table=table)
