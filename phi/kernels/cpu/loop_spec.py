"""What one binary of a CPU loop is generated for, and how a call's arguments reach it."""

import struct
from enum import Enum
from typing import Any, NamedTuple

from phi.compiler.graph import Graph
from phi.core.dtype import DataType
from phi.kernels.cpu.isa import InstructionSet
from phi.kernels.cpu.threads import OpenMP
from phi.kernels.lowering.tiling import leaves

# The binary takes one block of 8-byte slots: its geometry, these, the tensors' addresses, and the numbers as float64.
# `units` are elements for the flat loop, and tasks for the tile loop.
HEADER = ("units", *OpenMP._fields, "threads", "flush")


class Reach(Enum):
    """How a row of a tile lies in memory."""

    DENSE = "dense"
    ONE_ELEMENT = "one element"  # an input is broadcast along it, or an output is summed
    TRANSPOSED = "transposed"  # the columns are dense instead
    SCATTERED = "scattered"
    PER_BLOCK = "one element for each block"

    @property
    def is_staged(self) -> bool:
        return self in (Reach.TRANSPOSED, Reach.SCATTERED)


class Memory(NamedTuple):
    """An argument in memory. In place, an output has the pointer of its input."""

    pointer: int
    dtype: DataType
    streamed: bool  # the loop walks through it; otherwise only its first element is used
    reach: Reach = Reach.DENSE
    summed: tuple[bool, ...] = (False, False, False)  # over the columns, the rows and the layers
    drawn: bool = False  # the pointer leads to a seed and an offset, and the elements are Philox's draws


class LoopSpec(NamedTuple):
    """Sizes, strides, alignments and hyper-parameters are run-time arguments, so they are not here."""

    program: Graph
    inputs: tuple[tuple[str, Memory], ...]
    outputs: tuple[Memory, ...]  # in the program's order
    pointers: int
    numbers: tuple[str, ...]
    prefetch: bool
    interleave: bool
    geometry: Any = ()  # the tile loop's, with None for each integer; empty for the flat loop
    along: int = 0  # the axis on which a task takes several tiles

    @property
    def streams(self) -> list[Memory]:
        everything = (*(memory for _, memory in self.inputs), *self.outputs)
        return [memory for memory in dict.fromkeys(everything) if memory.streamed]

    @property
    def block(self) -> struct.Struct:
        """Packs `fixed_slots`, the rest of the header, the addresses and the numbers."""
        fixed = len(leaves(self.geometry)) + 1 + len(OpenMP._fields)
        return struct.Struct(f"{8 * fixed}sq?7x{self.pointers}P{len(self.numbers)}d")


def traits_of(spec: LoopSpec, isa: InstructionSet) -> dict[str, str]:
    """The same in words, for a trace."""
    named = (*spec.inputs, *zip(spec.program.output_names, spec.outputs, strict=False))
    return {
        "instruction set": isa.name,
        "loop": f"tiles over {len(leaves(spec.geometry))} sizes and strides" if spec.geometry else "flat",
        "size": "large" if spec.prefetch else "small",
        "in place": "yes"
        if {each.pointer for _, each in spec.inputs} & {each.pointer for each in spec.outputs}
        else "no",
        **dict.fromkeys(spec.numbers, "a number"),
        **{name: f"{each.dtype} {'summed' if any(each.summed) else each.reach.value}" for name, each in named},
    }


def fixed_slots(*values: int) -> bytes:
    """Those that are the same for all calls of one size: the geometry's leaves, the units, and OpenMP's."""
    return struct.pack(f"{len(values)}Q", *values)


class ListSpec(NamedTuple):
    """For the many-tensor loop. A `Memory`'s pointer is its column of the table."""

    scalars: LoopSpec  # its outputs are those that have a column; a pointer past the columns is a slot
    elements: LoopSpec  # its numbers are a member's slots, which `scalars` fills
    columns: int
    has_scales: bool = False  # in any round, so that elements count as if rows were padded to whole blocks

    @property
    def block(self) -> struct.Struct:
        """Packs the header, the table, the scratch memory, the number of members, a block's size, and the numbers."""
        return struct.Struct(f"{len(HEADER) + 4}Q{len(self.scalars.numbers)}d")
