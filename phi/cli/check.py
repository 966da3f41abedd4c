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
from phi.cli.workers import Options, default_jobs, reports_of
from phi.core.errors import InvalidArgumentError, NotFoundError
from phi.core.place import Backend
from phi.debug.text import Printable, counted
from phi.registry.define.kernel import Kernel
from phi.registry.define.source import is_built_in
from phi.testing.checker.report import NEVER_COVERED, Report

_MOST_KERNELS_IN_FULL = 12


class Outcome(Printable, BaseModel):
    ok: bool
    seconds: float
    reports: list[Report]
    ops_without_reference: list[str] = []

    def text(self) -> str:
        ran = [report for report in self.reports if report.status != "skipped"]
        in_full = len(ran) <= _MOST_KERNELS_IN_FULL
        lines = [report.text(whole=False) + "\n" * (not report.ok) for report in ran if in_full or not report.ok]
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
        cases = counted(sum(report.cases for report in self.reports), "case")
        return "\n".join((*lines, f"{counts}: {cases} in {self.seconds:.0f} s" + "; nothing was checked" * (not ran)))


def command(
    ops: Annotated[list[str] | None, typer.Argument(metavar="OP", help="Ops, kernels or files. Default: all.")] = None,
    backend: Annotated[str | None, typer.Option(help="Only the kernels for cpu, or for gpu.")] = None,
    pattern: Annotated[str, typer.Option("--kernel", "-k", help="Only kernels whose names match this pattern.")] = "*",
    reference: Reference = None,
    arguments: Annotated[
        str | None,
        typer.Option(metavar="FUNCTION", help="From dims and a dtype to a call. Default: the file's OP_arguments."),
    ] = None,
    rtol: Annotated[float | None, typer.Option(min=0, help="In place of each dtype's tolerance.")] = None,
    thorough: Annotated[
        bool, typer.Option("--thorough", help="Every case in every dtype for built-in kernels too.")
    ] = False,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, help="Processes. Default: one a core, to 8.")
    ] = None,
    imports: Imports = None,
    as_json: AsJson = False,
) -> None:
    """Check kernels on generated calls, with no tests to write.

    On tails, empties, views, offsets and broadcasts it finds wrong values, writes to inputs or out of bounds, outputs
    left unwritten, and crashes. It exits with 1 if a kernel fails, or if none could run. Without a GPU,
    FLAGS_emulate_gpu=1 runs Triton kernels in its interpreter.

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
    if (reference or arguments) and len(all_ops := dict.fromkeys(kernel.op for kernel in kernels)) > 1:
        raise InvalidArgumentError(
            f"--reference and --arguments are for one op, not for {', '.join(all_ops):.100}; "
            "name it, and load the file with --import"
        )
    options = Options(files, reference, arguments, rtol, thorough or None)
    options.functions_for(kernels[0].op)  # so that a bad name is refused before any process starts

    start = time.perf_counter()
    reports: dict[Kernel, Report] = {}
    with progress_bar(f"Checking {counted(len(kernels), 'kernel')}", len(kernels)) as update:
        for batch in reports_of(kernels, options, jobs or default_jobs()):
            reports |= batch
            update(len(reports), len(kernels))
            statuses = Counter(report.status for report in batch.values())
            if len(batch) < len(kernels) and set(statuses) != {"skipped"}:
                counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
                note(f"[{len(reports)}/{len(kernels)}] {next(iter(batch)).op}: {counts}")
    ordered = [reports[kernel] for kernel in kernels]
    ok = all(ordered) and any(report.cases for report in ordered)
    outcome = Outcome(
        ok=ok, seconds=time.perf_counter() - start, reports=ordered, ops_without_reference=_without_reference(reports)
    )
    show(outcome, as_json, failed=not ok)


def _without_reference(reports: dict[Kernel, Report]) -> list[str]:
    """The ops whose kernels all passed against nothing but themselves."""
    ran = {kernel: report for kernel, report in reports.items() if report.cases and not is_built_in(kernel.source)}
    judged = {kernel.op for kernel, report in ran.items() if report.reference or not report.ok}
    return sorted({kernel.op for kernel in ran} - judged)
