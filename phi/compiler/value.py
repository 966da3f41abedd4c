"""The stand-in for a number while a functor is traced, and the tracer that collects its nodes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NoReturn, Union

from phi.compiler.graph import Graph, Level, Node
from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError

Numeric = Union["Value", float]
Slope = Numeric | None
"""None for a value that does not depend on the input."""

_LARGEST_INT32 = 2**31 - 1
FROM_OUTSIDE = "it uses a tensor from outside. Make that one of its inputs, or use a Python number"


class UntraceableError(InvalidArgumentError):
    """A functor does what the language cannot follow, whatever its inputs' dtypes."""


class NoConditionError(InvalidArgumentError):
    """A value that is no condition is used as one."""

    def __init__(self, input_name: str | None = None) -> None:
        super().__init__("expected a condition on a functor's values, such as x > 0")
        self.input_name = input_name


class LastDim(Enum):
    """What torch would have for a value's last dimension, where that is not the row."""

    ONE = "of a reduction with keepdim=True, or of an input that is broadcast along the row"
    DROPPED = "of a reduction without it"


def _last_dim_of(operands: Sequence["Value"]) -> LastDim | None:
    found = {operand.last_dim for operand in operands}
    spans_row = any(operand.instruction.per_element and operand.last_dim is None for operand in operands)
    if LastDim.DROPPED in found and (spans_row or LastDim.ONE in found):
        raise UntraceableError(
            "a reduction without keepdim meets a value that has the last dimension, so torch would not line up their "
            "rows. Give it keepdim=True. If the other is an input with one value for each row, annotate it phi.PerRow"
        )
    return None if spans_row else next((each for each in LastDim if each in found), None)


