"""The first step of a new process, with empty caches on disk and then with full ones."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

from tools.bench.results import Race
from tools.bench.training.ways import Job, Way, build


def first_steps(job: Job, names: list[str]) -> Iterator[Race]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # so that the imports are paid once
    with tempfile.TemporaryDirectory() as folder:
        for caches in ("empty", "full"):
            times = {}
            for name in names:
                with ProcessPoolExecutor(1, context) as process:
                    times[name] = 1e6 * process.submit(_seconds, job, name, os.path.join(folder, name)).result()
            yield Race.of(f"{job}, with {caches} caches", "A first step", times, "s")


def _seconds(job: Job, name: str, folder: str) -> float:
    """From a model that is on the GPU, so with `phi.patch` or `torch.compile`."""
    os.environ.update(TRITON_CACHE_DIR=folder, TORCHINDUCTOR_CACHE_DIR=folder)
    model = build(job, torch.device("cuda"))
    torch.cuda.synchronize()
    start = time.perf_counter()
    Way(name, job, model).step().item()
    return time.perf_counter() - start
