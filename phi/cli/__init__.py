"""The `phi` command."""

from typing import Annotated

import typer

import phi
from phi.cli import bench, check, doctor, explain, kernels, trace
from phi.cli.output import reporting_errors, show_text

_HELP = """See which kernel runs and what it copies. Check and time kernels.

OP may be an op's name, or a Python file that registers or imports kernels. For kernels, check and bench it may also be
a kernel's name, or a pattern such as 'adam*'. For explain and bench a file must have one op, gradient ops aside.

Flags come from the environment, as in FLAGS_cpu_isa=avx2. Progress goes to standard error. Bad input gets a short
message and the exit code 2.
"""

app = typer.Typer(
    help=_HELP,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # brackets are part of a tensor spec
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_TAKES_SPECS = {"ignore_unknown_options": True}  # such as a negative number
_RUNS_A_SCRIPT = {"allow_interspersed_args": False}

app.command("kernels")(reporting_errors(kernels.command))
app.command("explain", context_settings=_TAKES_SPECS)(reporting_errors(explain.command))
app.command("trace", cls=trace.Command, context_settings=_RUNS_A_SCRIPT)(reporting_errors(trace.command))
app.command("check")(reporting_errors(check.command))
app.command("bench", context_settings=_TAKES_SPECS)(reporting_errors(bench.command))
app.command("doctor")(reporting_errors(doctor.command))


def _show_version(asked: bool) -> None:
    if asked:
        show_text(f"phi {phi.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", "-V", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command("help", hidden=True)
def _help(command: Annotated[str | None, typer.Argument()] = None) -> None:
    app([*filter(None, [command]), "--help"], prog_name="phi")


def main() -> None:
    app(prog_name="phi")