class Tracer:
    """Collects the nodes of one functor. A node that is already there is reused."""

    def __init__(
        self, compute_type: DataType, levels: Mapping[str, Level] | None = None, over_rows: bool = False
    ) -> None:
        self.over_rows = over_rows
        self.over_tensors = False  # it traces an optimizer's rule, whose reductions take a whole tensor
        self.levels = levels or {}  # of the inputs that change neither with each element nor with the call alone
        self.compute_type = compute_type
        self.scalar_type = DataType.FLOAT64 if compute_type.is_floating else compute_type
        self.indices: dict[Node, int] = {}

    def record(self, instruction: Node) -> "Value":
        return Value(self, instruction, self.indices.setdefault(instruction, len(self.indices)))

    def copy(self, nodes: Sequence[Node], rule: Callable[[int, list["Value"]], "Value | None"]) -> list["Value"]:
        """A value for each node: what the rule gives for its index and operands, or else the same step on those."""
        values: list[Value] = []
        for at, node in enumerate(nodes):
            operands = [values[operand] for operand in node.operands]
            found = rule(at, operands)
            values.append(self.repeat(node, operands) if found is None else found)
        return values

    def repeat(self, node: Node, operands: Sequence["Value"]) -> "Value":
        return self.record(node._replace(operands=tuple(operand.index for operand in operands)))

    def graph(self, outputs: Mapping[str, "Value"]) -> Graph:
        return Graph(tuple(self.indices), tuple((name, value.index) for name, value in outputs.items())).pruned()

    def emit(self, operation: str, operands: list["Value"], dtype: DataType, text: str = "") -> "Value":
        level = max(operand.instruction.level for operand in operands)
        result = self.record(Node(operation, tuple(operand.index for operand in operands), dtype, level, text))
        result.last_dim = _last_dim_of(operands)
        return result

    def convert(self, operand: Numeric, dtype: DataType) -> "Value":
        if isinstance(operand, Value):
            if operand.tracer is not self:
                raise InvalidArgumentError("a value from one functor was used in another")
            return operand if operand.instruction.dtype is dtype else self.emit("cast", [operand], dtype)
        if hasattr(operand, "__dlpack__"):
            raise UntraceableError(FROM_OUTSIDE)
        if not isinstance(operand, int | float):
            raise InvalidArgumentError(f"a functor works on its values and Python numbers, not on {operand!r:.100}")
        if not dtype.is_floating:
            if operand % 1:
                raise InvalidArgumentError(f"a functor on {dtype} takes whole numbers, not {operand}")
            return self.record(Node("constant", (), dtype, Level.CALL, repr(int(operand))))
        if operand == 0 and math.copysign(1, operand) < 0:  # Triton drops the sign of a literal zero
            return self.emit("neg", [self.convert(0.0, dtype)], dtype)
        return self.record(Node("constant", (), dtype, Level.CALL, repr(float(operand))))

    def as_value(self, operand: Numeric) -> "Value":
        return operand if isinstance(operand, Value) else self.convert(operand, self.compute_type)

    def spread(self, value: "Value") -> "Value":
        """The same value for each element."""
        if value.instruction.per_element:
            return value
        return self.record(Node("spread", (value.index,), value.instruction.dtype, Level.ELEMENT))

    def unify(self, operands: tuple[Numeric, ...]) -> list["Value"]:
        """Bring operands to one type: the scalar type among per-call scalars, until one meets the compute type."""
        steps = [operand.instruction for operand in operands if isinstance(operand, Value)]
        narrow = any(step.level >= Level.ROW or step.dtype is self.compute_type for step in steps)
        return [self.convert(operand, self.compute_type if narrow else self.scalar_type) for operand in operands]

    def as_indices(self, operands: tuple[Numeric, ...], are_compared: bool = False) -> list["Value"] | None:
        """Columns and labels stay integers among themselves, since a float32 counts only to 2^24."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        numbers = [operand for operand in operands if not isinstance(operand, Value)]
        if not (self.over_rows and values and all(value.instruction.dtype.is_integer for value in values)):
            return None
        if not all(type(number) is int and -(2**63) <= number < 2**63 for number in numbers):
            return None
        types = {value.instruction.dtype for value in values if value.instruction.per_element}
        if are_compared and types == {DataType.INT32}:
            return [self._beside_columns(operand) for operand in operands]
        return [self.convert(operand, DataType.INT64) for operand in operands]

    def _beside_columns(self, index: Numeric) -> "Value":
        """An int32 that compares with every column as `index` does."""
        if not isinstance(index, Value):
            index = min(max(index, -1), _LARGEST_INT32)
        elif index.instruction.dtype is not DataType.INT32:
            index = where(index < 0, -1, where(index > _LARGEST_INT32, _LARGEST_INT32, index))
        return self.convert(index, DataType.INT32)


def tracer_of(operation: str, *operands: Numeric) -> Tracer:
    for operand in operands:
        if isinstance(operand, Value):
            return operand.tracer
    raise InvalidArgumentError(f"phi.functor.{operation} needs one of a functor's values; for plain numbers use math")


@dataclass(frozen=True)
class Primitive:
    """One operation of the IR. `primitives.py` has them all."""

    name: str
    slope: Callable[..., Slope] | None = None  # from the result, the operands, and then their slopes; None if flat
    expansion: Callable[..., "Value"] | None = None  # in other primitives, for a backend whose table lacks it
    on_integers: bool = False
    on_bools: str = ""  # the primitive that it is there
    is_condition: bool = False

    def __post_init__(self) -> None:
        PRIMITIVES[self.name] = self

    def __call__(self, *operands: Numeric) -> "Value":
        tracer, name = tracer_of(self.name, *operands), self.name
        indices = tracer.as_indices(operands, self.is_condition) if self.on_integers else None
        values, compute_type = indices or tracer.unify(operands), tracer.compute_type
        if not compute_type.is_floating:
            name = self.on_bools if compute_type is DataType.BOOL else name * self.on_integers
            if not name:
                raise InvalidArgumentError(f"a functor has no {self.name} on {compute_type}")
        return tracer.emit(name, values, DataType.BOOL if self.is_condition else values[0].instruction.dtype)


PRIMITIVES: dict[str, Primitive] = {}


def condition(operand: Numeric) -> "Value":
    if not isinstance(operand, Value) or operand.instruction.dtype is not DataType.BOOL:
        raise NoConditionError(operand.instruction.text if isinstance(operand, Value) else None)
    return operand


def where(test: "Value", if_true: Numeric, if_false: Numeric) -> "Value":
    """`if_true` where `test` holds, and else `if_false`. Use it in place of an `if` on a value."""
    tracer = condition(test).tracer
    branches = (if_true, if_false)
    varies = test.instruction.level >= Level.ROW
    values = tracer.as_indices(branches) or (tracer.unify((test, *branches))[1:] if varies else tracer.unify(branches))
    return tracer.emit("where", [test, *values], values[0].instruction.dtype)


def _operator(operation: str) -> Callable[["Value", Numeric], "Value"]:
    return lambda left, right: PRIMITIVES[operation](left, right)


def _reflected(operation: str) -> Callable[["Value", Numeric], "Value"]:
    return lambda right, left: PRIMITIVES[operation](left, right)


class Value:
    """One number of a functor: an element of a tensor, or a scalar that holds for the whole call."""

    def __init__(self, tracer: Tracer, instruction: Node, index: int) -> None:
        self.tracer = tracer
        self.instruction = instruction
        self.index = index
        self.stored_as = instruction.dtype  # for an input, its dtype in memory
        self.is_input = False
        self.stands_for_input = False  # it was passed to another op's math
        self.length: int | None = None  # for a `Prefix`
        self.last_dim: LastDim | None = None

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return PRIMITIVES["neg"](self)

    def __abs__(self) -> "Value":
        return PRIMITIVES["abs"](self)

    def __pos__(self) -> "Value":
        return self

    def __pow__(self, exponent: Numeric) -> "Value":
        """A whole exponent multiplies, and so takes a negative base. Any other goes through `sqrt`, or `log`."""
        if isinstance(exponent, Value) and self.tracer.over_tensors:  # as in `beta ** step`
            size, odd = abs(self), exponent - 2 * PRIMITIVES["floor"](exponent / 2)
            sign = where((self >= 0) | (odd == 0), 1, where(odd == 1, -1, math.nan))
            return where((exponent == 0) | (size == 1), 1, PRIMITIVES["exp"](exponent * PRIMITIVES["log"](size))) * sign
        if not isinstance(exponent, int | float) or not math.isfinite(exponent):
            raise UntraceableError(
                "`**` takes a fixed, finite exponent, such as a literal or an int attribute; "
                "for x > 0, phi.functor.exp(y * phi.functor.log(x)) takes any"
            )
        if exponent < 0:
            return 1 / self**-exponent
        if exponent == 0.5:
            return PRIMITIVES["sqrt"](self)
        if exponent % 1:
            base = where(self == -math.inf, math.inf, self)  # the one negative base that has such a power
            return PRIMITIVES["exp"](PRIMITIVES["log"](base) * exponent)
        if exponent < 2:
            return self if exponent else self.tracer.as_value(1)
        half = self ** (exponent // 2)
        return half * half * self if exponent % 2 else half * half

    def __rpow__(self, base: float) -> "Value":
        if not isinstance(base, int | float) or not 0 < base < math.inf:
            raise UntraceableError("`**` with a value for its exponent takes a fixed base above 0")
        return self.tracer.as_value(1) if base == 1 else PRIMITIVES["exp"](self * math.log(base))

    def __and__(self, other: "Value") -> "Value":
        return self.tracer.emit("and", [condition(self), condition(other)], DataType.BOOL)

    def __or__(self, other: "Value") -> "Value":
        return self.tracer.emit("or", [condition(self), condition(other)], DataType.BOOL)

    def __invert__(self) -> "Value":
        return self.tracer.emit("not", [condition(self)], DataType.BOOL)

    def __bool__(self) -> NoReturn:
        if self.instruction.level is Level.CALL:
            switch = "make the option a bool" + ", or annotate it phi.NoneIfZero" * self.tracer.over_tensors
            raise UntraceableError(
                "a float option may change without a new trace, so `if`, `min` and `max` cannot look at one; "
                f"use phi.functor.where, minimum or maximum, or {switch}"
            )
        raise UntraceableError(
            "a functor is traced once for all values, so `if`, `and`, `or`, `min` and `max` cannot look at one; "
            "use phi.functor.where, &, |, phi.functor.minimum or phi.functor.maximum"
        )

    def __float__(self) -> NoReturn:
        raise UntraceableError(
            "a functor's value is not a Python number; use torch's or phi.functor's functions, not math's"
        )
