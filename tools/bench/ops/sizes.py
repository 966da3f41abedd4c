"""Ops from 2^16 to 2^24 elements, where the cost of a launch and the size of the cache decide."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

import phi
from phi.testing.timer.timing import Work, copy_of, device_clock, host_clock, race
from tools.bench.cpu_races import cpu_race, size_label
from tools.bench.ops.dropout import Tensors, torch_chain
from tools.bench.ops.strided import gradients
from tools.bench.optim.adamw_steps import LR, fused_step, new_state, phi_step
from tools.bench.results import Race
from tools.bench.settings import Settings

SIZES = tuple(1 << power for power in range(16, 25, 2))
_CALLS = 20


class Row(NamedTuple):
    name: str
    theirs: Work
    ours: Work
    bytes_moved: int


def gpu_suite(settings: Settings) -> Iterator[Race]:
    rows = list(_rows(settings, torch.bfloat16))
    for row in rows:
        timings = race({"torch": row.theirs, "phi": row.ours}, _throughput, settings.rounds)
        yield Race(title=row.name, timings=timings, table="Mid sizes: wall time of calls in a row")
    for row in rows:
        contestants = {"plain copy": copy_of(row.bytes_moved, settings.device), "torch": row.theirs, "phi": row.ours}
        timings = race(contestants, device_clock(), max(settings.rounds // 3, 2))
        yield Race(title=row.name, timings=timings, table="Mid sizes: GPU time")


def cpu_suite(settings: Settings) -> Iterator[Race]:
    for row in _rows(settings, torch.float32):
        timings = cpu_race({"torch": row.theirs, "phi": row.ours}, row.bytes_moved, max(settings.rounds // 2, 2))
        yield Race(title=row.name, timings=timings, table="Mid sizes")


def _throughput(work: Work) -> float:
    """The host's time or the GPU's, whichever is longer."""

    def calls() -> None:
        for _ in range(_CALLS):
            work()
        torch.cuda.synchronize()

    return host_clock(1)(calls) / _CALLS


def _rows(settings: Settings, dtype: torch.dtype) -> Iterator[Row]:
    sizes = sorted({min(elements, settings.elements) for elements in SIZES})
    by_size = [_rows_of(elements, dtype, settings.device) for elements in sizes]
    for of_one_op in zip(*by_size, strict=True):
        yield from of_one_op


def _rows_of(elements: int, dtype: torch.dtype, device: torch.device) -> Iterator[Row]:
    size, side = size_label(elements), math.isqrt(elements)
    state = new_state(elements, device) | {"learning_rate": LR}
    yield Row(f"`adamw_`, {size}", fused_step(state), phi_step(state), 28 * elements)

    tensors = Tensors(elements, side, dtype, device)
    x, d, row, run = tensors.x, tensors.dout, tensors.bias, phi.run
    yield Row(f"`x + d`, {size}", partial(torch.add, x, d), partial(run, "add", x, d), 3 * x.nbytes)
    yield Row(f"`x + d.T`, {size}", partial(torch.add, x, d.T), partial(run, "add", x, d.T), 3 * x.nbytes)
    ours = partial(run, "multiply_grad", x, row, d)
    yield Row(f"`multiply_grad`, `y` a row, {size}", partial(gradients, x, row, d), ours, 3 * x.nbytes)
    yield Row(f"`sum`, {size}", x.sum, partial(run, "sum", x), x.nbytes)
    yield Row(f"`sum` over rows, {size}", partial(x.sum, 0), partial(run, "sum", x, axis=0), x.nbytes)
    yield Row(f"dropout, {size}", tensors.forward(torch_chain), tensors.forward_with_mask(), 2 * x.nbytes + x.numel())
