"""The IR: a traced functor as a tuple of nodes, each of which uses only earlier ones."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Self

from phi.core.dtype import DataType


class Level(IntEnum):
    """How often a value changes. A node has the highest level of its operands; only a reduction has a lower one."""

    CALL = 0
    TENSOR = 1  # of a list
    ROW = 2
    ELEMENT = 3


REDUCTIONS = "sum", "max"


class Node(NamedTuple):
    operation: str
    operands: tuple[int, ...]
    dtype: DataType
    level: Level
    text: str = ""  # an input's name, a constant's repr, the dtype of a `round`, a `swap`'s distance, or a note

    @property
    def per_element(self) -> bool:
        return self.level is Level.ELEMENT

    @property
    def number(self) -> float:
        """A constant's value."""
        return float(self.text) if self.dtype.is_floating else int(self.text)


@dataclass(frozen=True)
class Graph:
    instructions: tuple[Node, ...]
    outputs: tuple[tuple[str, int], ...]  # each name, and the node that holds its value
    skip: int | None = None  # a condition, the same for all elements, under which nothing is stored

    @property
    def inputs(self) -> dict[str, Node]:
        return {step.text: step for step in self.instructions if step.operation == "input"}

    @property
    def output_names(self) -> list[str]:
        return [name for name, _ in self.outputs]

    @property
    def family(self) -> tuple[str, ...]:
        """What the graphs of one functor have in common, whatever their dtypes."""
        math = (step.operation for step in self.instructions if step.operation not in ("input", "constant", "cast"))
        return (*self.output_names, *math)

    @property
    def element_operands(self) -> set[int]:
        """The nodes whose values the work on elements uses."""
        return {operand for step in self.instructions if step.per_element for operand in step.operands}

    @property
    def depths(self) -> list[int]:
        """For each node, how many reductions lie one after another on the way to it."""
        depths: list[int] = []
        for node in self.instructions:
            depths.append(max((depths[at] for at in node.operands), default=0) + (node.operation in REDUCTIONS))
        return depths

    def nodes_of(self, *operations: str) -> dict[int, Node]:
        return {at: node for at, node in enumerate(self.instructions) if node.operation in operations}

    def with_inputs(self, names: Mapping[int, str]) -> Self:
        """The values at these indices are passed in under these names, and no longer computed."""
        steps = tuple(
            step._replace(operation="input", operands=(), text=names[at]) if at in names else step
            for at, step in enumerate(self.instructions)
        )
        return replace(self, instructions=steps).pruned()

    def only(self, names: Container[str]) -> Self:
        """The part that computes the named outputs."""
        return replace(self, outputs=tuple(output for output in self.outputs if output[0] in names)).pruned()

    def pruned(self) -> Self:
        """Without the nodes that no output needs."""
        live = {index for _, index in self.outputs} | ({self.skip} if self.skip is not None else set())
        for index in reversed(range(len(self.instructions))):
            if index in live:
                live.update(self.instructions[index].operands)
        moved = {old: new for new, old in enumerate(sorted(live))}
        kept = (self.instructions[old] for old in moved)
        return type(self)(
            tuple(step._replace(operands=tuple(moved[operand] for operand in step.operands)) for step in kept),
            tuple((name, moved[index]) for name, index in self.outputs),
            None if self.skip is None else moved[self.skip],
        )

    def in_place(self, overwritten: Mapping[str, str]) -> Self:
        """Given the input that each output overwrites, turn a shared `where(c, that input, new)` into a skip.

        The old values then need no load of their own: a half param beside its master copy is never read.
        """
        conditions, outputs = set(), []
        for name, index in self.outputs:
            step = self.instructions[index]
            if step.operation != "where":
                return self
            condition, old, new = step.operands
            kept = self.instructions[old]
            if kept.operation != "input" or kept.text != overwritten.get(name):
                return self
            conditions.add(condition)
            outputs.append((name, new))
        if len(conditions) != 1 or self.instructions[condition].per_element:
            return self
        return type(self)(self.instructions, tuple(outputs), condition).pruned()
