"""Check kernels in other processes: side by side, and so that a crash is a finding."""

import atexit
import gc
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from enum import StrEnum
from functools import cache
from typing import NamedTuple

import torch

from phi.cli.loading import load_all
from phi.cli.names import function_for
from phi.core.errors import InvalidArgumentError
from phi.core.place import Backend, Place
from phi.registry.define.kernel import Kernel
from phi.registry.define.table import list_kernels
from phi.testing.calls.targets import places_for
from phi.testing.checker.agenda.in_torch import in_torch
from phi.testing.checker.agenda.of_an_op import Agenda, Given
from phi.testing.checker.checking import isolated
from phi.testing.checker.report import Failure, Report
from phi.testing.checker.settings import Settings
from phi.testing.checker.trial import gpu_is_lost

_MOST_JOBS, _MOST_THREADS = 8, 4


class Options(NamedTuple):
    imports: Sequence[str]
    reference: str | None
    arguments: str | None
    op: str  # which those two are for
    settings: Settings

    def given_for(self, op: str) -> Given:
        return Given(
            function_for(op, "reference", self.reference if op == self.op else None, self.imports),
            function_for(op, "arguments", self.arguments if op == self.op else None, self.imports),
        )


class Part(StrEnum):
    NAMED = "named"
    BEHIND = "behind"  # a gradient kernel that is checked for the sake of a named one
    IN_TORCH = "in torch"  # the op as a whole, which takes seconds to import Dynamo


class Task(NamedTuple):
    kernel: Kernel
    part: Part


def default_jobs() -> int:
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, _MOST_JOBS)


def reports_of(tasks: Sequence[Task], options: Options, jobs: int) -> Iterator[dict[Task, Report]]:
    """A batch at a time, as they finish. One op's kernels of a backend share their binaries, and so a process."""
    batches: dict[tuple[str, bool, bool], list[Task]] = {}
    for task in tasks:
        kernel, is_in_torch = task.kernel, task.part is Part.IN_TORCH
        if places_for(kernel):
            batches.setdefault((kernel.op, kernel.backend is Backend.GPU, is_in_torch), []).append(task)
        else:
            yield {task: Agenda(options.settings, options.given_for).report(kernel)}
    waiting = sorted(batches.values(), key=lambda batch: -len(batch[0].kernel.schema.argument_names))  # slowest first
    while waiting:
        with _pool(options, min(jobs, len(waiting))) as pool:
            futures = {_submit(pool, batch, options): batch for batch in waiting}
            for future in as_completed(futures):
                if not isinstance(future.exception(), BrokenProcessPool):
                    waiting.remove(futures[future])
                    yield dict(zip(futures[future], future.result(), strict=True))
        # A pool does not say which of its processes ended, but it starts on its batches in order.
        suspects, waiting = waiting[:jobs], waiting[jobs:]
        yield from _one_by_one([task for batch in suspects for task in batch], options)


def _one_by_one(tasks: list[Task], options: Options) -> Iterator[dict[Task, Report]]:
    while tasks:
        with _pool(options, 1) as pool:
            if pool.submit(bool).exception():  # no kernel is to blame
                raise InvalidArgumentError(
                    "a process for the checks failed as it started, with the error above; "
                    "each one imports your files again"
                )
            while tasks:
                task = tasks.pop(0)
                try:
                    (report,) = _submit(pool, [task], options).result()
                except BrokenProcessPool:
                    report = None
                yield {task: _crashed(task.kernel) if report is None else report}
                if report is None or not report.ok:  # it may have damaged the process
                    break


def _crashed(kernel: Kernel) -> Report:
    message = "it, or its reference, ended the process, as an access far out of bounds does"
    return Report(kernel=kernel.name, failures=[Failure(kernel=kernel.name, kind="crashes", message=message)])


@contextmanager
def _pool(options: Options, jobs: int) -> Iterator[ProcessPoolExecutor]:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # idle threads would spin on the other processes' cores
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start, (options.imports,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _submit(pool: ProcessPoolExecutor, tasks: list[Task], options: Options) -> "Future[list[Report]]":
    return pool.submit(_check, tasks[0].kernel.op, [(_identity(kernel), part) for kernel, part in tasks], options)


def _identity(kernel: Kernel) -> str:
    return f"{kernel!r} {kernel.priority}"


def _start(imports: Sequence[str]) -> None:
    os.dup2(2, 1)
    torch.set_num_threads(min(torch.get_num_threads(), _MOST_THREADS))
    load_all(imports)
    gc.freeze()  # generating code makes many objects, and each full collection would walk torch's too
    atexit.register(gc.unfreeze)  # or Triton's bindings print a page of leaks


def _check(op: str, wanted: list[tuple[str, Part]], options: Options) -> list[Report]:
    kernels = {_identity(each): each for each in list_kernels(op)}
    agenda, reports = Agenda(options.settings, cache(options.given_for)), []
    for identity, part in wanted:
        if torch.cuda.is_initialized() and gpu_is_lost(Place("gpu")):
            os._exit(1)  # an earlier kernel's fault must not be blamed on this one
        kernel = kernels[identity]
        with isolated():
            if part is not Part.IN_TORCH:
                reports.append(agenda.report(kernel, part is Part.NAMED))
            else:  # once for the op
                found = None if any(each.cases for each in reports) else in_torch(agenda, kernel)
                reports.append(Report(kernel=kernel.name) if found is None else found)
    return reports
