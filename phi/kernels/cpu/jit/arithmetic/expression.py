"""LLVM values with Python's operators, so that generated arithmetic reads like arithmetic."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Union

from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
CACHE_LINE = 64
POINTER, VOID = ir.PointerType(), ir.VoidType()

Term = Union["Expr", float]


def _binary(on_integers: str | None, on_floats: str | None = None) -> Callable[["Expr", Term], "Expr"]:
    def emit(left: "Expr", right: Term) -> "Expr":
        return left.emit((on_floats if left.is_float else on_integers) or "", left.like(right).value)

    return emit


def _comparison(symbol: str) -> Callable[["Expr", Term], "Expr"]:
    def emit(left: "Expr", right: Term) -> "Expr":
        on_floats = left.builder.fcmp_unordered if symbol == "!=" else left.builder.fcmp_ordered
        compare = on_floats if left.is_float else left.builder.icmp_signed
        return Expr(left.builder, compare(symbol, left.value, left.like(right).value))

    return emit


class Expr:
    """A scalar or a vector. A Python number beside it takes its type. Integers are signed, but `>>` shifts in zeros."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value
        self.type = value.type
        self.lanes: int | None = self.type.count if isinstance(self.type, ir.VectorType) else None
        self.element = self.type.element if self.lanes else self.type
        self.is_float = self.element in (F16, F32, F64)

    __add__, __sub__, __mul__ = _binary("add", "fadd"), _binary("sub", "fsub"), _binary("mul", "fmul")
    __truediv__, __floordiv__, __mod__ = _binary(None, "fdiv"), _binary("sdiv"), _binary("srem")
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> "Expr":
        return self.emit("fneg") if self.is_float else self.like(0) - self

    def __invert__(self) -> "Expr":
        return self ^ -1

    def __abs__(self) -> "Expr":
        return self.intrinsic("fabs")

    def emit(self, instruction: str, *operands: object) -> "Expr":
        return Expr(self.builder, getattr(self.builder, instruction)(self.value, *operands))

    def like(self, term: Term) -> "Expr":
        return term if isinstance(term, Expr) else constant(self.builder, self.type, term)

    def shaped(self, element: ir.Type) -> ir.Type:
        """The type with this one's lanes, and another element."""
        return ir.VectorType(element, self.lanes) if self.lanes else element

    def to(self, instruction: str, element: ir.Type) -> "Expr":
        """Apply one of LLVM's casts to each lane."""
        return self.emit(instruction, self.shaped(element))

    def bits(self) -> "Expr":
        return self.to("bitcast", {F16: I16, F32: I32, F64: I64}[self.element])

    def intrinsic(self, name: str, *others: Term) -> "Expr":
        """Call an intrinsic whose arguments and result all have this one's type."""
        return call(self.builder, f"llvm.{name}.{type_suffix(self.type)}", self.type, self, *map(self.like, others))

    def shuffle(self, lanes: Sequence[int], other: "Expr | None" = None) -> "Expr":
        """Pick lanes by index, from this vector followed by `other`."""
        indices = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self.emit("shuffle_vector", (self if other is None else other).value, indices)

    def halves(self) -> tuple["Expr", "Expr"]:
        assert self.lanes
        return self.shuffle(range(self.lanes // 2)), self.shuffle(range(self.lanes // 2, self.lanes))

    def joined(self, upper: "Expr") -> "Expr":
        assert self.lanes
        return self.shuffle(range(2 * self.lanes), upper)

    def splat(self, lanes: int) -> "Expr":
        return self.emit("bitcast", ir.VectorType(self.type, 1)).shuffle([0] * lanes)

    def at(self, offset: Term) -> "Expr":
        """This pointer, moved on by so many bytes."""
        index = offset.value if isinstance(offset, Expr) else I64(offset)
        return Expr(self.builder, self.builder.gep(self.value, [index], source_etype=I8))

    def load(self, loaded: ir.Type) -> "Expr":
        return Expr(self.builder, self.builder.load(self.value, typ=loaded, align=1))

    def store(self, stored: "Expr") -> None:
        self.builder.store(stored.value, self.value, align=1)


def constant(builder: ir.IRBuilder, of_type: ir.Type, number: float) -> Expr:
    if isinstance(of_type, ir.VectorType):
        return Expr(builder, ir.Constant(of_type, [constant(builder, of_type.element, number).value] * of_type.count))
    if isinstance(of_type, ir.IntType):
        return Expr(builder, of_type(int(number)))
    return Expr(builder, of_type(ctypes.c_float(number).value if of_type == F32 else float(number)))  # may become inf


def select(condition: Expr, if_true: Term, if_false: Term) -> Expr:
    typed = if_true if isinstance(if_true, Expr) else if_false
    assert isinstance(typed, Expr)
    return condition.emit("select", typed.like(if_true).value, typed.like(if_false).value)


def type_suffix(of_type: ir.Type) -> str:
    """The type as it is spelled in an intrinsic's name."""
    if isinstance(of_type, ir.VectorType):
        return f"v{of_type.count}{type_suffix(of_type.element)}"
    return str(of_type.intrinsic_name)


def call(builder: ir.IRBuilder, function: str | Expr, result: ir.Type, *arguments: Expr) -> Expr:
    """Call a function by its name or at its address."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    if isinstance(function, Expr):
        callee = builder.inttoptr(function.value, signature.as_pointer())
    else:
        callee = builder.module.globals.get(function) or ir.Function(builder.module, signature, function)
    return Expr(builder, builder.call(callee, [argument.value for argument in arguments]))


def prefetch_line(address: Expr) -> None:
    """Into the nearest cache, for reading. Any address will do."""
    call(address.builder, "llvm.prefetch.p0", VOID, address, *(constant(address.builder, I32, x) for x in (0, 3, 1)))


def define(module: ir.Module, name: str) -> Expr:
    """Start the function `void name(ptr)`. Returns its argument."""
    function = ir.Function(module, ir.FunctionType(VOID, [POINTER]), name)
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    return Expr(builder, function.args[0])


def stack_memory(builder: ir.IRBuilder, size: Term) -> Expr:
    """So many bytes, until the function returns."""
    if isinstance(size, Expr):
        memory = builder.alloca(I8, size.value)
    else:
        with builder.goto_entry_block():
            memory = builder.alloca(ir.ArrayType(I8, size))
    memory.align, memory.type = 16, POINTER  # llvmlite would tie the pointer to one type of contents
    return Expr(builder, memory)


@contextmanager
def counting(start: Expr, stop: Term, step: Term = 1) -> Iterator[Expr]:
    """Generate `for index in range(start, stop, step)`."""
    builder, before = start.builder, start.builder.block
    body, after = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch((start < stop).value, body, after)
    builder.position_at_end(body)
    index = Expr(builder, builder.phi(start.type))
    yield index
    following = index + step
    index.value.add_incoming(start.value, before)
    index.value.add_incoming(following.value, builder.block)
    builder.cbranch((following < stop).value, body, after)
    builder.position_at_end(after)


def folding(
    start: Expr, stop: Expr, step: int, initial: Sequence[Expr], body: Callable[[Expr, list[Expr]], Sequence[Expr]]
) -> list[Expr]:
    """A `counting` loop whose body takes some values and gives their next ones. Returns the last."""
    builder, before = start.builder, start.builder.block
    with counting(start, stop, step) as index:
        current = [Expr(builder, builder.phi(value.type)) for value in initial]
        following, last_block = body(index, current), builder.block
    final = [Expr(builder, builder.phi(value.type)) for value in initial]
    for first, last, *merged in zip(initial, following, current, final, strict=True):
        for each in merged:
            each.value.add_incoming(first.value, before)
            each.value.add_incoming(last.value, last_block)
    return final


def last_index(count: Expr, holds: Callable[[Expr], Expr]) -> Expr:
    """Generate a bisection: the last index below `count` for which a test holds, given that it holds for 0."""
    bits = count.like(64) - count.emit("ctlz", I1(0))

    def refine(done: Expr, found: list[Expr]) -> list[Expr]:
        candidate = (found[0] + (count.like(1) << (bits - done - 1))).intrinsic("smin", count - 1)
        return [select(holds(candidate), candidate, found[0])]

    return folding(count.like(0), bits, 1, [count.like(0)], refine)[0]
