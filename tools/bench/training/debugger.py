"""A trace of all copies beside torch's profiler: the bytes that it finds, its split of a step, and what it costs."""

import resource
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import median
from typing import Any, cast

import torch
import transformers

import phi
from phi.core.support.grouping import grouped
from phi.debug.step.report import Step
from phi.debug.trace import Trace
from phi.testing.timer.timing import Work
from tools.bench.ops.strided import EAGER
from tools.bench.results import Fact, Race
from tools.bench.settings import Settings
from tools.bench.training.measures import GIB, free_memory, in_a_row
from tools.bench.training.profiled import copied_and_reported, split_of
from tools.bench.training.ways import PHI, TINY, Job, Way, build, is_small

_WARM_UP, _STEPS, _STEPS_IN_A_ROUND = 5, 10, 30
_TRACE = partial(phi.trace, torch_copies="all")


def language_step(job: Job, device: torch.device, way: str = EAGER) -> Work:
    return Way(way, job, build(job, device)).step


def resnet_step(batch: int, side: int, device: torch.device) -> Work:
    """ResNet-50 under autocast."""
    with device:
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig.from_dict({"num_labels": 1000}))
        images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(images, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def steps_for(settings: Settings) -> dict[str, Callable[[], Work]]:
    device = settings.device
    if is_small(settings):
        return {str(TINY): partial(language_step, TINY, device)}
    if device.type == "cpu":
        job = Job("SmolLM2-135M", 1, 256, dtype=torch.float32)
        return {str(job): partial(language_step, job, device)}
    jobs = Job("Llama-1B", 4, 2048), Job("Qwen3-0.6B", 4, 2048), Job("Qwen3-0.6B", 1, 512)
    return {str(job): partial(language_step, job, device) for job in jobs} | {
        f"{jobs[0]}, patched": partial(language_step, jobs[0], device, PHI),
        "ResNet-50 under autocast, 256 images": partial(resnet_step, 256, 224, device),
    }


def suite(settings: Settings) -> Iterator[Race | Fact]:
    races: list[Race] = []
    for title, make in steps_for(settings).items():
        free_memory()
        races += races_of(title, make(), settings.device, max(settings.rounds // 6, 2))
    yield from (race for rows in grouped(races, lambda race: race.table).values() for race in rows)
    yield _growth(
        language_step(TINY, settings.device), _STEPS if is_small(settings) else _STEPS_IN_A_ROUND * settings.rounds
    )


def races_of(title: str, step: Work, device: torch.device, rounds: int) -> Iterator[Race]:
    def traced(steps: int) -> Trace:
        with _TRACE() as trace:
            for _ in range(steps):
                step()
        return trace

    for _ in range(_WARM_UP):
        step()
    copied, reported = copied_and_reported(step, traced(1).torch_copies)
    yield Race.of(title, "A step's copies", {"in the profiler": copied / GIB, "in the trace": reported / GIB}, "GiB")

    once, theirs, ours, times = in_a_row(device, 1), [], [], []
    for _ in range(rounds):
        step()  # a profile and a summary leave the allocator and the caches in another state
        theirs.append(_with_the_whole(split_of(step, device)))
        step()
        ours.append(_with_the_whole(cast(Step, traced(1).summary().step).parts))
        plain, short, long = in_a_row(device, _STEPS)(step), once(lambda: traced(1)), once(lambda: traced(_STEPS))
        times.append((plain, long / _STEPS, short))
    for part in (part for part, time in theirs[0].items() if time):
        figures = median(each[part] for each in theirs), median(each[part] for each in ours)
        named = dict(zip(("in the profiler", "in the trace"), figures, strict=True))
        yield Race.of(f"{title}: {part}", "A step's parts", named, "ms")
    names = "no trace", f"in a trace of {_STEPS} steps", "a whole trace of one"
    yield Race.of(title, "A traced step", dict(zip(names, map(median, zip(*times, strict=True)), strict=True)), "ms")


def _with_the_whole(parts: Mapping[Any, float]) -> dict[str, float]:
    return {"the whole": sum(parts.values()), **parts}


def _growth(step: Work, steps: int) -> Fact:
    """Each half has more copies than the trace keeps."""
    free_memory()
    resident = []
    with _TRACE(max_events=10 * steps):
        for _ in range(2):
            for _ in range(steps // 2):
                step()
            with open("/proc/self/statm") as pages:
                resident.append(int(pages.read().split()[1]) * resource.getpagesize())
    name = f"The process's growth over the second half of {steps:,} traced steps of a tiny model"
    return Fact(name=name, value=f"{(resident[1] - resident[0]) / (1 << 20):.1f} MiB")
