"""Pick items out of a tuple at C speed, for code that runs on every call."""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

Picker = Callable[[Sequence[Any]], tuple[Any, ...]]


def picker(positions: Iterable[int]) -> Picker:
    """Like `itemgetter`, but the result is a tuple also for one position or none."""
    listed = list(positions)
    if len(listed) > 1:
        return itemgetter(*listed)
    return itemgetter(slice(listed[0], listed[0] + 1 or None) if listed else slice(0))
