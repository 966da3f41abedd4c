"""What the printed reports have in common."""

import html
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from phi.core.meta import NumberMeta, TensorMeta

_UNITS = ("KiB", "MiB", "GiB", "TiB", "PiB")
_INSTALLED = re.compile(r".*[/\\](site|dist)-packages[/\\]")


class Encodable:
    """For a model of pydantic's, so that it can be written as JSON whatever its text holds."""

    @model_serializer(mode="wrap", when_used="json")
    def _encodable(self, serialize: SerializerFunctionWrapHandler) -> Any:
        return encodable(serialize(self))


class GainsFields:
    """For a model of pydantic's. A field that an older pickle lacks gets its default."""

    def __setstate__(self: Any, state: dict[Any, Any]) -> None:
        BaseModel.__setstate__(self, state | {"__dict__": vars(self.model_construct(**state["__dict__"]))})


class Printable(Encodable):
    """Shows the same text when it is printed, in a REPL and in a notebook."""

    def text(self) -> str:
        raise NotImplementedError

    def __str__(self) -> str:
        return str(encodable(self.text()))

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(str(self))}</pre>'


def size(nbytes: int) -> str:
    if nbytes < 1024:
        return f"{nbytes} B"
    power = min((nbytes.bit_length() - 1) // 10, len(_UNITS))
    return f"{nbytes / 1024**power:.1f} {_UNITS[power - 1]}"


def duration(microseconds: float) -> str:
    for unit, factor in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= factor:
            return f"{microseconds / factor:.2f} {unit}"
    return f"{microseconds:.1f} µs" if microseconds else "-"


def percent(share: float | None) -> str:
    return "-" if not share else "<0.1%" if share < 0.0005 else f"{share:.1%}"


def visible(text: str) -> str:
    """With escapes for what a browser would drop or obey, such as lone surrogates and changes of direction."""
    return text if text.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def encodable(value: Any) -> Any:
    """With escapes for lone surrogates, in which Python holds a file name that is not UTF-8."""
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(encodable, value))
    return value.encode("utf-8", "backslashreplace").decode() if isinstance(value, str) else value


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or f'{singular}s'}"


def tensor(meta: TensorMeta) -> list[str]:
    if isinstance(meta, NumberMeta):
        return ["a Python number"]
    return [f"{meta.dtype} {meta.dims}", f"strides {meta.strides}", meta.place]


def short_path(location: str) -> str:
    """From its package on, if it is installed; else relative to the working folder, if it is inside."""
    if installed := _INSTALLED.match(location):
        return location[installed.end() :]
    return location.removeprefix(os.path.join(os.getcwd(), ""))


def columns(rows: Sequence[Sequence[str]], right: Collection[int] = (), indent: str = "  ") -> list[str]:
    """The rows' cells lined up. A short row's last cell may run across the columns that it lacks."""
    most = max(map(len, rows), default=0)
    widths = [max(len(row[at]) for row in rows if len(row) == most or at < len(row) - 1) for at in range(most)]
    padded = ([(cell.rjust if at in right else cell.ljust)(widths[at]) for at, cell in enumerate(row)] for row in rows)
    return [(indent + "  ".join(cells)).rstrip() for cells in padded]
