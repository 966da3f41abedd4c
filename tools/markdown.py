"""Pieces of Markdown."""

from collections.abc import Iterable, Sequence


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def block(text: str) -> str:
    """It names no language, or the tests would run it and ruff would reformat it."""
    return f"```\n{text}\n```"


def paragraphs(*parts: str | None) -> str:
    return "\n\n".join(filter(None, parts))


def one_line(text: str) -> str:
    return " ".join(text.split())


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Nothing, if there are no rows."""
    first, *others = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join((first, "|---" * len(header) + "|", *others)) if others else ""
