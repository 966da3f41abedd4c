"""A model's thousands of tensors have a few dozen descriptions. Work on each of those once."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def distinct(items: Sequence[_Item]) -> list[_Item]:
    """Each object once, in order. Equal metas are nearly always one object, and identity costs no hashing."""
    return list(dict(zip(map(id, items), items, strict=True)).values())


def map_distinct(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    results = {id(item): function(item) for item in distinct(items)}
    return list(map(results.__getitem__, map(id, items)))


def distinct_members(*columns: Sequence[Any]) -> list[list[int]]:
    """The indices of equally long lists, grouped by the objects that the lists have there."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, member in enumerate(zip(*(map(id, column) for column in columns), strict=True)):
        groups.setdefault(member, []).append(index)
    return list(groups.values())
