"""The running sums of one output of the tile loop. Those of floats are float64, however long they get."""

from llvmlite import ir

from phi.core.dtype import DataType
from phi.kernels.cpu.jit.conversions import COMPUTED_AS, cast
from phi.kernels.cpu.jit.expression import F64, I8, Expr, constant, counting, select, stack_memory
from phi.kernels.cpu.loop_spec import Memory
from phi.kernels.cpu.tile_geometry import SUM_BYTES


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
        self.zeros = constant(pitch.builder, self._vector, 0)

    def clear(self) -> None:
        with counting(self._count.like(0), self._count, self._lanes) as index:
            self._memory.at(index * self._itemsize).store(self.zeros)

    def plus(self, totals: Expr, terms: Expr, mask: Expr | None = None) -> Expr:
        terms = cast(terms, self._element)
        terms = terms if mask is None else select(mask, terms, 0)
        return totals | terms if self._element == I8 else totals + terms

    def read(self, row: Expr, column: Expr) -> Expr:
        """One sum if the columns are summed, and else a vector of them."""
        return self._at(row, column).load(self._element if self.over_columns else self._vector)

    def add(self, row: Expr, column: Expr, terms: Expr) -> None:
        """Where the columns are kept, lanes past a row's end land in padding."""
        if self.over_columns:
            while terms.lanes and terms.lanes > 1:
                terms = self.plus(*terms.halves())
            terms = terms.emit("bitcast", terms.element)
        self._at(row, column).store(self.plus(self.read(row, column), terms))

    def _at(self, row: Expr, column: Expr) -> Expr:
        index = (row.like(0) if self.over_rows else row * self._pitch) + (0 if self.over_columns else column)
        return self._memory.at(index * self._itemsize)
