"""`phi trace`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from phi.cli.output import AsJson, note, others_print_to_stderr, show_text
from phi.cli.scripts import find_script, run_to_its_end
from phi.core.errors import InvalidArgumentError
from phi.core.support.paths import writable
from phi.debug.reports import comparison
from phi.debug.summary import ROWS
from phi.debug.trace import MAX_EVENTS, checked_path, trace

_OWN_OPTIONS = {"--json", "--save", "--torch-copies", "--all-copies", "--time-gpu", "--max-events"}


class Command(TyperCommand):
    """All that follows a script is the script's, but options may follow the traces to compare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = self.make_parser(ctx).parse_args(list(args))[0].get("compare") is True
        return super().parse_args(ctx, args)


def command(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="Passed to the script.")] = None,
    is_module: Annotated[bool, typer.Option("-m", help="SCRIPT is a module, as for python -m.")] = False,
    save: Annotated[
        list[Path] | None,
        typer.Option("--save", "-o", metavar="FILE", help="Write a page (.html) or a Chrome trace (.json)."),
    ] = None,
    torch_copies: Annotated[bool, typer.Option("--torch-copies", help="Also list torch's own layout copies.")] = False,
    all_copies: Annotated[
        bool, typer.Option("--all-copies", help="List every op that only moves data, and say where a step's time goes.")
    ] = False,
    compare: Annotated[
        bool, typer.Option("--compare", help="Run nothing: show what changed between two saved .json traces.")
    ] = False,
    time_gpu: Annotated[bool, typer.Option("--time-gpu", help="Wait for the GPU around each kernel.")] = False,
    max_events: Annotated[int, typer.Option(min=0, help="Calls to keep for the timeline.")] = MAX_EVENTS,
    rows: Annotated[int, typer.Option(min=1, help="Rows in each printed table.")] = ROWS,
    as_json: AsJson = False,
) -> None:
    """Run a script, and rank the copies and the time of its calls.

    Options go before the script, since all that follows it is the script's. The exit code is the script's too.

    \b
      phi trace train.py --steps 20
      phi trace --all-copies --save trace.html --save before.json train.py
      phi trace --compare before.json after.json
      phi trace -m pytest tests/test_model.py
    """
    targets = [writable(checked_path(path), "save a trace as") for path in save or ()]
    if compare:
        return _compare([script, *(arguments or ())], targets, rows, as_json)
    found = find_script(script, is_module)
    given = arguments[1:] if arguments and arguments[0] == "--" else arguments or []
    if given is arguments and (misplaced := _OWN_OPTIONS.intersection(each.partition("=")[0] for each in given)):
        note(f"phi: {min(misplaced)} goes to the script; if it is meant for phi, put it before the script's name")
    streams = sys.stdout, sys.stderr  # the script may replace them

    with (
        others_print_to_stderr(as_json),
        trace(torch_copies="all" if all_copies else torch_copies, time_gpu=time_gpu, max_events=max_events) as t,
    ):
        code = run_to_its_end(found, given)
    sys.stdout, sys.stderr = streams
    summary = t.summary()
    show_text(summary.model_dump_json(indent=1) if as_json else f"\n{summary.text(rows)}")
    if not (summary.calls or torch_copies or all_copies):
        note("phi: the script made no phi calls; --torch-copies or --all-copies lists the copies that torch makes")
    for target in targets:
        t.save(target)
        note(f"phi: wrote {target}")
    if as_json and sys.stdout is sys.__stdout__:
        os.dup2(2, 1)  # for what the script prints at exit
    raise typer.Exit(code)


def _compare(names: list[str], targets: list[Path], rows: int, as_json: bool) -> None:
    if len(names) != 2:
        raise InvalidArgumentError(f"--compare takes two saved traces, as in A.json B.json, and not {len(names)}")
    if any(target.suffix.lower() == ".json" for target in targets):
        raise InvalidArgumentError("a comparison is saved as a page, whose name ends in .html; --json prints it")
    before, after = (comparison.saved_summary(Path(name)) for name in names)
    changes = comparison.compare(before, after, (names[0], names[1]))
    show_text(changes.model_dump_json(indent=1) if as_json else changes.text(rows))
    for target in targets:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(changes.page(), encoding="utf-8", errors="backslashreplace")
        note(f"phi: wrote {target}")
