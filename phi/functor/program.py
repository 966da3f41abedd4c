"""A traced functor as users see it: a view of the compiler's graph."""

from dataclasses import dataclass
from typing import NamedTuple

from phi.compiler.graph import Graph, Level, Node
from phi.core.dtype import DataType


class Instruction(NamedTuple):
    """One operation of a `Program`. Its `operands` are the indices of earlier instructions."""

    operation: str
    operands: tuple[int, ...]
    dtype: DataType
    per_element: bool  # False for a value that is the same throughout a call
    text: str = ""  # an input's name, or a constant's repr

    @property
    def number(self) -> float:
        """A constant's value."""
        return Node(self.operation, self.operands, self.dtype, Level.CALL, self.text).number


@dataclass(frozen=True)
class Program(Graph):
    """A tuple of instructions, each of which uses only earlier ones."""

    instructions: tuple[Instruction, ...]  # type: ignore[assignment]


def program_of(graph: Graph) -> Program:
    steps = (Instruction(x.operation, x.operands, x.dtype, x.per_element, x.text) for x in graph.instructions)
    return Program(tuple(steps), graph.outputs, graph.skip)
