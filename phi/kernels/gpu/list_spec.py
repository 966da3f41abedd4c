"""What the loops over a table of members are compiled for.

The table is int64 and column-major: a column of addresses for each list, and then each member's elements, first block
and seed.
"""

from dataclasses import dataclass
from typing import NamedTuple

SIZES, FIRST_BLOCKS, SEEDS = range(3)  # the columns after the addresses
DRAWN = -1  # in place of a column


class Column(NamedTuple):
    number: int
    dtype: str


@dataclass(frozen=True)
class Members:
    """The loop that works out each member's scalars. Its functor takes and gives columns first, and then slots."""

    block: int
    columns: int = 0
    slots: int = 0
    reads: tuple[Column, ...] = ()
    writes: tuple[Column, ...] = ()
    slot_reads: tuple[int, ...] = ()
    slot_writes: tuple[int, ...] = ()
    drawn: bool = False  # slot 0 is the seed and slot 1 the offset, both int64


@dataclass(frozen=True)
class Elements(Members):
    """The loop over all elements. Without `writes`, each block leaves the sum of the functor's result."""


@dataclass(frozen=True)
class Total(Members):
    """The loop that adds those sums up in one block, and gives the functor their total."""
