"""What one binary of a loop is compiled for, and what one launch of it takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from phi.compiler.graph import Graph
from phi.core.dtype import DataType
from phi.core.sizes import per_size
from phi.kernels.gpu.lists.spec import Members
from phi.kernels.gpu.rows.spec import Rows
from phi.kernels.lowering.tiling import leaves

VECTOR_BYTES = 16

# How a tensor's offset follows the index on an axis: not at all, one for one, or through sizes and strides.
STILL, LINEAR, GENERAL = range(3)


@dataclass(frozen=True)
class Access:
    """How the tile loop reaches one tensor. An output is summed over the axes on which it is STILL."""

    columns: int
    rows: int
    layers: int
    transposed: bool  # it is fastest along the rows
    vector: int  # elements that follow each other in memory, from a multiple of this many
    drawn: int = 0  # for random draws, how many neighbours come of the same Philox calls; 0 for memory

    def __str__(self) -> str:
        along = "/".join(("still", "linear", "strided")[axis] for axis in (self.columns, self.rows, self.layers))
        return f"{'transposed ' * self.transposed}{along}, {self.vector} at a time"


@dataclass(frozen=True)
class Nest:
    """The tile loop's constants."""

    width: int
    height: int
    column_multiple: int  # of which the number of columns is one
    row_multiple: int
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    sum_types: tuple[str, ...]  # in which each output is summed; empty if it is not
    along: int  # the axis on which a task takes several tiles; -1 for none
    wide: bool  # indices have 64 bits
    loads_ahead: bool  # the next tile is on its way while this one is worked on

    def stays(self, access: Access) -> bool:
        """Whether a task that takes several tiles finds the same elements in each."""
        return self.along >= 0 and (access.columns, access.rows, access.layers)[self.along] == STILL


class LoopSpec(NamedTuple):
    """Sizes, strides and hyper-parameters are run-time arguments, so they are not here.

    Nothing is autotuned, since a trial run would step an optimizer's state more than once.
    """

    program: Graph
    inputs: tuple[str, ...]  # the program's inputs in the loop's order: elements, then cells, then numbers
    elements: tuple[DataType, ...]
    cells: tuple[DataType, ...]  # one-element tensors on the GPU
    outputs: tuple[DataType, ...]
    cell_outputs: tuple[DataType, ...]
    numbers: int
    geometry: Any  # the types of the loop's integers, nested as they are
    shape: int | Nest | Members | Rows  # the elements of a block for the flat loop
    warps: int
    alignment: int = 1  # in bytes, of every `vectorized` tensor
    leads: bool = False  # another loop of the same call comes next
    registers: int = 0  # the most for each thread, or 0 to leave that to the assembler

    @property
    def pointer_groups(self) -> dict[str, tuple[DataType, ...]]:
        """The loop's tuples of pointers, in its order."""
        return {name: getattr(self, name) for name in ("elements", "cells", "outputs", "cell_outputs")}

    @property
    def vectorized(self) -> list[tuple[str, int]]:
        """The group and index of each pointer whose alignment picks the binary."""
        if isinstance(self.shape, Nest | Rows):
            accesses: dict[str, Any] = {"elements": self.shape.reads, "outputs": self.shape.writes}
            return [
                (name, at)
                for name, group in accesses.items()
                for at, each in enumerate(group)
                if each.vector > 1 and not each.drawn
            ]
        return [(name, at) for name in ("elements", "outputs") for at in range(len(self.pointer_groups[name]))]

    @property
    def traits(self) -> dict[str, str]:
        """The same in words, for a trace."""
        names = (*self.inputs[: len(self.elements) + len(self.cells)], *self.program.output_names)
        dtypes = (*self.elements, *self.cells, *self.outputs, *self.cell_outputs)
        nest, loop = self.shape, f"flat, in blocks of {self.shape}"
        if isinstance(nest, Members):  # its pointers are tables, and not the program's arguments
            return {
                "columns": ", ".join(each.dtype for each in (*nest.reads, *nest.writes)),
                "inputs": str(self.inputs),
            }
        traits = dict.fromkeys(self.inputs, "a number") | dict(zip(names, map(str, dtypes), strict=True))
        if isinstance(nest, Nest):
            ranks = [len(axis[-1]) for axis in self.geometry[0]]
            loop = f"tiles of {nest.width} x {nest.height} over {sum(ranks)} dimensions{', 64-bit' * nest.wide}"
        elif isinstance(nest, Rows):
            loop = str(nest)
        if isinstance(nest, Nest | Rows):
            for name, access in (
                *zip(names, nest.reads, strict=False),
                *zip(self.program.output_names, nest.writes, strict=False),
            ):
                traits[name] += f" {access}"
        traits["followed by another loop"] = "yes" if self.leads else "no"
        return {"loop": loop, "alignment": f"{self.alignment} bytes" if self.alignment > 1 else "any", **traits}

    def aligned_to(self, alignment: int) -> "LoopSpec":
        """One binary serves all alignments that allow no wider access."""
        helps = any(self.pointer_groups[name][index].itemsize < alignment for name, index in self.vectorized)
        return self._replace(alignment=alignment if helps else 1)


class LoopPass(NamedTuple):
    """One launch, with the positions of its arguments among those of the call."""

    spec: LoopSpec
    blocks: int
    groups: dict[str, tuple[int, ...]]  # like the spec's pointer groups
    numbers: tuple[int, ...]
    geometry: Any

    @property
    def pointers(self) -> tuple[int, ...]:
        return sum(self.groups.values(), ())

    @property
    def vectorized(self) -> list[int]:
        return [self.groups[name][index] for name, index in self.spec.vectorized]


def back_to_back(passes: Sequence[LoopPass]) -> list[LoopPass]:
    """For passes with no other kernel between them: each but the last `leads`."""
    return [*(work._replace(spec=work.spec._replace(leads=True)) for work in passes[:-1]), *passes[-1:]]


class Extents(NamedTuple):
    """All that depends on a call's sizes, for passes that are launched together."""

    blocks: Sequence[int]  # of each
    integers: Sequence[int]  # the leaves of their geometries, one after another


SizedLaunch = Callable[[Extents, Sequence[torch.Tensor], tuple[int, ...], tuple[Any, ...]], None]


class Frame:
    """A launch whose arguments are given ahead of time."""

    def __init__(self, launch: SizedLaunch, extents: Extents) -> None:
        self._launch, self._extents = launch, extents

    def fill(self, addresses: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
        self._arguments = addresses, numbers

    def start(self) -> None:
        self._launch(self._extents, (), *self._arguments)


def frame_of(launch: SizedLaunch, extents: Extents) -> Frame:
    """For the current stream."""
    frame: Frame = getattr(launch, "frame", partial(Frame, launch))(extents)
    return frame


def extents_of(passes: Sequence[LoopPass]) -> Extents:
    return per_size(Extents, [work.blocks for work in passes], [x for work in passes for x in leaves(work.geometry)])
