"""What all commands do with results, progress and errors. Only a result goes to standard output."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, ParamSpec

import typer
from pydantic import BaseModel
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from phi.core.errors import PhiError

FAILED, BAD_INPUT = 1, 2

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]

_Parameters = ParamSpec("_Parameters")


def reporting_errors(command: Callable[_Parameters, None]) -> Callable[_Parameters, None]:
    @functools.wraps(command)
    def reporting(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except BrokenPipeError:
            raise  # typer ends quietly
        except (PhiError, OSError, MemoryError) as error:
            own_op = " (for an op of your own, add --import FILE.py)" * str(error).startswith("unknown op ")
            note(f"phi: error: {error}{own_op}")
            raise typer.Exit(BAD_INPUT) from None

    return reporting


def show(result: BaseModel, as_json: bool, failed: bool = False) -> None:
    show_text(result.model_dump_json(indent=1) if as_json else str(result))
    if failed:
        raise typer.Exit(FAILED)


def show_text(text: str) -> None:
    _print(text, to_stderr=False)


def note(text: str) -> None:
    _print(text, to_stderr=True)


def _print(text: str, to_stderr: bool) -> None:
    """A name may have characters that the terminal's encoding lacks."""
    stream = sys.stderr if to_stderr else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


@contextmanager
def others_print_to_stderr(active: bool = True) -> Iterator[None]:
    """Users' code and its child processes, so that they cannot spoil the JSON."""
    if not active:
        yield
        return
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def progress_bar(title: str, total: int | None = None) -> Iterator[Callable[[int, int], None]]:
    """Yields `update(done, total)`. A log gets the title alone."""
    console = Console(stderr=True)
    if not console.is_terminal:
        note(f"{title} ...")
        yield lambda *_: None  # a disabled bar of an older rich prints an empty line
        return
    parts = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*parts, console=console, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done, of: bar.update(task, completed=done, total=of)
