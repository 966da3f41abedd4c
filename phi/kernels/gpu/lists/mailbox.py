"""Pinned memory from which a kernel fetches columns of a table itself. That saves the host a call of the driver.

The kernel writes -1 over each word that it has read, so no event is needed to tell when the memory is free again.
It is never freed while a kernel may still be on its way to it.
"""

import ctypes
from collections import defaultdict, deque
from collections.abc import Sequence

import torch

from phi.core.flags import EMULATE_GPU

_MOST_OF_A_SIZE = 64


class _Mailbox:
    def __init__(self, capacity: int) -> None:
        self._memory = torch.empty(capacity, dtype=torch.uint8, device="cpu", pin_memory=not EMULATE_GPU)
        self.address = self._memory.data_ptr()
        self._bytes = memoryview((ctypes.c_char * capacity).from_address(self.address)).cast("B")
        self._used = 0
        self._all_fetched = bytearray(b"\xff" * capacity)

    def is_fetched(self) -> bool:
        return self._all_fetched.startswith(self._bytes[: self._used])

    def fill(self, columns: Sequence[bytearray | memoryview]) -> None:
        self._used = 0
        for column in columns:
            self._bytes[self._used : self._used + len(column)] = column
            self._used += len(column)

    def hand_back(self) -> None:
        _by_capacity[len(self._bytes)].append(self)


_by_capacity: defaultdict[int, deque[_Mailbox]] = defaultdict(deque)  # the longest since it was filled comes first


def reserve(size: int) -> _Mailbox | None:
    """The caller's until it is handed back. None if the GPU is far behind, and then the host has time for a copy."""
    capacity = 1 << size.bit_length()
    boxes = _by_capacity[capacity]
    try:
        box = boxes.popleft()
    except IndexError:
        return _Mailbox(capacity)
    if box.is_fetched():
        return box
    boxes.append(box)
    return _Mailbox(capacity) if len(boxes) < _MOST_OF_A_SIZE else None


def post(columns: Sequence[bytearray]) -> int | None:
    """Where a kernel must now fetch them, if there is room."""
    if (box := reserve(len(columns) * len(columns[0]))) is None:
        return None
    box.fill(columns)
    box.hand_back()
    return box.address
