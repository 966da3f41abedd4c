"""Take one round of reductions out of a program whose rows are too wide to hold, and so are cut into parts."""

import math
from functools import lru_cache
from typing import NamedTuple

from phi.compiler.graph import REDUCTIONS, Graph, Level, Node
from phi.compiler.primitives import exp, fast_exp2, largest, reduced, summed
from phi.compiler.rows import finite_or_zero
from phi.compiler.value import PRIMITIVES, Tracer, Value
from phi.core.dtype import DataType


class Round(NamedTuple):
    """Three programs, each of which may take the outputs of the one before it."""

    of_parts: Graph  # takes each part of a row as a row of its own
    combined: Graph  # has those results as the elements of a row, and gives all per-row outputs that are now known
    rest: Graph


@lru_cache(maxsize=1024)
def first_round(graph: Graph, label: int) -> Round:
    """`sum(exp(t - c))` need not wait for `c`, such as the largest `t`: each part shifts by its own largest.

    The `label` keeps the names of this round's totals apart from those of any other.
    """
    nodes, depths, reductions = graph.instructions, graph.depths, graph.nodes_of(*REDUCTIONS)
    tracer = Tracer(next(iter(reductions.values())).dtype, over_rows=True)
    plain = tracer.copy(nodes, lambda *_: None)
    parts: dict[int, tuple[str, Value]] = {}
    totals: dict[int, Value] = {}

    def of_each_part(value: Value) -> Value:
        name, _ = parts.setdefault(value.index, (f"part {len(parts)}", value))
        return tracer.record(Node("input", (), value.instruction.dtype, Level.ELEMENT, name))

    def combine(at: int, _: object) -> Value | None:
        if at in reductions and depths[at] == 1:
            totals[at] = reduced(PRIMITIVES[nodes[at].operation], of_each_part(plain[at]), Level.ROW)
        return totals.get(at)

    known = tracer.copy(nodes, combine)
    for at, node in reductions.items():
        if depths[at] == 2 and (found := _shifted_exponent(nodes, node)) and depths[found[0]] == 0:
            terms, shift = plain[found[0]], known[found[1]]
            top = reduced(largest, terms, Level.ROW)
            own = summed(fast_exp2((terms - finite_or_zero(top)) * math.log2(math.e)), Level.ROW)
            totals[at] = summed(of_each_part(own) * exp(of_each_part(top) - shift), Level.ROW)

    known = tracer.copy(nodes, lambda at, _: totals.get(at))
    names = {at: f"total {label} {at}" for at in totals}
    rest = graph.with_inputs(names)
    waiting = rest.depths
    done = {name for name, at in rest.outputs if not (rest.instructions[at].per_element or waiting[at])}
    rest = rest.only(set(rest.output_names) - done)
    results = {name: known[at] for name, at in graph.outputs if name in done}
    results |= {name: totals[at] for at, name in names.items() if name in rest.inputs}
    combined = tracer.graph(results)
    return Round(tracer.graph(dict(parts.values())).only(combined.inputs), combined, rest)


def _shifted_exponent(nodes: tuple[Node, ...], reduction: Node) -> tuple[int, int] | None:
    power = nodes[reduction.operands[0]]
    if reduction.operation != "sum" or power.operation != "exp" or nodes[power.operands[0]].operation != "sub":
        return None
    terms, shift = nodes[power.operands[0]].operands
    return None if nodes[shift].per_element else (terms, shift)


@lru_cache(maxsize=1024)
def over_no_columns(graph: Graph, compute_type: DataType) -> Graph:
    """For rows that are empty."""
    tracer = Tracer(compute_type, over_rows=True)
    neutral = {at: -math.inf if node.operation == "max" else 0 for at, node in graph.nodes_of(*REDUCTIONS).items()}
    values = tracer.copy(graph.instructions, lambda at, _: tracer.as_value(neutral[at]) if at in neutral else None)
    return tracer.graph({name: values[at] for name, at in graph.outputs})
