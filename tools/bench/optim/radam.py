"""`radam_` against `torch.optim.RAdam(foreach=True)`, both past the steps that are not rectified."""

from collections.abc import Iterator

import torch

import phi
from phi.testing.timer.timing import Work, copy_of, device_clock, race
from tools.bench.cpu_races import cpu_race, size_label, thread_counts, under_each_set
from tools.bench.results import Race
from tools.bench.settings import Settings

LR = 1e-3
BYTES_PER_ELEMENT = 28
STEPS_TAKEN = 10
PEER = "torch `RAdam(foreach=True)`"


def gpu_suite(settings: Settings) -> Iterator[Race]:
    moved = settings.elements * BYTES_PER_ELEMENT
    ours, theirs = _steps(settings)
    timings = race(
        {"plain copy": copy_of(moved, settings.device), "phi": ours, PEER: theirs}, device_clock(), settings.rounds
    )
    yield Race(title=f"`radam_`, {settings.elements:,} elements, float32", timings=timings, bytes_moved=moved)


def cpu_suite(settings: Settings) -> Iterator[Race]:
    ours, theirs = _steps(settings)
    for threads in thread_counts():
        timings = cpu_race({PEER: theirs, **under_each_set(ours)}, settings.elements, max(settings.rounds // 3, 2))
        yield Race(title=f"{size_label(settings.elements)}, float32, {threads}", timings=timings, table="`radam_`")


def _steps(settings: Settings) -> tuple[Work, Work]:
    param = torch.randn(settings.elements, device=settings.device)
    param.grad = torch.randn_like(param)
    optimizer = torch.optim.RAdam([param], LR, foreach=True)
    optimizer.step()
    theirs = optimizer.state[param]
    theirs["step"].fill_(STEPS_TAKEN)
    scalars = {"beta1_pow": 0.9**STEPS_TAKEN, "beta2_pow": 0.999**STEPS_TAKEN, "rho": 0.0}
    state = {name: torch.tensor([value], device=settings.device) for name, value in scalars.items()}
    state |= {"moment1": theirs["exp_avg"], "moment2": theirs["exp_avg_sq"]}
    return lambda: phi.run("radam_", param, param.grad, LR, **state), optimizer.step
