"""What the language has only in a function over rows. An optimizer's rule has the reductions, over a whole tensor."""

import math
from typing import Annotated

from phi.compiler import primitives
from phi.compiler.graph import Graph, Level, Node
from phi.compiler.rows import Role, column_of, finite_or_zero, swapped, width_of
from phi.compiler.tracing import current_tracer
from phi.compiler.value import Numeric, Primitive, Tracer, UntraceableError, Value, condition, where

ORDER_MARK = "phi.DimOrder"

PerRow = Annotated[Value, Role.PER_ROW]
"""Marks an input that lacks the last dimension. It has no say in the call's dtype, and an integer one stays exact."""
Prefix = Annotated[Value, Role.PREFIX]
"""Marks an input whose last dimension may be shorter than a row. Past its end it is 0."""
Draws = Annotated[Value, Role.DRAWS]
"""Marks an input that is given as two int64s, a seed and an offset. Each element has its own draw, 0 to 65,535."""
DimOrder = Annotated[tuple[int, ...] | None, ORDER_MARK]
"""Marks an attribute that may set the results' order in memory, as `Tensor.dim_order` gives one."""


def _tracer(function: str, reduces: bool = False) -> Tracer:
    tracer = current_tracer.get()
    if tracer is None or not (tracer.over_rows or (reduces and tracer.over_tensors)):
        raise UntraceableError(f"phi.functor.{function} looks along a row, so it needs a function under @phi.rowwise")
    return tracer


def _terms(function: str, x: Numeric) -> Value:
    tracer = _tracer(function, reduces=True)
    return tracer.convert(x, tracer.compute_type)


def _reduced(reduction: Primitive, terms: Value) -> Value:
    tracer = terms.tracer
    if tracer.over_rows:
        return primitives.reduced(reduction, terms, Level.ROW)
    return tracer.record(Node(reduction.name, (tracer.spread(terms).index,), tracer.scalar_type, Level.TENSOR))


def sum(x: Numeric) -> Value:
    """The sum over the row. In an optimizer's rule, this and the other reductions are over the whole parameter."""
    return _reduced(primitives.total, _terms("sum", x))


def mean(x: Numeric) -> Value:
    """The mean of the row."""
    return sum(_terms("mean", x)) / width()


def amax(x: Numeric) -> Value:
    """The largest value of the row, or NaN if any is NaN. Ties share the gradient evenly, as in torch."""
    return _reduced(primitives.largest, _terms("amax", x))


def amin(x: Numeric) -> Value:
    """The smallest value of the row, with the rules of `amax`."""
    return -amax(-_terms("amin", x))


def logsumexp(x: Numeric) -> Value:
    """`log(sum(exp(x)))` over the row, without overflow."""
    terms = _terms("logsumexp", x)
    shift = finite_or_zero(primitives.stop_gradient(amax(terms)))
    return shift + primitives.log(sum(primitives.exp(terms - shift)))


def column() -> Value:
    """An element's index in its row."""
    return column_of(_tracer("column"))


def width() -> Value:
    """The number of elements in the row. In an optimizer's rule, the number in the parameter."""
    tracer = _tracer("width", reduces=True)
    return width_of(tracer) if tracer.over_rows else sum(1)


def length(prefix: Value) -> int:
    """The last dimension of an input that is annotated `phi.Prefix`, as a Python int."""
    _tracer("length")
    if not isinstance(prefix, Value) or prefix.length is None:
        raise UntraceableError("phi.functor.length takes an input that is annotated phi.Prefix")
    return prefix.length


def swap(x: Numeric, distance: int) -> Value:
    """`x`, with the two halves of each run of `2 * distance` elements exchanged.

    An element whose partner is past the row's end gets 0. A function may use only one distance.
    """
    tracer = _tracer("swap")
    if type(distance) is not int or not 0 < distance <= 2**16:
        raise UntraceableError(f"phi.functor.swap takes a fixed distance from 1 to 65,536, not {distance!r:.100}")
    value = tracer.as_value(x)
    return swapped(value if value.instruction.dtype.is_integer else _terms("swap", value), distance)


def require(x: Numeric, test: Value, message: str) -> Value:
    """`x`, if the row passes `test`. The test may read `phi.PerRow` inputs, numbers and the width.

    On a CPU a row that fails raises with `message`, before anything is written. On a GPU or a DTensor it gives NaN.
    """
    tracer = _tracer("require")
    factor = where(condition(test), 1, math.nan)
    if any(node.per_element for node in Graph(tuple(tracer.indices), (("test", test.index),)).pruned().instructions):
        raise UntraceableError("phi.functor.require tests only PerRow inputs, numbers and the width")
    return x * tracer.emit(primitives.requirement.name, [factor], factor.instruction.dtype, str(message))
