"""Arithmetic on dimensions and strides. Strides count elements."""

import math
from collections.abc import Iterable, Sequence

Dims = tuple[int, ...]


def packed(dims: Dims, fastest_first: Iterable[int]) -> Dims:
    """Strides that leave no gaps, with the dimensions varying in the given order."""
    strides = [0] * len(dims)
    step = 1
    for axis in fastest_first:
        strides[axis] = step
        step *= max(dims[axis], 1)
    return tuple(strides)


def row_major(dims: Dims) -> Dims:
    return packed(dims, reversed(range(len(dims))))


def channels_last(dims: Dims) -> Dims:
    """Channels-last strides for ranks 4 and 5; other ranks have no such order, and are row-major."""
    if len(dims) not in (4, 5):
        return row_major(dims)
    return packed(dims, (1, *range(len(dims) - 1, 1, -1), 0))


def packed_like(dims: Dims, strides: Dims) -> Dims:
    """Gapless strides in the memory order of a view; row-major if the view is broadcast."""
    if any(stride == 0 and size > 1 for size, stride in zip(dims, strides, strict=True)):
        return row_major(dims)
    return packed(dims, sorted(range(len(dims)), key=lambda axis: (strides[axis], -axis)))


def same_walk(dims: Dims, strides: Dims, other: Dims) -> bool:
    """Whether two sets of strides address the same elements. Those of size-1 dimensions are never used."""
    return 0 in dims or all(size == 1 or a == b for size, a, b in zip(dims, strides, other, strict=True))


def distinct_elements(dims: Dims, strides: Dims) -> int:
    """An element that is broadcast counts once."""
    return math.prod(size if stride else min(size, 1) for size, stride in zip(dims, strides, strict=True))


def broadcast_strides(dims: Dims, strides: Dims, over: Dims) -> Dims:
    """A view's strides once it is broadcast as in NumPy."""
    added = len(over) - len(dims)
    own = (stride if size == full else 0 for size, stride, full in zip(dims, strides, over[added:], strict=True))
    return (*[0] * added, *own)


def memory_order(dims: Dims, operands: Sequence[Dims]) -> list[int]:
    """The axes, fastest first, as torch orders a new output: the first operand that can tell two apart decides."""

    def is_slower(axis: int, other: int) -> bool | None:
        for strides in operands:
            if strides[axis] and strides[other] and (strides[axis] != strides[other] or dims[axis] > dims[other]):
                return strides[axis] >= strides[other]
        return None

    order = list(reversed(range(len(dims))))
    for start in range(1, len(order)):  # an insertion sort, since the comparison is not a total order
        moving = start
        for earlier in reversed(range(start)):
            slower = is_slower(order[earlier], order[moving])
            if slower:
                order[earlier], order[moving], moving = order[moving], order[earlier], earlier
            elif slower is not None:
                break
    return order
