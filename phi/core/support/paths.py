"""Find out before a long run, and not after it, whether its result can be written."""

import os
from pathlib import Path

from phi.core.errors import InvalidArgumentError


def writable(path: str | os.PathLike[str], action: str) -> Path:
    """As an absolute path, since the working folder may change. Its folders need not exist, and nothing is written."""
    target = Path(path).expanduser().absolute()
    nearest = next(each for each in (target, *target.parents) if each.exists())
    if nearest.is_dir() == (nearest == target):
        kind = "a folder" if nearest.is_dir() else "not a folder"
        raise InvalidArgumentError(f"cannot {action} {path}: {nearest} is {kind}")
    if not os.access(nearest, os.W_OK):
        raise InvalidArgumentError(f"cannot {action} {path}: {nearest} is not writable")
    return target
