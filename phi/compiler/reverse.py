"""Reverse mode. It adds nodes to the functor that is being traced, so a gradient can be derived in its turn.

Cotangents flow backwards from the outputs, from one *joint* to the next. Between two of those each slope is worked out
forwards. That keeps an inf or NaN on the side that `where` does not take out of the gradient, and lets a tiny slope
meet a huge one before either overflows.

The joints are the steps that join elements. In a function over rows they are also the per-row values that elements use,
and all values that only plain arithmetic follows: there the care would double a kernel's work, and guard nothing.
"""

import operator
from collections.abc import Container, Mapping, Sequence
from functools import reduce

from phi.compiler.graph import REDUCTIONS, Level, Node
from phi.compiler.primitives import largest, reduced, summed
from phi.compiler.rows import swapped
from phi.compiler.value import PRIMITIVES, Slope, Value, where

_JOINING = (*REDUCTIONS, "swap")
_PLAIN = frozenset({*_JOINING, "add", "sub", "mul", "neg", "cast", "round", "spread", "fma", "multiply_add", "exp"})

Results = list[tuple[Value, Value]]  # each with its cotangent


def pullback(results: Sequence[tuple[Value, Value]], sources: Sequence[Value]) -> list[Value | None]:
    """Given each result with its cotangent, that of each source, or None if no result depends on it."""
    if not results:
        return [None] * len(sources)
    values = _on_the_way(sources, [result for result, _ in results])
    joints = _joints(values, results[0][0].tracer.over_rows) - {source.index for source in sources}
    pending = list(results)
    for joint in (values[at] for at in sorted(joints, reverse=True)):
        cotangent = _cotangent(joint, values, joints, pending)
        pending = [each for each in pending if each[0].index != joint.index]
        if cotangent is not None:
            pending.append(_behind(joint, cotangent, values))
    return [_cotangent(source, values, joints, pending) for source in sources]


def _on_the_way(sources: Sequence[Value], results: Sequence[Value]) -> dict[int, Value]:
    """In order, the values through which a slope can pass from a source to a result."""
    tracer = results[0].tracer
    nodes, moving, used = list(tracer.indices), {each.index for each in sources}, {each.index for each in results}

    def operands(node: Node) -> tuple[int, ...]:
        return node.operands if PRIMITIVES[node.operation].slope or node.operation in _JOINING else ()

    for at, node in enumerate(nodes):
        if not moving.isdisjoint(operands(node)):
            moving.add(at)
    for at in reversed(range(len(nodes))):
        if at in used:
            used.update(operands(nodes[at]))
    return {at: Value(tracer, nodes[at], at) for at in sorted(moving & used)}


def _joints(values: Mapping[int, Value], over_rows: bool) -> set[int]:
    joints, needing_care, used_by_elements = set(), set[int](), set[int]()
    for at, value in reversed([*values.items()]):
        node = value.instruction
        is_free = at not in needing_care if node.per_element else at in used_by_elements
        if node.operation in _JOINING or (over_rows and node.operands and is_free):
            joints.add(at)
        if node.per_element:
            used_by_elements.update(node.operands)
        divisor = values.get(node.operands[1]) if node.operation == "div" else value
        is_plain = node.operation in _PLAIN or divisor is None or not divisor.instruction.per_element
        if not (at in joints and is_plain):
            needing_care.update(node.operands)
    return joints


def _behind(joint: Value, cotangent: Value, values: Mapping[int, Value]) -> tuple[Value, Value]:
    """The result that stands for a joint, once its own cotangent is known."""
    node = joint.instruction
    if node.operation not in _JOINING:
        return joint, cotangent
    terms = values[node.operands[0]]
    if node.operation == "swap":
        return terms, swapped(cotangent, int(node.text))
    if node.operation == "max":
        # Not the joint itself, which may have been saved by a kernel whose last bits differ. Ties share evenly.
        is_largest = terms == reduced(largest, terms, node.level, "found again")
        return terms, where(is_largest, cotangent / summed(where(is_largest, 1, 0), node.level), 0)
    return terms, cotangent


def _cotangent(source: Value, values: Mapping[int, Value], joints: Container[int], results: Results) -> Value | None:
    slopes, level = _slopes(source, values, joints), source.instruction.level
    flat_in_places = {at for at, slope in slopes.items() if at != source.index and _may_be_flat(values[at], slope)}
    terms = []
    for result, cotangent in results:
        if (slope := slopes.get(result.index)) is not None:
            if not isinstance(slope, Value) or not source.tracer.over_rows:
                term = cotangent if not isinstance(slope, Value) and slope == 1 else cotangent * slope
            elif flat_in_places == {result.index} and result.instruction.operation == "where":
                term = _on_its_side(cotangent, slope)
            else:
                term = cotangent * slope
                if flat_in_places or not term.instruction.per_element:
                    term = where((term != term) & ((slope == 0) | (cotangent == 0)), 0, term)
            is_summed = level < Level.ELEMENT and (result.instruction.per_element or term.instruction.per_element)
            terms.append(summed(term, level) if is_summed else term)
    return reduce(operator.add, terms) if terms else None


def _sides(slope: Value) -> list[Value]:
    """Of the slope of a `where`: the test, and its two sides."""
    nodes = list(slope.tracer.indices)
    return [Value(slope.tracer, nodes[at], at) for at in slope.instruction.operands]


def _is_zero(value: Value) -> bool:
    return value.instruction.operation == "constant" and value.instruction.number == 0


def _may_be_flat(value: Value, slope: Slope) -> bool:
    """Whether it is a choice that may leave the source out. A row that is all masked then sends inf or NaN to a 0."""
    operation = value.instruction.operation
    is_one_sided = operation == "where" and isinstance(slope, Value) and any(map(_is_zero, _sides(slope)))
    return is_one_sided or operation in ("maximum", "minimum")


def _on_its_side(cotangent: Value, slope: Value) -> Value:
    test, *sides = _sides(slope)
    return where(test, *(0 if _is_zero(side) else cotangent * side for side in sides))


def _slopes(source: Value, values: Mapping[int, Value], joints: Container[int]) -> dict[int, Slope]:
    """By the source, up to the next joints."""
    slopes: dict[int, Slope] = {source.index: 1}
    passed_on = dict(slopes)
    nodes = list(source.tracer.indices)
    for at, value in values.items():
        operation, operands = value.instruction[:2]
        rule, given = PRIMITIVES[operation].slope, [passed_on.get(operand) for operand in operands]
        if at > source.index and rule and any(each is not None for each in given):
            slopes[at] = rule(value, *(Value(value.tracer, nodes[each], each) for each in operands), *given)
            if at not in joints:
                passed_on[at] = slopes[at]
    return slopes
