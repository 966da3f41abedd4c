"""Keep a bucket's launches ready for a call in which just one list has new addresses.

After a backward pass none of this code is in cache, so each line before a launch costs microseconds. Here the table,
the mailbox and the launches' arguments are made ready after the last call, while the GPU is busy with it.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

from phi.core.flags import EMULATE_GPU
from phi.core.per_item import PerItem
from phi.core.torch_internals import current_gpu, current_stream
from phi.kernels.gpu.lists.mailbox import reserve
from phi.kernels.gpu.lists.pointer_table import Table
from phi.kernels.gpu.loop_spec import Frame

Arguments = Callable[[Sequence[Any], tuple[Any, ...]], tuple[tuple[int, ...], tuple[Any, ...], Sequence[PerItem]]]
"""From a call's tensors and numbers: the addresses of its cells, the numbers that go by value, and those by item."""


class Standby:
    """It owns its table. `column` is the number of the one that changes, and `addresses` has its bytes."""

    def __init__(
        self, table: Table, frame: Frame, arguments: Arguments, column: int, addresses: memoryview, own: slice, gpu: int
    ) -> None:
        assert table.scratch is not None
        self._table, self._frame, self._arguments, self._own, self._gpu = table, frame, arguments, own, gpu
        self._column, self._addresses, self._scratch = column, addresses, table.scratch.data_ptr()
        self._stream = 0 if EMULATE_GPU else current_stream(gpu)
        self._sent: Sequence[PerItem] = ()
        self._box = reserve(len(addresses) * len(table.columns))
        self._given: Any = None

    def __call__(self, tensors: Sequence[Any], numbers: tuple[Any, ...], are_new: bool) -> bool:
        """False if it has not run. The other arguments are as last time, unless they `are_new`."""
        box, columns = self._box, [self._addresses]
        if box is None or not (
            EMULATE_GPU or (current_stream(self._gpu) == self._stream and current_gpu() == self._gpu)
        ):
            self._box, self._given = box or reserve(len(self._addresses) * len(self._table.columns)), None
            return False
        if are_new or self._given is None:
            cells, by_value, per_item = self._arguments(tensors, numbers)
            self._given, bits = (cells, by_value), 1 << self._column
            first = len(self._table.columns) - len(per_item)
            for column, (each, sent) in enumerate(zip_longest(per_item, self._sent), first):
                if each is not sent:
                    columns.append(each.bytes[self._own])
                    bits |= 1 << column
            self._sent = per_item
            self._fill(box.address, bits)
        box.fill(columns)
        try:
            self._frame.start()
        finally:
            box.hand_back()
            self._box = box = reserve(len(self._addresses) * len(self._table.columns))
        if box is not None:
            self._fill(box.address, 1 << self._column)
        return True

    def _fill(self, mailbox: int, bits: int) -> None:
        cells, by_value = self._given
        self._frame.fill((self._table.address, mailbox, self._scratch or mailbox, *cells), (*by_value, bits))
