"""What the loops over a table of members are compiled for.

The table is int64 and column-major: a column of addresses for each list, one of float64 bits for each number that
differs by member, and then each member's elements, first block, width and seed. A column of guides has, for equal runs
of blocks, the first member that each reaches, and in the upper half how many. Scratch memory has each member's slots,
and then each block's partial results.
"""

from dataclasses import dataclass
from typing import NamedTuple

from phi.compiler.blocks import LANE
from phi.kernels.lowering.buckets import DRAWS

SIZES, FIRST_BLOCKS, WIDTHS, GUIDES, SEEDS = range(5)  # the columns after the addresses and numbers
DRAWN, LANES = -1, -2  # in place of a column


class Column(NamedTuple):
    number: int
    dtype: str
    has_scales: bool = False  # one for each block of `compiler/blocks.py`


NOT_IN_MEMORY = {DRAWS: Column(DRAWN, "uint16"), LANE: Column(LANES, "int32")}


@dataclass(frozen=True)
class Members:
    """The loop that works out each member's scalars. Its functor takes and gives columns first, and then slots."""

    block: int
    addresses: int = 0  # columns
    columns: int = 0  # those and the numbers'
    slots: int = 0
    reads: tuple[Column, ...] = ()
    writes: tuple[Column, ...] = ()
    slot_reads: tuple[int, ...] = ()
    slot_writes: tuple[int, ...] = ()
    drawn: bool = False  # slot 0 is the seed and slot 1 the offset, both int64
    has_scales: bool = False  # a member's elements count as if its rows were padded to whole blocks
    fetches: bool = False  # it brings the table up to date
    maxima: tuple[bool, ...] = ()  # for each reduction; the others are sums


@dataclass(frozen=True)
class Elements(Members):
    """The loop over all elements. With reductions, each block leaves its partial results."""


@dataclass(frozen=True)
class MemberTotals(Members):
    """The loop that reduces those to slots, with a block for each member."""


@dataclass(frozen=True)
class Total(Members):
    """The loop that adds all partial sums up in one block, and gives the functor their total."""


@dataclass(frozen=True)
class Ranks(Members):
    """The loop that sorts a few ids, by counting for each those that go before it."""


@dataclass(frozen=True)
class LazyRows(Members):
    """The loop over the rows of one sparse grad. It has no table, and a column is a place among its pointers."""
