"""The races of a whole step, and those of the head with its loss."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

import phi
from phi.core.support.grouping import grouped
from phi.testing.timer.timing import Work, race
from tools.bench.ops.layers import LIGER, VOCABULARY, has_liger
from tools.bench.ops.strided import COMPILED, EAGER
from tools.bench.results import Fact, Race
from tools.bench.settings import Settings
from tools.bench.training.first_step import first_steps
from tools.bench.training.measures import GIB, extra_bytes, free_memory, gpu_split, in_a_row
from tools.bench.training.ways import PHI, TINY, Job, Way, build, is_small

Tensor = torch.Tensor
_JOBS = (
    Job("Llama-1B", 4, 2048),
    Job("Qwen3-0.6B", 4, 2048),
    Job("Llama-1B", 4, 2048, lora=True),
    Job("Qwen3-0.6B", 4, 2048, has_mask_logic=False),
    Job("Llama-1B", 1, 512),
    Job("Qwen3-0.6B", 1, 512),
    Job("Llama-1B", 1, 512, in_a_graph=True),
    Job("Qwen3-0.6B", 1, 512, in_a_graph=True),
)
_PROFILED = 3  # the first ones


def gpu_suite(settings: Settings) -> Iterator[Race | Fact]:
    jobs = (TINY,) if is_small(settings) else _JOBS
    names = [EAGER, COMPILED, *[LIGER] * has_liger(), PHI]
    found = [each for job in jobs for each in _races(job, [COMPILED, PHI] if job.in_a_graph else names, settings)]
    # After all timings, since the profiler may leave later launches slower.
    found += [each for job in jobs[:_PROFILED] for each in _splits(job, names, settings.device)]
    yield from _by_table(found)
    free_memory()
    yield from first_steps(jobs[0], names)


def cpu_suite(settings: Settings) -> Iterator[Race]:
    job = TINY if is_small(settings) else Job("SmolLM2-135M", 1, 1024)
    jobs = job, job._replace(dtype=torch.float32)
    yield from _by_table([each for job in jobs for each in _races(job, [EAGER, PHI], settings)])


def _by_table(races: list[Race]) -> list[Race]:
    return [race for rows in grouped(races, lambda race: race.table).values() for race in rows]


def _ways(job: Job, names: list[str], device: torch.device) -> dict[str, Way]:
    free_memory()
    torch.compiler.reset()
    return {name: Way(name, job, build(job, device)) for name in names}


def _races(job: Job, names: list[str], settings: Settings) -> Iterator[Race]:
    device, ways = settings.device, _ways(job, names, settings.device)
    steps: dict[str, Work] = {name: way.captured() if job.in_a_graph else way.step for name, way in ways.items()}
    timings = race(steps, in_a_row(device, 3 if device.type == "cuda" else 1), max(settings.rounds // 5, 2))
    table = "A captured training step" if job.in_a_graph else "A training step"
    yield Race(title=str(job), table=table, timings=timings, unit="ms")
    if not job.in_a_graph:
        peaks = {name: (extra_bytes(way.step, device) + way.resident_bytes) / GIB for name, way in ways.items()}
        yield Race.of(str(job), "Its peak memory", peaks, "GiB")


def _splits(job: Job, names: list[str], device: torch.device) -> Iterator[Race]:
    splits = {name: gpu_split(way.step) for name, way in _ways(job, names, device).items()}
    for at, table in enumerate(("Its GPU time in matrix products and attention", "The rest of its GPU time")):
        yield Race.of(str(job), table, {name: split[at] for name, split in splits.items()}, "ms")


def _unchunked(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(x, weight).float(), labels)


def linear_loss_suite(settings: Settings) -> Iterator[Race | Fact]:
    tokens, features, classes = (64, 64, 512) if is_small(settings) else (8192, 2048, VOCABULARY)
    new = partial(torch.randn, dtype=torch.bfloat16, device=settings.device)
    weight = (0.02 * new(classes, features)).requires_grad_()

    def both_ways(loss: Callable[..., Tensor], tokens: int) -> Work:
        x, labels = new(tokens, features, requires_grad=True), torch.randint(classes, (tokens,), device=weight.device)
        return lambda: torch.autograd.grad(loss(x, weight, labels), (x, weight))[0][0, 0]

    losses: dict[str, Callable[..., Tensor]] = {EAGER: _unchunked, COMPILED: torch.compile(_unchunked, dynamic=False)}
    if has_liger():
        losses[LIGER] = importlib.import_module("liger_kernel.transformers.functional").liger_fused_linear_cross_entropy
    losses[PHI] = phi.nn.linear_cross_entropy
    works = {name: both_ways(loss, tokens) for name, loss in losses.items()}
    title = f"{tokens:,} x {features:,} x {classes:,}"
    timings = race(works, in_a_row(settings.device, 5), max(settings.rounds // 2, 2))
    yield Race(title=title, table="A head and its loss, forward and backward", timings=timings, unit="ms")
    extra = {name: extra_bytes(work, settings.device) / GIB for name, work in works.items()}
    yield Race.of(title, "Their extra memory, gradients included", extra, "GiB")
    growth = extra_bytes(both_ways(losses[PHI], 10 * tokens), settings.device) / GIB - extra[PHI]
    value = f"{growth:.3f} GiB more, where the input's gradient grows by {9 * tokens * features * 2 / GIB:.3f} GiB"
    yield Fact(name="`linear_cross_entropy` on ten times the tokens", value=value)
