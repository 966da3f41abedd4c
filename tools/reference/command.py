"""The page of the `phi` command, from what `--help` shows."""

import inspect
import textwrap
from typing import Any

import typer

from phi.cli import app, specs
from tools.markdown import block, code, paragraphs, table


def page() -> str:
    group: Any = typer.main.get_command(app)
    sections = (
        _section(group.commands[entry.name], entry.callback) for entry in app.registered_commands if not entry.hidden
    )
    return paragraphs(
        "# The `phi` command",
        _prose(group.help),
        "`python -m phi` is the same command. `phi --version` prints the version.",
        *sections,
        "## Arguments",
        _prose(specs.HELP),
    )


def _section(command: Any, function: Any) -> str:
    defaults = inspect.signature(function).parameters  # as they are written, since click's own vary by version
    usage, rows = [f"phi {command.name} [OPTIONS]"], []
    for each in command.params:
        if each.param_type_name == "argument":
            spelled = each.metavar + "..." * (each.nargs < 0)
            usage.append(spelled if each.required else f"[{spelled}]")
            names = [each.metavar]
        else:
            value = "" if each.is_flag else f" {each.metavar or each.name.upper()}"
            names = [name + value for name in (*each.opts, *each.secondary_opts)]
        default = defaults[each.name].default
        has_default = default and default is not inspect.Parameter.empty
        rows.append([code(names), each.help + f" Default: `{default}`." * bool(has_default)])
    text = command.help.replace(specs.HELP, "[Arguments](#arguments) says how to write a tensor.")
    return paragraphs(f"## `phi {command.name}`", block(" ".join(usage)), _prose(text), table(["", "meaning"], rows))


def _prose(help_text: str) -> str:
    """click leaves the lines of a paragraph as they are if it starts with a backspace."""
    parts = inspect.cleandoc(help_text).split("\n\n")
    return paragraphs(*(block(textwrap.dedent(each[2:])) if each.startswith("\b") else each for each in parts))
