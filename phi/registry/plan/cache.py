"""The cache that takes a repeated call to its plan."""

import random
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from phi.core.flags import on_change
from phi.registry.define.table import on_table_change

_ALWAYS_KEPT = 16  # however heavy they are
_pick = random.Random(0).random  # which leaves the user's stream alone


class Shelf(dict[Hashable, Any]):
    """When it is full, each new entry evicts a few old ones.

    They are picked at random. Training visits its shapes in a cycle, where evicting the oldest would miss every time.
    """

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._kept: list[tuple[Hashable, int]] = []

    def keep(self, key: Hashable, value: object, weight: int = 1) -> None:
        self._room -= weight
        while self._room < 0 and len(self._kept) > _ALWAYS_KEPT:
            with suppress(IndexError):  # another thread has made room
                evicted, freed = self._kept.pop(int(_pick() * len(self._kept)))
                self.pop(evicted, None)
                self._room += freed
        self._kept.append((key, weight))
        self[key] = value


class Shelves:
    """Apart, so that a stream of new sizes never evicts what makes each of them cheap."""

    CAPACITY = 4096
    ITEMS_PER_PLAN = 64  # of a call's lists, which take as much memory as the rest of a plan
    SHORTCUTS_PER_PLAN = 4  # likewise, of those that share a generic plan

    def __init__(self) -> None:
        self.forms = Shelf(self.CAPACITY)
        self.generic = Shelf(self.CAPACITY)
        self.plans = Shelf(self.CAPACITY)
        self.shortcuts = Shelf(self.CAPACITY * self.SHORTCUTS_PER_PLAN)


class PlanCache:
    """It needs no lock.

    A caller takes `shelves` before it reads the registry or the flags, and a writer replaces `shelves` after it has
    changed them. So an entry built from the old state can only land where nobody looks any more.
    """

    def __init__(self) -> None:
        self.shelves = Shelves()

    def invalidate(self, *_: object) -> None:
        self.shelves = Shelves()


cache = PlanCache()
on_change(cache.invalidate)
on_table_change(cache.invalidate)
