"""What a program over rows has beyond its reductions. Each is an input with a fixed name, and needs no primitive."""

from enum import Enum
from functools import lru_cache

from phi.compiler.graph import REDUCTIONS, Graph, Level, Node
from phi.compiler.value import Tracer, UntraceableError, Value, where
from phi.core.dtype import DataType

COLUMN, WIDTH = "the column", "the width"
ROW_VALUES = "row_values"  # the tensor in which a forward pass leaves its reductions for the backward pass
LONGEST_ROW = 2**31 - 2**17  # a column is an int32, also at the masked end of a last tile


class Role(Enum):
    """How a tensor lines up with the rows of a call."""

    ELEMENTS = "broadcast as in torch"
    PER_ROW = "without the last dimension"
    PREFIX = "over the first columns"
    DRAWS = "a seed and an offset"
    RESULT = "like a result, whose rank tells whether it is per row"
    SAVED = "a few values for each row"


def row_value_name(index: int) -> str:
    return f"{ROW_VALUES} {index}"


def is_row_value(name: object) -> bool:
    return str(name).startswith(f"{ROW_VALUES} ")


def partner_name(name: str) -> str:
    """What a program calls an input of the element that this one is swapped with."""
    return f"{name} (of the partner)"


def column_of(tracer: Tracer, name: str = COLUMN) -> Value:
    return tracer.record(Node("input", (), DataType.INT32, Level.ELEMENT, name))


def width_of(tracer: Tracer) -> Value:
    return tracer.record(Node("input", (), DataType.INT64, Level.CALL, WIDTH))


def reductions_so_far(tracer: Tracer) -> list[Value]:
    return [Value(tracer, node, at) for node, at in tracer.indices.items() if node.operation in REDUCTIONS]


def swapped(value: Value, distance: int) -> Value:
    tracer = value.tracer
    if any(node.operation == "swap" and node.text != str(distance) for node in tracer.indices):
        raise UntraceableError("all calls of phi.functor.swap in one function must have the same distance")
    return tracer.emit("swap", [tracer.spread(value)], value.instruction.dtype, str(distance))


@lru_cache(maxsize=1024)
def with_swapped_inputs(graph: Graph, compute_type: DataType) -> tuple[Graph, int]:
    """The same with no `swap`, and the distance of its partners, or 0. An element works its partner's value out."""
    swaps = graph.nodes_of("swap")
    if not swaps:
        return graph, 0
    tracer = Tracer(compute_type, over_rows=True)
    has_partner = column_of(tracer, partner_name(COLUMN)) < width_of(tracer)
    own, partners = list[Value](), list[Value]()
    for node in graph.instructions:
        if node.operation == "swap":
            (terms,) = node.operands
            own.append(tracer.emit("where", [has_partner, partners[terms], tracer.convert(0, node.dtype)], node.dtype))
            partners.append(own[terms])
            continue
        own.append(tracer.repeat(node, [own[at] for at in node.operands]))
        if not node.per_element:
            partners.append(own[-1])
        elif node.operation == "input":
            partners.append(tracer.record(node._replace(text=partner_name(node.text))))
        else:
            partners.append(tracer.repeat(node, [partners[at] for at in node.operands]))
    return tracer.graph({name: own[at] for name, at in graph.outputs}), int(next(iter(swaps.values())).text)


def finite_or_zero(shift: Value) -> Value:
    """What to take off a row before `exp`, given its largest element."""
    return where(abs(shift) == float("inf"), 0, shift)
