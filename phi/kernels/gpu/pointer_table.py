"""Keep a bucket's table of addresses on the GPU, and send it again when an address changes."""

import ctypes

import numpy as np
import torch

from phi.core.dtype import DataType
from phi.core.flags import EMULATE_GPU
from phi.core.memory.allocation import allocator
from phi.core.meta import TensorMeta
from phi.core.place import Place
from phi.core.torch_internals import current_stream, is_capturing
from phi.kernels.gpu.mailbox import post
from phi.kernels.lowering.buckets import Indices
from phi.registry.define.prepared import Addresses

_MOST_TABLES = 256  # param groups of equal shapes share a plan


class Table:
    """Used on one stream alone, where a new content is in line behind the launches that read the old."""

    def __init__(self, owner: tuple[int, int] | None, columns: Indices, fixed: bytes, memory: torch.Tensor) -> None:
        self.owner, self._memory, self.address = owner, memory, memory.data_ptr()
        self.mail: tuple[int, int] | None = None  # the address and number of a column that the next launch must fetch
        self.scratch: torch.Tensor | None = None  # kept for the launches that use the table
        self._wanted = columns
        self._columns = [(bytearray(column.data), column.data.cast("B")) for column in columns]
        source = torch.empty(len(memory), dtype=torch.uint8, device="cpu", pin_memory=not EMULATE_GPU)
        ctypes.memmove(source.data_ptr(), columns.tobytes() + fixed, len(memory))
        memory.copy_(source, non_blocking=True)

    def update(self, addresses: Addresses, positions: Indices) -> bool:
        """It can if at most one column has changed, as after `zero_grad`.

        Nothing large is allocated: that would make malloc sort all that the last grads have left, before the launch.
        """
        addresses.take(positions, None, self._wanted, "clip")
        self.mail = None
        changed = [number for number, (held, wanted) in enumerate(self._columns) if held != wanted]
        if len(changed) == 1:
            held, wanted = self._columns[changed[0]]
            if (mailbox := post(wanted)) is not None:
                memoryview(held)[:], self.mail = wanted, (mailbox, changed[0])
        return not changed or self.mail is not None


class PointerTables:
    """A call takes its table out, and puts it back after its launches. So no two threads fill the same one."""

    def __init__(self, positions: Indices, fixed_columns: list[Indices], place: Place, anchor: int | None) -> None:
        """Each address at the position `anchor` has a table of its own."""
        self._positions, self._anchor = positions, anchor
        self._fixed = np.concatenate(fixed_columns).tobytes()
        self._gpu = place.device.index
        self._allocate = allocator(TensorMeta((positions.nbytes + len(self._fixed),), DataType.UINT8, place))
        self._tables: dict[tuple[int, int] | None, Table] = {}

    def take(self, addresses: Addresses) -> Table:
        owner = None  # for a graph, each of whose replays sends the table again, from memory that the graph owns
        if EMULATE_GPU or not is_capturing():
            stream = 0 if EMULATE_GPU else current_stream(self._gpu)
            owner = stream, 0 if self._anchor is None else addresses.item(self._anchor)
        table = self._tables.pop(owner, None)
        if table is not None and table.update(addresses, self._positions):
            return table
        return Table(owner, addresses.take(self._positions), self._fixed, self._allocate())

    def put_back(self, table: Table) -> None:
        if len(self._tables) >= _MOST_TABLES:
            self._tables.clear()
        if table.owner is not None:
            self._tables[table.owner] = table
