"""One step of a loop: load a vector of each input, run the functor in registers, and store each output."""

import math
from collections.abc import Callable, Iterable

from llvmlite import ir

from phi.compiler.blocks import BLOCK, LANE
from phi.core.dtype import DataType
from phi.kernels.cpu.jit.arithmetic.conversions import (
    COMPUTED_AS,
    STORED_AS,
    cast,
    from_bfloat16_pairs,
    from_memory,
    to_bfloat16_pairs,
    to_memory,
)
from phi.kernels.cpu.jit.arithmetic.expression import (
    CACHE_LINE,
    F32,
    I32,
    VOID,
    Expr,
    call,
    constant,
    prefetch_line,
    select,
    type_suffix,
)
from phi.kernels.cpu.jit.arithmetic.operations import apply
from phi.kernels.cpu.jit.llvm import Target
from phi.kernels.cpu.loop_spec import LoopSpec, Memory, Reach

_REGISTERS_PER_VALUE = 2  # so that a half type fills one
# A CPU's own prefetcher stops at each page. On a Zen 3 and a Xeon, 512 to 2,048 bytes did about equally well.
_PREFETCH_BYTES = 1024


class VectorStep:
    """Built in the threads' function, and there spreads the scalars over the lanes. `carry` brings one there."""

    def __init__(
        self,
        spec: LoopSpec,
        scalars: dict[int, Expr],
        builder: ir.IRBuilder,
        carry: Callable[[Expr], Expr],
        target: Target,
    ) -> None:
        self._builder, self._carry = builder, carry
        self._steps = steps = spec.program.instructions
        self._target = target
        self._inputs = {name: memory for name, memory in spec.inputs if memory.streamed}
        computed = zip(spec.outputs, spec.program.outputs, strict=True)
        self._outputs = {memory: index for memory, (_, index) in computed if memory.streamed}

        wide = any(step.per_element and step.dtype.itemsize == 8 for step in steps)
        self.lanes = _REGISTERS_PER_VALUE * target.isa.vector_bytes // (8 if wide else 4)
        if any(memory.reach is Reach.PER_BLOCK for memory in spec.streams):
            self.lanes = max(self.lanes, BLOCK)
        all_bfloat16 = all(memory.dtype is DataType.BFLOAT16 and not any(memory.summed) for memory in spec.streams)
        self._in_pairs = all_bfloat16 and not wide

        used = spec.program.element_operands
        self._scalars = {index: self._spread(scalar, index) for index, scalar in scalars.items() if index in used}
        self._fills = {  # rounded by the caller, which never flushes
            memory: carry(to_memory(scalars[index], memory.dtype, target)).splat(self.lanes)
            for memory, index in self._outputs.items()
            if index in scalars
        }

    def prefetch(self, starts: dict[Memory, Expr], index: Expr) -> None:
        for memory, start in starts.items():
            address = address_of(memory, start, index)
            for line in range(0, self.lanes * memory.dtype.itemsize, CACHE_LINE):
                prefetch_line(address.at(line))

    def first_lanes(self, count: Expr) -> Expr:
        lane = Expr(count.builder, ir.Constant(ir.VectorType(I32, self.lanes), list(range(self.lanes))))
        return lane < count.to("trunc", I32).splat(self.lanes)

    def emit(self, starts: dict[Memory, Expr], index: Expr, mask: Expr | None = None) -> dict[Memory, Expr]:
        """Only the lanes of a `mask` are touched in memory. Returns the terms of the outputs that are summed."""
        loaded = {name: self._load(memory, starts[memory], index, mask) for name, memory in self._inputs.items()}
        values = dict(self._scalars)
        for at, step in enumerate(self._steps):
            if step.text == LANE:
                lanes = ir.Constant(ir.VectorType(I32, self.lanes), [lane % BLOCK for lane in range(self.lanes)])
                values[at] = (
                    Expr(self._builder, lanes) if mask is None else select(mask, Expr(self._builder, lanes), -1)
                )
            elif step.per_element and step.operation == "input":
                values[at] = self._widened(loaded[step.text], step.text, step.dtype)
            elif step.per_element:
                values[at] = apply(step, [values[operand] for operand in step.operands], self._target)
        for memory, at in self._outputs.items():
            if not any(memory.summed):
                stored = (
                    self._fills[memory] if memory in self._fills else self._stored(at, memory.dtype, loaded, values)
                )
                store_vector(
                    address_of(memory, starts[memory], index), _held(memory, stored), mask and _held(memory, mask)
                )
        return {memory: values[at] for memory, at in self._outputs.items() if any(memory.summed)}

    def _load(self, memory: Memory, start: Expr, index: Expr, mask: Expr | None) -> Expr:
        if memory.reach is Reach.ONE_ELEMENT:
            return start.load(STORED_AS[memory.dtype]).splat(self.lanes)
        sharing = BLOCK if memory.reach is Reach.PER_BLOCK else 1
        address, vector = (
            address_of(memory, start, index),
            ir.VectorType(STORED_AS[memory.dtype], self.lanes // sharing),
        )
        if mask is None or memory.reach.is_staged:  # a buffer's rows are padded
            loaded = address.load(vector)
        else:
            arguments = constant(address.builder, I32, 1), _held(memory, mask), constant(address.builder, vector, 0)
            loaded = call(address.builder, f"llvm.masked.load.{type_suffix(vector)}.p0", vector, address, *arguments)
        return loaded.shuffle([lane // sharing for lane in range(self.lanes)]) if sharing > 1 else loaded

    def _spread(self, scalar: Expr, index: int) -> Expr:
        if self._steps[index].operation == "constant":
            return constant(self._builder, ir.VectorType(scalar.type, self.lanes), self._steps[index].number)
        if self._in_pairs and scalar.is_float:
            scalar = select(scalar != scalar, math.nan, scalar)  # rounding could carry any other NaN into a number
        return self._carry(scalar).splat(self.lanes)

    def _widened(self, stored: Expr, name: str, dtype: DataType) -> Expr:
        if self._in_pairs:
            return cast(from_bfloat16_pairs(stored), COMPUTED_AS[dtype])
        return from_memory(stored, self._inputs[name].dtype, dtype, self._target)

    def _stored(self, at: int, dtype: DataType, loaded: dict[str, Expr], values: dict[int, Expr]) -> Expr:
        """An input that passes through, as in a skipped step, keeps its bits even while denormals are flushed."""
        step = self._steps[at]
        is_input = step.per_element and step.operation == "input"
        if is_input and self._inputs[step.text].dtype is dtype and dtype.itemsize <= step.dtype.itemsize:
            return loaded[step.text]
        if step.per_element and step.operation == "where" and not self._steps[step.operands[0]].per_element:
            condition, *sides = step.operands
            return select(values[condition], *(self._stored(side, dtype, loaded, values) for side in sides))
        if self._in_pairs:
            return to_bfloat16_pairs(cast(values[at], F32))
        return to_memory(values[at], dtype, self._target)


def address_of(memory: Memory, start: Expr, index: Expr) -> Expr:
    return start.at(
        (index >> BLOCK.bit_length() - 1 if memory.reach is Reach.PER_BLOCK else index) * memory.dtype.itemsize
    )


def _held(memory: Memory, vector: Expr) -> Expr:
    """The lanes that have an element of their own in memory."""
    return vector.shuffle(range(0, vector.lanes or 0, BLOCK)) if memory.reach is Reach.PER_BLOCK else vector


def prefetch_distance(streams: Iterable[Memory]) -> int:
    """In elements."""
    return _PREFETCH_BYTES // max(memory.dtype.itemsize for memory in streams)


def store_vector(address: Expr, value: Expr, mask: Expr | None) -> None:
    if mask is None:
        # LLVM would make a masked store of `where(c, old, new)`, which on a Zen 3 slows the loop to under half.
        address.store(value.intrinsic("arithmetic.fence") if value.is_float else value)
    else:
        arguments = value, address, constant(address.builder, I32, 1), mask
        call(address.builder, f"llvm.masked.store.{type_suffix(value.type)}.p0", VOID, *arguments)
