"""Turn a Python function over scalars into a `Graph`."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from phi.compiler.complex_value import Complex
from phi.compiler.graph import Graph, Level, Node
from phi.compiler.value import LastDim, Numeric, Tracer, UntraceableError, Value
from phi.core.dense_tensor import NO_SIGNS, Signs
from phi.core.dtype import DataType

Body = Callable[..., Mapping[str, Numeric | Complex | None]]

HALF_WORD = 2**32
_MOST_TRACES = 1024
current_tracer: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


class Input(NamedTuple):
    """An argument whose value is known only when the kernel runs."""

    stored_as: DataType
    per_element: bool
    signs: Signs = NO_SIGNS
    in_halves: bool = False  # an int64 that comes as two float64s: the remainder and the quotient by HALF_WORD


class Output(NamedTuple):
    """A tensor that is written element by element."""

    stored_as: DataType
    signs: Signs = NO_SIGNS


def second_part(name: str) -> str:
    """What a program calls the imaginary part of an argument, or the upper half of an integer."""
    return f"{name} (second part)"


class FirstTraces:
    """Finds out if a function reads something that changes, which would reach only the traces that are yet to come."""

    def __init__(self) -> None:
        self._known: dict[str | None, tuple[Callable[[], Graph], Graph]] = {}

    def confirm(self, python_values: str, trace: Callable[[], Graph], program: Graph) -> None:
        """Repeats the very first trace, and the first with these Python values, on which the function may branch."""
        keys = None, python_values
        for repeat, first in {self._known[key] for key in keys if key in self._known}:
            if repeat() != first:
                raise UntraceableError(
                    "its function reads a value from outside, such as a global, that has changed since its first "
                    "call; pass that value as an attribute, or define the op again"
                )
        if len(self._known) < _MOST_TRACES:
            self._known = dict.fromkeys(keys, (trace, program)) | self._known

    def have_used(self, operation: str) -> bool:
        return any(step.operation == operation for _, graph in self._known.values() for step in graph.instructions)


@functools.lru_cache(maxsize=_MOST_TRACES)
def kept_trace(first_traces: FirstTraces | None, python_values: str, *call: Any) -> Graph:
    program = _trace(*call)
    if first_traces is not None:
        first_traces.confirm(python_values, functools.partial(_trace, *call), program)
    return program


def _trace(
    body: Body,
    compute_type: DataType,
    arguments: tuple[tuple[str, Any], ...],
    outputs: tuple[tuple[str, Output], ...],
    levels: tuple[tuple[str, Level], ...],
    lengths: tuple[tuple[str, int], ...],
    stretched: frozenset[str],
    over_rows: bool,
) -> Graph:
    tracer = Tracer(compute_type.real_type, dict(levels), over_rows)
    load = _load_complex if compute_type.is_complex else _load_real
    given = {name: load(tracer, name, x) if isinstance(x, Input) else x for name, x in arguments}
    for name, length in lengths:
        given[name].length = length  # type: ignore[union-attr]
    for name in stretched & given.keys():
        given[name].last_dim = LastDim.ONE  # type: ignore[union-attr]
    outer = current_tracer.set(tracer)
    try:
        results = body(**given)
    finally:
        current_tracer.reset(outer)
    stored = tuple(
        (part, value.index)
        for name, result in results.items()
        if result is not None
        for part, value in _parts_to_store(tracer, name, result, dict(outputs).get(name))
    )
    return Graph(tuple(tracer.indices), stored).pruned()


def _load_part(tracer: Tracer, name: str, argument: Input, dtype: DataType | None = None) -> Value:
    if argument.stored_as is DataType.BOOL:
        dtype = DataType.BOOL
    level = tracer.levels.get(name, Level.ELEMENT if argument.per_element else Level.CALL)
    if level is Level.ROW and argument.stored_as.is_integer:
        dtype = DataType.INT64
    dtype = dtype or (tracer.compute_type if argument.per_element else tracer.scalar_type)
    return _as_input(tracer.record(Node("input", (), dtype, level, name)), argument)


def _as_input(value: Value, argument: Input) -> Value:
    value.stored_as, value.is_input = argument.stored_as.real_type, True
    return value


def _load_real(tracer: Tracer, name: str, argument: Input) -> Value:
    """A complex input loses its imaginary part, as in a cast."""
    if argument.in_halves:
        halves = (_load_part(tracer, part, argument, DataType.FLOAT64) for part in (name, second_part(name)))
        lower, upper = (tracer.convert(half, DataType.INT64) for half in halves)
        return tracer.emit("add", [lower, _times_half_word(upper)], DataType.INT64)
    value = _load_part(tracer, name, argument)
    if tracer.compute_type is DataType.BOOL:
        return value | _load_part(tracer, second_part(name), argument) if argument.stored_as.is_complex else value
    return _as_input(-value, argument) if argument.signs.negated else value


def _times_half_word(value: Value) -> Value:
    return value.tracer.emit("mul", [value, value.tracer.convert(HALF_WORD, DataType.INT64)], DataType.INT64)


def _load_complex(tracer: Tracer, name: str, argument: Input) -> Complex:
    if not argument.stored_as.is_complex:
        real = tracer.convert(_load_real(tracer, name, argument), tracer.compute_type)
        return Complex(real, tracer.convert(0, tracer.compute_type))
    value = Complex(_load_part(tracer, name, argument), _load_part(tracer, second_part(name), argument))
    value = -value if argument.signs.negated else value
    return Complex(value.real, -value.imag) if argument.signs.conjugated else value


def _parts_to_store(
    tracer: Tracer, name: str, result: Numeric | Complex, output: Output | None
) -> Iterator[tuple[str, Value]]:
    real, imag = (result.real, result.imag) if isinstance(result, Complex) else (result, 0)
    if output is None:
        yield name, tracer.as_value(real)
        return
    negated, conjugated = output.signs.negated, output.signs.conjugated
    parts = [(name, real, negated), (second_part(name), imag, negated != conjugated)]
    for part, operand, flipped in parts[: 1 + output.stored_as.is_complex]:
        value = tracer.as_value(operand)
        yield part, tracer.spread(-value if flipped else value)
