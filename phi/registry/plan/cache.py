"""The cache that takes a repeated call to its plan."""

from collections.abc import Hashable
from typing import Any

from phi.core.flags import on_change

MAX_ENTRIES = 4096
MAX_LIST_ITEMS = 1 << 18  # in the plans of list calls, which take some 200 bytes for each
_ITEMS = object()


class PlanCache:
    """Holds call forms and executors, and needs no lock.

    A caller takes `entries` before it reads the registry or the flags, and a writer replaces `entries` after it has
    changed them. So an entry built from the old state can only land in a dict that is no longer used.
    """

    def __init__(self) -> None:
        self.entries: dict[Hashable, Any] = {}

    def invalidate(self) -> None:
        self.entries = {}


def remember(entries: dict[Hashable, Any], key: Hashable, value: object) -> None:
    # Training visits its shapes in a cycle, where evicting the oldest would miss just as often as starting over.
    if len(entries) >= MAX_ENTRIES:
        entries.clear()
    entries[key] = value


def remember_large(entries: dict[Hashable, Any], key: Hashable, value: object, items: int) -> None:
    """For an entry that grows with a call's lists. A few fit however long those are."""
    if entries.get(_ITEMS, 0) >= max(MAX_LIST_ITEMS, 16 * items):
        entries.clear()
    remember(entries, key, value)
    entries[_ITEMS] = entries.get(_ITEMS, 0) + items


cache = PlanCache()
on_change(cache.invalidate)
