"""Where a step's time goes, as models that can be written as JSON."""

from collections.abc import Iterable
from typing import NamedTuple

from pydantic import BaseModel

from phi.debug.tally import CopyKey


class Line(BaseModel):
    """The kernels of one line that are bound by memory, forward and backward, in all like modules."""

    caller: str
    module: str | None
    function: str
    ops: list[str]
    count: int
    microseconds: float
    share: float
    share_of_limit: float | None
    advice: str


class Sync(BaseModel):
    caller: str
    module: str | None
    op: str
    count: int
    waited: float  # microseconds, by the host
    idle: float  # and of the GPU, straight afterwards


class Unseen(BaseModel):
    what: str
    caller: str | None
    count: int
    microseconds: float | None = None
    advice: str | None = None


class Step(BaseModel):
    """Times are microseconds. `remedies` has the time of the kernels that each piece of advice would replace."""

    covers: str
    device: str
    microseconds: float
    parts: dict[str, float]
    syncs: list[Sync]
    remedies: dict[str, float]
    lines: list[Line]
    memory_limit: float | None  # bytes a second, read and written


class Timing(NamedTuple):
    steps: int
    step: Step | None
    copies: dict[CopyKey, tuple[float, int]]  # the microseconds and the bytes of each row, within the step
    unseen: list[Unseen]


def module_name(like: str, paths: Iterable[str]) -> str | None:
    """The path of one module; or the pattern of several, with their number."""
    first, *others = [*paths] or [""]
    return like.replace(" (", f" ({len(others) + 1} ", 1) if others else first or None
