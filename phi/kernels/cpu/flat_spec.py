"""What one binary of the CPU's flat loop is generated for, and how a call's arguments reach it."""

import struct
from typing import NamedTuple

from phi.core.dtype import DataType
from phi.functor import Program
from phi.kernels.cpu.threads import OpenMP

# The binary takes one block of 8-byte slots: these, then the tensors' addresses, then the numbers as float64.
HEADER = ("numel", *OpenMP._fields, "threads", "flush")
_FIXED = struct.Struct(f"{1 + len(OpenMP._fields)}Q")


class Memory(NamedTuple):
    """An argument in memory. In place, an output has the pointer of its input."""

    pointer: int
    dtype: DataType
    streamed: bool  # it has the call's number of elements; otherwise only its first is used


class FlatSpec(NamedTuple):
    """Sizes, alignments and hyper-parameters are run-time arguments, so they are not here."""

    program: Program
    inputs: tuple[tuple[str, Memory], ...]
    outputs: tuple[Memory, ...]  # in the program's order
    pointers: int
    numbers: tuple[str, ...]
    prefetch: bool
    interleave: bool

    @property
    def block(self) -> struct.Struct:
        """Packs `fixed_header`, the rest of the header, the addresses and the numbers."""
        return struct.Struct(f"{_FIXED.size}sq?7x{self.pointers}P{len(self.numbers)}d")


def fixed_header(numel: int, runtime: OpenMP | None) -> bytes:
    """The slots that are the same for all calls of a plan."""
    return _FIXED.pack(numel, *(runtime or OpenMP()))
