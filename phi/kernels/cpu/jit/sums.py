"""The running sums of one output of the tile loop. Those of floats are float64, however long they get.

Widening each float32 term would take longer than reading it, so a few are added up first.
"""

from llvmlite import ir

from phi.core.dtype import DataType
from phi.kernels.cpu.jit.arithmetic.conversions import COMPUTED_AS, cast
from phi.kernels.cpu.jit.arithmetic.expression import F32, F64, I8, Expr, constant, counting, select, stack_memory
from phi.kernels.cpu.loop_spec import Memory
from phi.kernels.cpu.tile_geometry import GROUP_BYTES, SUM_BYTES

GROUP = 8  # terms


class Sums:
    """One on the stack for each column and row of a tile that the output keeps."""

    def __init__(self, memory: Memory, dtype: DataType, pitch: Expr, height: Expr, lanes: int) -> None:
        self.over_columns, self.over_rows, _ = memory.summed
        self._element = F64 if dtype.is_floating else I8 if dtype is DataType.BOOL else COMPUTED_AS[dtype]
        self._itemsize = SUM_BYTES if dtype.is_floating else dtype.itemsize
        self._vector = ir.VectorType(self._element, lanes)
        self._lanes = lanes
        self._pitch = pitch.like(1) if self.over_columns else pitch
        self._count = self._pitch if self.over_rows else self._pitch * height
        self._memory = stack_memory(pitch.builder, (self._count + lanes) * self._itemsize)
        self.zeros = self.empty_group = constant(pitch.builder, self._vector, 0)
        self._groups = None  # of the latest rows, for each column
        if dtype is DataType.FLOAT32:
            self.empty_group = constant(pitch.builder, ir.VectorType(F32, lanes), 0)
            if self.over_rows and not self.over_columns:
                self._groups = stack_memory(pitch.builder, (pitch + lanes) * GROUP_BYTES)

    def clear(self) -> None:
        with counting(self._count.like(0), self._count, self._lanes) as index:
            self._memory.at(index * self._itemsize).store(self.zeros)
            if self._groups is not None:
                self._groups.at(index * GROUP_BYTES).store(self.empty_group)

    def end_row(self, row: Expr, height: Expr) -> None:
        """After a group of rows, and after a tile's last, their sums join the running ones."""
        if self._groups is None:
            return
        is_due = ((row & (GROUP - 1)) == GROUP - 1) | (row + 1 == height)
        with row.builder.if_then(is_due.value), counting(row.like(0), self._pitch, self._lanes) as column:
            group = self._groups.at(column * GROUP_BYTES)
            self._at(row, column).store(self.plus(self.read(row, column), group.load(self.empty_group.type)))
            group.store(self.empty_group)

    def plus(self, totals: Expr, terms: Expr, mask: Expr | None = None) -> Expr:
        terms = cast(terms, totals.element)
        terms = terms if mask is None else select(mask, terms, 0)
        return totals | terms if self._element == I8 else totals + terms

    def read(self, row: Expr, column: Expr) -> Expr:
        """One sum if the columns are summed, and else a vector of them."""
        return self._at(row, column).load(self._element if self.over_columns else self._vector)

    def add(self, row: Expr, column: Expr, terms: Expr) -> None:
        """Where the columns are kept, lanes past a row's end land in padding."""
        if self._groups is not None:
            group = self._groups.at(column * GROUP_BYTES)
            group.store(group.load(terms.type) + terms)
            return
        if self.over_columns:
            while terms.lanes and terms.lanes > 1:
                terms = self.plus(*terms.halves())
            terms = terms.emit("bitcast", terms.element)
        self._at(row, column).store(self.plus(self.read(row, column), terms))

    def _at(self, row: Expr, column: Expr) -> Expr:
        index = (row.like(0) if self.over_rows else row * self._pitch) + (0 if self.over_columns else column)
        return self._memory.at(index * self._itemsize)
