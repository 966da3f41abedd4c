"""`phi trace`."""

import os
import runpy
import sys
import threading
import traceback
from pathlib import Path
from typing import Annotated

import typer

from phi.cli.output import FAILED, AsJson, note, others_print_to_stderr, show_text
from phi.core.errors import InvalidArgumentError
from phi.debug.summary import ROWS
from phi.debug.trace import MAX_EVENTS, checked_path, trace

_INTERRUPTED = 130
_OWN_OPTIONS = {"--json", "--save", "--torch-copies", "--time-gpu", "--max-events"}


def command(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python file.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="Passed to the script.")] = None,
    save: Annotated[
        list[Path] | None, typer.Option("--save", "-o", help="Write a page (.html) or a Chrome trace (.json).")
    ] = None,
    torch_copies: Annotated[bool, typer.Option("--torch-copies", help="Also list torch's own layout copies.")] = False,
    time_gpu: Annotated[bool, typer.Option("--time-gpu", help="Wait for the GPU around each kernel.")] = False,
    max_events: Annotated[int, typer.Option(min=0, help="Calls to keep for the timeline.")] = MAX_EVENTS,
    rows: Annotated[int, typer.Option(min=1, help="Of each printed table.")] = ROWS,
    as_json: AsJson = False,
) -> None:
    """Run a script, and rank the copies and the time of its calls.

    Options go before the script, since all that follows it is the script's. The exit code is the script's too.

    \b
      phi trace train.py --steps 20
      phi trace --torch-copies --save trace.html train.py
    """
    if not script.is_file():
        raise InvalidArgumentError(f"there is no script {script}")
    targets = [checked_path(path) for path in save or ()]
    for target in targets:  # now, and not after a long run
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():
            raise InvalidArgumentError(f"cannot save a trace as {target}, which is a folder")
    given = arguments[1:] if arguments and arguments[0] == "--" else arguments or []
    if given is arguments and (misplaced := _OWN_OPTIONS.intersection(given)):
        note(f"phi: {min(misplaced)} goes to the script; if it is meant for phi, put it before the script's name")
    targets = [target.resolve() for target in targets]  # the script may change the working folder
    streams = sys.stdout, sys.stderr  # and these

    with (
        others_print_to_stderr(as_json),
        trace(torch_copies=torch_copies, time_gpu=time_gpu, max_events=max_events) as t,
    ):
        code = _run(script.absolute(), given)
        _wait_for_threads()
    sys.stdout, sys.stderr = streams
    summary = t.summary()
    show_text(summary.model_dump_json(indent=1) if as_json else f"\n{summary.text(rows)}")
    if not (summary.calls or torch_copies):
        note("phi: the script made no phi calls; --torch-copies lists the copies that torch makes")
    for target in targets:
        t.save(target)
        note(f"phi: wrote {target}")
    if as_json and sys.stdout is sys.__stdout__:
        os.dup2(2, 1)  # for what the script prints at exit
    raise typer.Exit(code)


def _wait_for_threads() -> None:
    """As Python does at exit. A plain join would wait for ever for a pool's idle workers."""
    if any(not each.daemon and each is not threading.current_thread() for each in threading.enumerate()):
        getattr(threading, "_shutdown", bool)()


def _run(script: Path, arguments: list[str]) -> int:
    """As Python would."""
    sys.argv, sys.path[0] = [str(script), *arguments], str(script.resolve().parent)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            note(str(ending.code))
            return FAILED
        return ending.code or 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return FAILED
    return 0
