"""`phi check`."""

import time
from collections import Counter
from fnmatch import fnmatchcase
from typing import Annotated

import typer
from pydantic import BaseModel

from phi.cli.loading import Imports, load_all
from phi.cli.names import Reference, files_among, kernels_named
from phi.cli.output import AsJson, note, progress_bar, show
from phi.cli.workers import Options, Part, Task, default_jobs, reports_of
from phi.core.errors import InvalidArgumentError, NotFoundError
from phi.core.place import Backend
from phi.debug.text import Printable, counted
from phi.registry.define.kernel import Kernel
from phi.registry.define.source import is_built_in
from phi.testing.calls.targets import places_for
from phi.testing.checker.agenda.of_an_op import gradient_kernels
from phi.testing.checker.agenda.parts import joined
from phi.testing.checker.checking import narrowed
from phi.testing.checker.report import NEVER_COVERED, Report
from phi.testing.checker.settings import Settings

_MOST_KERNELS_IN_FULL = 12


class Outcome(Printable, BaseModel):
    ok: bool
    seconds: float
    reports: list[Report]
    ops_without_reference: list[str] = []

    def text(self) -> str:
        ran = [report for report in self.reports if report.status != "skipped"]
        in_full = len(ran) <= _MOST_KERNELS_IN_FULL
        faulty = [report for report in ran if report.failures or report.warnings]
        lines = [each.text(whole=False) + "\n" * (each in faulty) for each in (ran if in_full else faulty)]
        skipped = Counter(each.not_covered[0].removeprefix("everything: ") for each in self.reports if each not in ran)
        lines += [f"skipped {counted(count, 'kernel')}: {reason}" for reason, count in skipped.items()]
        lines += [
            f"the math of {op} was NOT checked: define {op}_reference beside its kernels, or pass --reference"
            for op in self.ops_without_reference
        ]
        if not in_full and (partly := sum(bool(report.not_covered) for report in ran)):
            lines.append(f"not all was covered for {counted(partly, 'kernel')}; `phi check OP` says what")
        lines += [f"no check covers {NEVER_COVERED}"] * bool(ran)
        totals = Counter(report.status for report in self.reports)
        counts = ", ".join(f"{totals[status]} {status}" for status in ("passed", "failed", "skipped"))
        if warned := sum(bool(report.warnings) for report in ran):
            lines.append(
                f"extreme values show a fault in {counted(warned, 'kernel')}; with --extremes that is a failure"
            )
        cases = counted(sum(report.cases for report in self.reports), "case")
        return "\n".join((*lines, f"{counts}: {cases} in {self.seconds:.0f} s" + "; nothing was checked" * (not ran)))


