"""Whole steps of patched models with small state, without clipping: in backward, offloaded, and a large one."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

import phi
from phi.testing.timer.timing import Timing, race
from tools.bench.optim.small_state import COMPACT, state_bytes
from tools.bench.results import Race
from tools.bench.settings import Settings, is_installed
from tools.bench.training.measures import GIB, extra_bytes, free_memory, in_a_row
from tools.bench.training.ways import TINY, Job, build, is_small


class Training:
    def __init__(self, job: Job, device: torch.device, make: Callable[..., Any], in_backward: bool = False) -> None:
        self.model, self._in_backward = build(job, device), in_backward
        self.ids = torch.randint(self.model.config.vocab_size, (job.batch, job.tokens), device=device)
        phi.patch(self.model)
        self.optimizer = make(self.model.parameters(), lr=1e-5)

    def __call__(self) -> None:
        loss = self.model(input_ids=self.ids, labels=self.ids).loss
        if self._in_backward:
            with self.optimizer.in_backward():
                loss.backward()
        else:
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


def suite(settings: Settings) -> Iterator[Race]:
    jobs = Job("Qwen3-0.6B", 4, 2048), Job("Llama-8B", 1, 2048)
    job, large = (TINY, TINY) if is_small(settings) else jobs
    yield from _large(large, settings)
    yield from _in_backward(job, settings)
    if is_installed("torchao"):
        table = "A step with offloaded state"
        yield _offloaded(table, f"{job}, 8-bit state", job, COMPACT, settings)
        yield _offloaded(table, f"{job}, float32 state", job, {"master_weights": True}, settings)
        yield _offloaded("The same with float32 params", str(job), job._replace(dtype=torch.float32), {}, settings)


def _timed(ways: Mapping[str, Training], settings: Settings, calls: int = 3) -> list[Timing]:
    return race(ways, in_a_row(settings.device, calls), max(settings.rounds // 5, 2))


def _in_backward(job: Job, settings: Settings) -> Iterator[Race]:
    free_memory()
    make = partial(phi.optim.AdamW, **COMPACT)
    ways = {
        "`step()`": Training(job, settings.device, make),
        "phi, `in_backward`": Training(job, settings.device, make, True),
    }
    yield Race(title=str(job), table="A step with small state", timings=_timed(ways, settings), unit="ms")
    params = list(ways["`step()`"].model.parameters())
    count, peaks = sum(param.numel() for param in params), {}
    for name, way in ways.items():
        way.ids = way.ids[:1, :2]  # so that activations count for nothing
        way()
        peaks[name] = (
            sum(x.nbytes for x in params) + state_bytes(way.optimizer) + extra_bytes(way, settings.device)
        ) / count
    yield Race.of(job.model, "The peak of params, grads and state, for each parameter", peaks, "bytes")


def _offloaded(table: str, title: str, job: Job, options: Mapping[str, Any], settings: Settings) -> Race:
    """torchao's moments have the params' dtype."""
    free_memory()
    theirs = importlib.import_module("torchao.optim").CPUOffloadOptimizer
    ours = partial(phi.optim.AdamW, offload=True, **options)
    makers = {"torchao": (theirs, False), "phi": (ours, False), "phi, `in_backward`": (ours, True)}
    ways = {name: Training(job, settings.device, *maker) for name, maker in makers.items()}
    return Race(title=title, table=table, timings=_timed(ways, settings, 1), unit="ms")


def _large(job: Job, settings: Settings) -> Iterator[Race]:
    free_memory()
    torch.cuda.reset_peak_memory_stats()
    way = Training(job, settings.device, partial(phi.optim.AdamW, **COMPACT), in_backward=True)
    way.model.gradient_checkpointing_enable({"use_reentrant": False})
    (timing,) = _timed({"phi": way}, settings, 1)
    yield Race(title=str(job), table="A step of a large model", timings=[timing], unit="ms")
    peaks = {"phi": torch.cuda.max_memory_reserved() / GIB}
    yield Race.of(str(job), "The peak of a large model, from its making on", peaks, "GiB")
