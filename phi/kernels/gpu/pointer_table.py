"""Keep a bucket's table on the GPU, and send again the columns that change."""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch

from phi.core.dtype import DataType
from phi.core.flags import EMULATE_GPU
from phi.core.memory.allocation import allocator
from phi.core.meta import TensorMeta
from phi.core.per_item import PerItem
from phi.core.torch_internals import current_stream, is_capturing
from phi.kernels.gpu.mailbox import post
from phi.kernels.lowering.buckets import Bucket, Indices
from phi.registry.define.prepared import Addresses

_MOST_TABLES = 256  # optimizers of equal shapes share a plan
_MOST_MAILED = 52  # columns, since their bits travel in a float64


class Table:
    """Used on one stream alone, where a new content is in line behind the launches that read the old."""

    def __init__(self, owner: tuple[int, int] | None, bucket: Bucket, memory: torch.Tensor) -> None:
        self.owner, self._memory, self.address = owner, memory, memory.data_ptr()
        self.mail: tuple[int, int] | None = None  # for the next launch: a mailbox, and a bit for each column in it
        self.scratch: torch.Tensor | None = None  # kept for the launches that use the table
        self._positions, self._indices = bucket.positions, bucket.indices
        self._wanted = np.empty((len(bucket.positions) + len(bucket.per_item), bucket.members), np.int64)
        self._addresses, self._numbers = np.split(self._wanted, [len(bucket.positions)])
        self._given: list[PerItem | None] = [None] * len(bucket.per_item)

    def send(self, addresses: Addresses, numbers: Sequence[PerItem], fixed: bytes) -> None:
        self._want(addresses, numbers)
        self._columns = [(bytearray(column.data), column.data.cast("B")) for column in self._wanted]
        source = torch.empty(len(self._memory), dtype=torch.uint8, device="cpu", pin_memory=not EMULATE_GPU)
        ctypes.memmove(source.data_ptr(), self._wanted.tobytes() + fixed, len(source))
        self._memory.copy_(source, non_blocking=True)

    def update(self, addresses: Addresses, numbers: Sequence[PerItem]) -> bool:
        """False if it has to be sent anew.

        Nothing large is allocated: that would make malloc sort all that the last grads have left, before the launch.
        """
        self._want(addresses, numbers)
        self.mail, bits, content = None, 0, b""
        for number, (held, wanted) in enumerate(self._columns):
            if held != wanted:
                memoryview(held)[:] = wanted
                bits, content = bits | 1 << number, content + held if bits else held  # type: ignore[assignment]
        if bits and not bits >> _MOST_MAILED and (mailbox := post(content)) is not None:
            self.mail = mailbox, bits
        return not bits or self.mail is not None

    def _want(self, addresses: Addresses, numbers: Sequence[PerItem]) -> None:
        addresses.take(self._positions, None, self._addresses, "clip")
        for at, each in enumerate(numbers):
            if each is not self._given[at]:
                self._given[at] = each
                each.column.view(np.int64).take(self._indices, None, self._numbers[at], "clip")


class PointerTables:
    """A call takes its table out, and puts it back after its launches. So no two threads fill the same one."""

    def __init__(self, bucket: Bucket, fixed_columns: list[Indices], anchor: int | None) -> None:
        """Each address at the position `anchor` has a table of its own."""
        self._bucket, self._anchor, place = bucket, anchor, bucket.binding.lead.place
        self._fixed = np.concatenate(fixed_columns).tobytes()
        self._gpu = place.device.index
        size = bucket.positions.nbytes + len(bucket.per_item) * bucket.indices.nbytes + len(self._fixed)
        self._allocate = allocator(TensorMeta((size,), DataType.UINT8, place))
        self._tables: dict[tuple[int, int] | None, Table] = {}

    def take(self, addresses: Addresses, numbers: Sequence[PerItem]) -> Table:
        owner = None  # for a graph, each of whose replays sends the table again, from memory that the graph owns
        if EMULATE_GPU or not is_capturing():
            stream = 0 if EMULATE_GPU else current_stream(self._gpu)
            owner = stream, 0 if self._anchor is None else addresses.item(self._anchor)
        table = self._tables.pop(owner, None)
        if table is None or not table.update(addresses, numbers):
            table = Table(owner, self._bucket, self._allocate())
            table.send(addresses, numbers, self._fixed)
        return table

    def put_back(self, table: Table) -> None:
        if len(self._tables) >= _MOST_TABLES:
            self._tables.clear()
        if table.owner is not None:
            self._tables[table.owner] = table
