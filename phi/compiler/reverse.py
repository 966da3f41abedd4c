"""Reverse mode. It adds nodes to the functor that is being traced, so a gradient can be derived in its turn.

Cotangents flow backwards from the outputs through the reductions. Between two of those all is elementwise, and each
slope is worked out forwards from its input. That keeps an inf or NaN on the side that `where` does not take out of the
gradient, and lets a tiny slope meet a huge one before either overflows.
"""

import operator
from collections.abc import Sequence
from functools import reduce

from phi.compiler.graph import Level
from phi.compiler.primitives import summed, total
from phi.compiler.value import PRIMITIVES, Slope, Value


def pullback(results: Sequence[tuple[Value, Value]], sources: Sequence[Value]) -> list[Value | None]:
    """Given each result with its cotangent, that of each source, or None if no result depends on it."""
    if not results:
        return [None] * len(sources)
    tracer, last = results[0][0].tracer, max(result.index for result, _ in results)
    values = [Value(tracer, node, at) for node, at in tracer.indices.items() if at <= last]
    pending = list(results)
    for reduction in reversed([value for value in values if value.instruction.operation == total.name]):
        if (cotangent := _cotangent(reduction, values, pending)) is not None:
            pending.append((values[reduction.instruction.operands[0]], cotangent))
    return [_cotangent(source, values, pending) for source in sources]


def _cotangent(source: Value, values: Sequence[Value], results: Sequence[tuple[Value, Value]]) -> Value | None:
    slopes, level = _slopes(source, values, [result.index for result, _ in results]), source.instruction.level
    terms = []
    for result, cotangent in results:
        if (slope := slopes.get(result.index)) is not None:
            term = cotangent if not isinstance(slope, Value) and slope == 1 else cotangent * slope
            terms.append(summed(term, level) if result.instruction.per_element and level < Level.ELEMENT else term)
    return reduce(operator.add, terms) if terms else None


def _slopes(source: Value, values: Sequence[Value], wanted: Sequence[int]) -> dict[int, Slope]:
    """By the source, of the values that the `wanted` ones use. A reduction's own result counts as fixed."""
    used = set(wanted)
    for value in reversed(values):
        if value.index in used and value.instruction.operation != total.name:
            used.update(value.instruction.operands)
    slopes: dict[int, Slope] = {source.index: 1}
    for value in values[source.index + 1 :]:
        operation, operands = value.instruction[:2]
        rule, given = PRIMITIVES[operation].slope, [slopes.get(at) for at in operands]
        if rule and value.index in used and any(each is not None for each in given):
            slopes[value.index] = rule(value, *(values[at] for at in operands), *given)
    return slopes
