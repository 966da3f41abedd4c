"""What one binary of the CPU's loop over rows is generated for."""

import struct
from typing import Generic, NamedTuple, TypeVar

from phi.compiler.graph import Graph
from phi.core.dtype import DataType
from phi.kernels.cpu.threads import OpenMP

# Of one value of the part of a row that a task holds, in its core's cache and on its stack. A stack of 224 KiB will do.
ROW_BYTES = 1 << 17


_Integer = TypeVar("_Integer")


class RowCounts(NamedTuple, Generic[_Integer]):
    width: _Integer
    whole_width: _Integer  # that the function sees, also where a pass combines parts
    part_width: _Integer
    parts: _Integer
    tasks: _Integer
    span: _Integer


class RowMemory(NamedTuple):
    """As a `RowStream`."""

    dtype: DataType
    column: int | None  # its stride, if that is 0 or 1
    offset: int
    length: int | None
    swapped: bool
    drawn: bool
    accumulated: bool


class RowSpec(NamedTuple):
    """Its integers are `RowCounts`, the sizes of the rows' dims, and each tensor's column, task and row strides."""

    program: Graph
    inputs: tuple[str, ...]
    tensors: tuple[RowMemory, ...]  # the inputs, and then the program's outputs
    numbers: tuple[str, ...]
    rank: int
    distance: int  # of the partners of a swap

    @property
    def integers(self) -> int:
        return len(RowCounts._fields) + self.rank + len(self.tensors) * (2 + self.rank)

    @property
    def block(self) -> struct.Struct:
        """As a `LoopSpec`'s."""
        fixed = self.integers + 1 + len(OpenMP._fields)
        return struct.Struct(f"{8 * fixed}sq?7x{len(self.tensors)}P{len(self.numbers)}d")

    @property
    def traits(self) -> dict[str, str]:
        """The same in words, for a trace."""
        words = {0: "one element", 1: "dense", None: "scattered"}
        named = zip((*self.inputs, *self.program.output_names), self.tensors, strict=True)
        tensors = {name: f"{each.dtype} {words[each.column]}" for name, each in named}
        return {"loop": f"rows over {self.rank} dimensions", **dict.fromkeys(self.numbers, "a number"), **tensors}
