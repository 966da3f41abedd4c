"""What the loop over rows is compiled for."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from phi.kernels.lowering.tiling import ceil_div

Columns = Literal["still", "dense", "across", "strided"]  # if "across", neighbouring rows lie side by side


class RowTile(NamedTuple):
    """A block holds so many `rows` at a time, each as `chunks` runs of `chunk` columns. Runs have a power of two."""

    chunk: int
    chunks: int
    rows: int
    warps: int
    blocks: int = 0  # that share all rows among them; 0 for one block to each tile
    stages: int = 1  # how many tiles such a block has on their way
    hoists: bool = True  # it loads what all rows share at its start, and not just before each use
    repacks: bool = False  # between passes it holds the inputs as they were loaded, and nothing that came of them

    @property
    def columns(self) -> int:
        return self.chunk * self.chunks

    def tasks(self, rows: int, beside: int, accumulates: bool) -> int:
        """Blocks that leave sums are as many for any number of rows, so that one binary adds those up."""
        if not self.blocks:
            return ceil_div(rows, self.rows)
        most = max(self.blocks // beside, 1)
        return most if accumulates else min(most, ceil_div(rows, self.rows))


@dataclass(frozen=True)
class RowAccess:
    """How the loop reaches one tensor. All of its strides but a dense column's are passed in units of `vector`."""

    columns: Columns
    moves: bool  # from row to row
    repeats: bool  # it moves, but many rows share each of its own
    vector: int
    offset: int
    length: int | None
    swapped: bool
    drawn: bool
    accumulated: bool

    def __str__(self) -> str:
        return f"{self.columns}{'' if self.moves else ', the same in each row'}, {self.vector} at a time"


@dataclass(frozen=True)
class Rows:
    """Its integers are `Counts`, a divisor for each dimension but the last, and each tensor's strides.

    Those are of its columns, its tasks and its rows.
    """

    tile: RowTile
    reads: tuple[RowAccess, ...]
    writes: tuple[RowAccess, ...]
    rank: int
    width_unit: int  # in which the width is passed
    is_ragged: bool  # a row ends within a tile
    in_parts: bool
    distance: int  # of the partners of a swap
    wide: bool  # indices have 64 bits

    def in_one_stage(self) -> "Rows":
        return replace(self, tile=self.tile._replace(stages=1))

    def __str__(self) -> str:
        tile, traits = self.tile, {"in parts": self.in_parts, "ragged": self.is_ragged, "64-bit": self.wide}
        held = f"{tile.rows} rows of {tile.columns} over {self.rank} dimensions"
        return ", ".join((held, *(name for name, holds in traits.items() if holds)))


class Counts(NamedTuple):
    width: int
    whole_width: int  # that the function sees, also where a pass combines parts
    parts: int
    tasks: int
    span: int
