"""Random draws for the tile and many-tensor loops, which address them as if they lay in memory."""

from llvmlite import ir

from phi.kernels.cpu.jit.arithmetic.expression import I16, I64, Expr, counting, stack_memory
from phi.kernels.cpu.jit.llvm import Target
from phi.kernels.cpu.jit.staging import Window
from phi.kernels.lowering.philox import DRAWS_PER_BLOCK, philox

_DRAW_BYTES = 2
_REGISTERS_PER_WORD = 2  # so that one multiplies while the other waits


class DrawCache:
    """Holds the latest batches of draws on the stack. Short rows that follow each other then share a batch."""

    def __init__(self, pair: Expr, longest_run: Expr, target: Target) -> None:
        builder = self._builder = pair.builder
        self._lanes = _REGISTERS_PER_WORD * target.isa.vector_bytes // 8
        self._batch = self._lanes * DRAWS_PER_BLOCK
        self._memory = stack_memory(builder, (longest_run + 2 * self._batch) * _DRAW_BYTES)
        self._start, self._stop = stack_memory(builder, 8), stack_memory(builder, 8)
        self.restart(pair)

    def restart(self, pair: Expr) -> None:
        """From here on, the draws are those of this seed and offset."""
        self._origin = pair.emit("ptrtoint", I64)
        self._seed, self._offset = (pair.at(at).load(I64).splat(self._lanes) for at in (0, 8))
        for bound in (self._start, self._stop):
            bound.store(self._origin.like(0))

    def run(self, address: Expr, count: Expr) -> Expr:
        """Where to find so many draws, from the one at `address` on."""
        index = (address.emit("ptrtoint", I64) - self._origin) >> 1
        missing = (index < self._start.load(I64)) | (index + count > self._stop.load(I64))
        with self._builder.if_then(missing.value):
            self._draw(index & -self._batch, (index + count + (self._batch - 1)) & -self._batch)
        return self._memory.at((index - self._start.load(I64)) * _DRAW_BYTES)

    def fill(self, buffer: Window, view: Window, rows: Expr, columns: Expr) -> None:
        """For a tile whose rows are not runs of draws. Its columns nearly always are."""
        with counting(rows.like(0), columns) as column, counting(rows.like(0), rows) as row:
            buffer.at(row, column).store(self.run(view.at(row, column), rows.like(1)).load(I16))

    def _draw(self, start: Expr, stop: Expr) -> None:
        lanes = self._lanes
        ahead = Expr(self._builder, ir.Constant(ir.VectorType(I64, lanes), list(range(lanes))))
        with counting(start, stop, self._batch) as index:
            lower, upper = philox((index // DRAWS_PER_BLOCK).splat(lanes) + ahead, self._seed, self._offset)
            blocks = lower.shuffle([lane // 2 + lanes * (lane % 2) for lane in range(2 * lanes)], upper)
            self._memory.at((index - start) * _DRAW_BYTES).store(blocks)
        self._start.store(start)
        self._stop.store(stop)