def command(
    ops: Annotated[list[str] | None, typer.Argument(metavar="OP", help="Ops, kernels or files. Default: all.")] = None,
    backend: Annotated[str | None, typer.Option(help="Only the kernels for cpu, or for gpu.")] = None,
    pattern: Annotated[str, typer.Option("--kernel", "-k", help="Only kernels whose names match this pattern.")] = "*",
    reference: Reference = None,
    arguments: Annotated[
        str | None,
        typer.Option(metavar="FUNCTION", help="Makes a call from dims and a dtype. Default: OP_arguments."),
    ] = None,
    rtol: Annotated[float | None, typer.Option(min=0, help="Use this tolerance for every dtype.")] = None,
    thorough: Annotated[
        bool, typer.Option("--thorough", help="Every case in every dtype for built-in kernels too.")
    ] = False,
    dtypes: Annotated[list[str] | None, typer.Option("--dtype", help="Only this dtype. May be repeated.")] = None,
    extremes: Annotated[bool, typer.Option("--extremes", help="Fail on faults that only extreme values show.")] = False,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="PART", help="Skip gradients, repeats or compile. May be repeated.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, help="Processes. Default: one for each core, up to 8.")
    ] = None,
    imports: Imports = None,
    as_json: AsJson = False,
) -> None:
    """Check kernels on generated calls, with no tests to write.

    On tails, empties, views, offsets and broadcasts it finds wrong values and gradients, writes to inputs or out of
    bounds, outputs left unwritten, and crashes. It exits with 1 if a kernel fails, or if none could run. Without a GPU,
    FLAGS_emulate_gpu=1 runs Triton kernels in its interpreter.

    A FUNCTION is a name in your file, FILE.py:NAME, or a dotted name such as torch.tanh. By default it is the file's
    OP_reference or OP_arguments, where OP is the op's name. Without a reference, a kernel with wrong math can pass.

    \b
      phi check --backend cpu
      phi check adamw
      phi check my_kernels.py --reference torch.tanh
    """
    wanted = (Backend(backend), Backend.ALL_BACKEND) if backend else tuple(Backend)
    files = files_among(imports, *ops or ())
    load_all(imports)
    of_files = {file: kernels_named(file) for file in files_among(None, *ops or ())}  # they may define the other names
    named = dict.fromkeys(kernel for op in ops or ["*"] for kernel in of_files.get(op) or kernels_named(op))
    kernels = [each for each in named if each.backend in wanted and fnmatchcase(each.name, pattern)]
    if not kernels:
        raise NotFoundError("no kernel matches; `phi kernels` lists them")
    settings = Settings.of(rtol, thorough or None, dtypes or None, extremes, skip or ())
    kernels = narrowed(kernels, settings)
    gradients = {kernel.schema.grad for kernel in kernels}
    forward_ops = list(dict.fromkeys(kernel.op for kernel in kernels if kernel.op not in gradients)) or [kernels[0].op]
    if (reference or arguments) and len(forward_ops) > 1:
        raise InvalidArgumentError(
            f"--reference and --arguments are for one op, not for {', '.join(forward_ops):.100}; "
            "name it, and load the file with --import"
        )
    options = Options(files, reference, arguments, forward_ops[0], settings)
    options.given_for(options.op)  # so that a bad name is refused before any process starts

    start = time.perf_counter()
    reports = _reports(_tasks(kernels, settings), options, jobs or default_jobs())
    ordered = list(reports.values())
    ok = all(ordered) and any(report.cases for report in ordered)
    outcome = Outcome(
        ok=ok, seconds=time.perf_counter() - start, reports=ordered, ops_without_reference=_without_reference(reports)
    )
    show(outcome, as_json, failed=not ok)


def _tasks(kernels: list[Kernel], settings: Settings) -> list[Task]:
    runnable = [each for each in kernels if places_for(each)]
    behind = [each for each in gradient_kernels(runnable, settings) if each not in kernels and places_for(each)]
    gradients = {kernel.schema.grad for kernel in kernels}  # they run in their forward op's case
    whole = [each for each in runnable if settings.is_thorough_for(each) and each.op not in gradients]
    parts = {Part.NAMED: kernels, Part.BEHIND: behind, Part.IN_TORCH: whole}
    return [Task(kernel, part) for part, those in parts.items() for kernel in those]


def _reports(tasks: list[Task], options: Options, jobs: int) -> dict[Kernel, Report]:
    done: dict[Task, Report] = {}
    own = [task for task in tasks if task.part is not Part.IN_TORCH]
    with progress_bar(f"Checking {counted(len(own), 'kernel')}", len(own)) as update:
        for batch in reports_of(tasks, options, jobs):
            done |= batch
            update(count := len(done.keys() & own), len(own))
            statuses = Counter(report.status for task, report in batch.items() if task in own)
            if len(batch) < len(own) and statuses.keys() - {"skipped"}:
                counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
                note(f"[{count}/{len(own)}] {next(iter(batch)).kernel.op}: {counts}")
    reports = {task.kernel: done[task] for task in own if task.part is Part.NAMED or done[task].status != "skipped"}
    failed = {kernel.op for kernel, report in reports.items() if not report.ok}
    for kernel, part in tasks:
        # The op as a whole would only repeat the fault of one of its kernels.
        if part is Part.IN_TORCH and failed.isdisjoint((kernel.op, kernel.schema.grad)):
            reports[kernel] = joined(kernel.name, [reports[kernel], done[Task(kernel, part)]])
    return reports


def _without_reference(reports: dict[Kernel, Report]) -> list[str]:
    """The ops whose kernels all passed against nothing but themselves."""
    ran = {kernel: report for kernel, report in reports.items() if report.cases and not is_built_in(kernel.source)}
    judged = {
        kernel.op for kernel, report in ran.items() if report.reference or report.gradient_reference or not report.ok
    }
    return sorted({kernel.op for kernel in ran} - judged)
