"""Copy a tile between a view and a dense buffer on the stack, so that the functor always runs on whole vectors."""

from typing import NamedTuple

from llvmlite import ir

from phi.kernels.cpu.jit.arithmetic.expression import Expr, Term, counting

_BLOCK = 8  # rows and columns that are transposed in registers


class Window(NamedTuple):
    """Two dimensions of memory. Steps count bytes."""

    origin: Expr
    row_step: Term
    column_step: Term

    def at(self, row: Expr, column: Expr) -> Expr:
        return self.origin.at(row * self.row_step + column * self.column_step)

    @property
    def transposed(self) -> "Window":
        return Window(self.origin, self.column_step, self.row_step)


def copy_elements(target: Window, source: Window, rows: Expr, columns: Expr, itemsize: int) -> None:
    _copy_part(target, source, (rows.like(0), rows), (rows.like(0), columns), itemsize)


def copy_transposing(target: Window, source: Window, rows: Expr, columns: Expr, itemsize: int) -> None:
    """The rows of `source` are dense, and the columns of `target`."""
    vector = ir.VectorType(ir.IntType(8 * itemsize), _BLOCK)
    zero, whole_rows, whole_columns = rows.like(0), rows & -_BLOCK, columns & -_BLOCK
    with counting(zero, whole_rows, _BLOCK) as row, counting(zero, whole_columns, _BLOCK) as column:
        lines = [source.at(row + line, column).load(vector) for line in range(_BLOCK)]
        for line, values in enumerate(_transposed(lines)):
            target.at(row, column + line).store(values)
    _copy_part(target.transposed, source.transposed, (whole_columns, columns), (zero, whole_rows), itemsize)
    _copy_part(target, source, (whole_rows, rows), (zero, columns), itemsize)


def _copy_part(
    target: Window, source: Window, rows: tuple[Expr, Expr], columns: tuple[Expr, Expr], itemsize: int
) -> None:
    with counting(*rows) as row, counting(*columns) as column:
        target.at(row, column).store(source.at(row, column).load(ir.IntType(8 * itemsize)))


def _transposed(lines: list[Expr]) -> list[Expr]:
    """Swap single elements, pairs and then halves across the diagonal. Only the last leaves a 128-bit lane."""
    for distance in (1, 2, 4):
        keep = [lane - distance + _BLOCK if lane & distance else lane for lane in range(_BLOCK)]
        give = [lane + distance for lane in keep]
        lines = [
            lines[line - distance].shuffle(give, lines[line])
            if line & distance
            else lines[line].shuffle(keep, lines[line + distance])
            for line in range(_BLOCK)
        ]
    return lines
