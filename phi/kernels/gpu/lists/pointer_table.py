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
from phi.kernels.gpu.lists.mailbox import post
from phi.kernels.lowering.buckets import Bucket, Indices
from phi.registry.define.prepared import Addresses

_MOST_TABLES = 256  # optimizers of equal shapes share a plan
_MOST_MAILED = 52  # columns, since their bits travel in a float64


class Table:
    """Used on one stream alone, where a new content is in line behind the launches that read the old."""

    def __init__(
        self, owner: tuple[int, int] | None, columns: list[memoryview], fixed: bytes, memory: torch.Tensor
    ) -> None:
        self.owner, self._memory, self.address = owner, memory, memory.data_ptr()
        self.mail: tuple[int, int] | None = None  # for the next launch: a mailbox, and a bit for each column in it
        self.scratch: torch.Tensor | None = None  # kept for the launches that use the table
        self.columns = list(map(bytearray, columns))
        source = torch.empty(len(memory), dtype=torch.uint8, device="cpu", pin_memory=not EMULATE_GPU)
        ctypes.memmove(source.data_ptr(), b"".join((*columns, fixed)), len(memory))
        memory.copy_(source, non_blocking=True)

    def update(self, columns: list[memoryview]) -> bool:
        """False if it has to be sent anew.

        Nothing large is allocated: that would make malloc sort all that the last grads have left, before the launch.
        """
        self.mail, bits, changed = None, 0, []
        for number, held in enumerate(self.columns):
            if held != columns[number]:
                memoryview(held)[:] = columns[number]
                bits |= 1 << number
                changed.append(held)
        if bits and not bits >> _MOST_MAILED and (mailbox := post(changed)) is not None:
            self.mail = mailbox, bits
        return not bits or self.mail is not None


class PointerTables:
    """A call takes its table out, and puts it back after its launches. So no two threads fill the same one."""

    def __init__(self, bucket: Bucket, fixed_columns: list[Indices], anchor: int | None) -> None:
        """Each address at the position `anchor` has a table of its own."""
        self._anchor, place, positions = anchor, bucket.binding.lead.place, bucket.positions
        # Mostly a column is a run of the call's addresses, and nothing has to be gathered.
        is_in_runs = bool((np.diff(positions) == 1).all() and (np.diff(bucket.indices) == 1).all())
        self._scattered = None if is_in_runs else (positions.ravel(), bucket.indices)
        starts = positions[:, 0].tolist() if is_in_runs else range(0, positions.size, bucket.members)
        self.runs = [slice(8 * start, 8 * (start + bucket.members)) for start in starts]
        self.own = slice(8 * int(bucket.indices[0]), 8 * (int(bucket.indices[0]) + bucket.members))
        self._fixed = np.concatenate(fixed_columns).tobytes()
        self._gpu = place.device.index
        size = positions.nbytes + len(bucket.per_item) * bucket.indices.nbytes + len(self._fixed)
        self._allocate = allocator(TensorMeta((size,), DataType.UINT8, place))
        self._tables: dict[tuple[int, int] | None, Table] = {}

    def take(self, addresses: Addresses, numbers: Sequence[PerItem]) -> Table:
        owner = None  # for a graph, each of whose replays sends the table again, from memory that the graph owns
        if EMULATE_GPU or not is_capturing():
            stream = 0 if EMULATE_GPU else current_stream(self._gpu)
            owner = stream, 0 if self._anchor is None else addresses.item(self._anchor)
        table = self._tables.pop(owner, None)
        columns = self._columns(addresses, numbers)
        if table is not None and table.update(columns):
            return table
        return Table(owner, columns, self._fixed, self._allocate())

    def unshared(self, addresses: Addresses, numbers: Sequence[PerItem]) -> Table | None:
        """For the caller to keep, if its columns are `runs` of the call's addresses."""
        if self._scattered is not None or len(self.runs) + len(numbers) > _MOST_MAILED:
            return None
        return Table(None, self._columns(addresses, numbers), self._fixed, self._allocate())

    def _columns(self, addresses: Addresses, numbers: Sequence[PerItem]) -> list[memoryview]:
        if self._scattered is None:
            return [*map(addresses.data.cast("B").__getitem__, self.runs), *[x.bytes[self.own] for x in numbers]]
        columns = list(map(addresses.take(self._scattered[0]).data.cast("B").__getitem__, self.runs))
        return columns + [each.column.take(self._scattered[1]).data.cast("B") for each in numbers]

    def put_back(self, table: Table) -> None:
        if len(self._tables) >= _MOST_TABLES:
            self._tables.clear()
        if table.owner is not None:
            self._tables[table.owner] = table
