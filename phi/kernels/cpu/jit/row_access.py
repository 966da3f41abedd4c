"""Load and store a vector of one row of any view."""

from typing import NamedTuple

from llvmlite import ir

from phi.core.dtype import DataType
from phi.kernels.cpu.jit.arithmetic.conversions import STORED_AS, from_memory, to_memory
from phi.kernels.cpu.jit.arithmetic.expression import I1, I32, I64, POINTER, VOID, Expr, call, constant, select
from phi.kernels.cpu.jit.arithmetic.expression import type_suffix as suffix
from phi.kernels.cpu.jit.llvm import Target
from phi.kernels.cpu.rows.spec import RowMemory


class Lanes(NamedTuple):
    """So many columns from `first` on. Only those of a `mask` exist."""

    first: Expr
    number: int
    mask: Expr | None = None

    @property
    def columns(self) -> Expr:
        ahead = ir.Constant(ir.VectorType(I32, self.number), list(range(self.number)))
        return self.first.to("trunc", I32).splat(self.number) + Expr(self.first.builder, ahead)

    def below(self, limit: Expr | int) -> "Lanes":
        inside = self.columns < (limit if isinstance(limit, int) else limit.to("trunc", I32).splat(self.number))
        return self._replace(mask=inside if self.mask is None else inside & self.mask)

    def partners(self, distance: int) -> Expr:
        columns = self.columns
        if not distance & (distance - 1):
            return columns ^ distance
        return select(columns % (2 * distance) < distance, columns + distance, columns - distance)


class RowView:
    """`start` is the address of the row's column 0, and `stride` counts elements."""

    def __init__(self, memory: RowMemory, start: Expr, stride: Expr, target: Target) -> None:
        self.memory, self.start, self._stride, self._target = memory, start, stride, target
        self._itemsize, self._element = memory.dtype.itemsize, STORED_AS[memory.dtype]

    def scalar(self, dtype: DataType) -> Expr:
        return from_memory(self.start.load(self._element), self.memory.dtype, dtype, self._target)

    def load(self, lanes: Lanes, dtype: DataType) -> Expr:
        """What the mask leaves out is 0."""
        lanes = self._within(lanes)
        if self.memory.column == 1:
            stored = self._run(lanes)
        else:
            stored = self._gathered(lanes.first, lanes.columns - lanes.columns.shuffle([0] * lanes.number), lanes.mask)
        return from_memory(stored, self.memory.dtype, dtype, self._target)

    def load_partners(self, lanes: Lanes, distance: int, width: Expr, dtype: DataType) -> Expr:
        count, limit = lanes.number, width if self.memory.length is None else width.like(self.memory.length)
        if count % (2 * distance) == 0:
            return self.load(lanes, dtype).shuffle([lane ^ distance for lane in range(count)])
        if distance % count == 0:
            first = select(lanes.first % (2 * distance) < distance, lanes.first + distance, lanes.first - distance)
            return self.load(Lanes(first, count).below(limit), dtype)
        partners = lanes.partners(distance)
        stored = self._gathered(width.like(0), partners, partners < limit.to("trunc", I32).splat(count))
        return from_memory(stored, self.memory.dtype, dtype, self._target)

    def store(self, lanes: Lanes, value: Expr) -> None:
        stored, lanes = to_memory(value, self.memory.dtype, self._target), self._within(lanes)
        builder, kind = value.builder, suffix(stored.type)
        if self.memory.column == 1 and lanes.mask is None:
            self._address(lanes.first).store(stored)
        elif self.memory.column == 1:
            assert lanes.mask is not None
            arguments = stored, self._address(lanes.first), constant(builder, I32, 1), lanes.mask
            call(builder, f"llvm.masked.store.{kind}.p0", VOID, *arguments)
        else:
            pointers = self._pointers(lanes.first, lanes.columns - lanes.columns.shuffle([0] * lanes.number))
            arguments = stored, pointers, constant(builder, I32, 1), _or_all(lanes.mask, pointers)
            call(builder, f"llvm.masked.scatter.{kind}.v{lanes.number}p0", VOID, *arguments)

    def _within(self, lanes: Lanes) -> Lanes:
        return lanes if self.memory.length is None else lanes.below(self.memory.length)

    def _address(self, column: Expr) -> Expr:
        return self.start.at((column if self.memory.column == 1 else column * self._stride) * self._itemsize)

    def _run(self, lanes: Lanes) -> Expr:
        address, vector = self._address(lanes.first), ir.VectorType(self._element, lanes.number)
        if lanes.mask is None:
            return address.load(vector)
        arguments = address, constant(address.builder, I32, 1), lanes.mask, constant(address.builder, vector, 0)
        return call(address.builder, f"llvm.masked.load.{suffix(vector)}.p0", vector, *arguments)

    def _pointers(self, first: Expr, ahead: Expr) -> Expr:
        assert ahead.lanes
        steps = ahead.to("sext", I64) * (self._stride * self._itemsize).splat(ahead.lanes)
        return (self._address(first).emit("ptrtoint", I64).splat(ahead.lanes) + steps).to("inttoptr", POINTER)

    def _gathered(self, first: Expr, ahead: Expr, mask: Expr | None) -> Expr:
        pointers, builder, vector = self._pointers(first, ahead), first.builder, ahead.shaped(self._element)
        arguments = pointers, constant(builder, I32, 1), _or_all(mask, pointers), constant(builder, vector, 0)
        return call(builder, f"llvm.masked.gather.{suffix(vector)}.v{ahead.lanes}p0", vector, *arguments)


def _or_all(mask: Expr | None, like: Expr) -> Expr:
    return constant(like.builder, like.shaped(I1), 1) if mask is None else mask
