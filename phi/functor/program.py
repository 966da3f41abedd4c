"""A traced functor: a tuple of instructions, each of which uses only earlier ones."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from phi.core.dtype import DataType


class Instruction(NamedTuple):
    operation: str
    operands: tuple[int, ...]
    dtype: DataType
    per_element: bool  # False for a value that is the same throughout a call
    text: str = ""  # an input's name, or a constant's repr

    @property
    def number(self) -> float:
        """A constant's value."""
        return float(self.text) if self.dtype.is_floating else int(self.text)

    @property
    def is_run_time_scalar(self) -> bool:
        return not self.per_element and self.operation != "constant"


@dataclass(frozen=True)
class Program:
    instructions: tuple[Instruction, ...]
    outputs: tuple[tuple[str, int], ...]  # each name, and the instruction that holds its value
    skip: int | None = None  # a per-call condition under which nothing is stored

    @property
    def inputs(self) -> dict[str, Instruction]:
        return {step.text: step for step in self.instructions if step.operation == "input"}

    @property
    def output_names(self) -> list[str]:
        return [name for name, _ in self.outputs]

    @property
    def family(self) -> tuple[str, ...]:
        """What the programs of one functor have in common, whatever their dtypes."""
        math = (step.operation for step in self.instructions if step.operation not in ("input", "constant", "cast"))
        return (*self.output_names, *math)

    @property
    def element_operands(self) -> set[int]:
        """The instructions whose values the work on elements uses."""
        return {operand for step in self.instructions if step.per_element for operand in step.operands}

    def with_inputs(self, names: Mapping[int, str]) -> "Program":
        """The scalars at these indices are passed in under these names, and no longer computed."""
        steps = tuple(
            Instruction("input", (), step.dtype, False, names[at]) if at in names else step
            for at, step in enumerate(self.instructions)
        )
        return replace(self, instructions=steps).pruned()

    def only(self, names: Container[str]) -> "Program":
        """The part that computes the named outputs."""
        return replace(self, outputs=tuple(output for output in self.outputs if output[0] in names)).pruned()

    def pruned(self) -> "Program":
        """Without the instructions that no output needs."""
        live = {index for _, index in self.outputs} | ({self.skip} if self.skip is not None else set())
        for index in reversed(range(len(self.instructions))):
            if index in live:
                live.update(self.instructions[index].operands)
        moved = {old: new for new, old in enumerate(sorted(live))}
        kept = (self.instructions[old] for old in moved)
        return Program(
            tuple(step._replace(operands=tuple(moved[operand] for operand in step.operands)) for step in kept),
            tuple((name, moved[index]) for name, index in self.outputs),
            None if self.skip is None else moved[self.skip],
        )

    def hoisted(self, early: Container[str]) -> tuple["Program", "Program"]:
        """Two programs that do this one's work: all that is on per-call scalars, and the rest.

        The first has the `early` outputs, and an output for each scalar that the second takes as an input.
        """
        assert self.skip is None, "it would also hold back what the first passes on"
        steps = self.instructions
        late = tuple(output for output in self.outputs if output[0] not in early)
        used = self.element_operands | {index for _, index in late}
        passed = {at: f"scalar {at}" for at, step in enumerate(steps) if at in used and step.is_run_time_scalar}
        first = (
            *(output for output in self.outputs if output not in late),
            *((name, at) for at, name in passed.items()),
        )
        return Program(steps, first).pruned(), Program(steps, late).with_inputs(passed)

    def in_place(self, overwritten: Mapping[str, str]) -> "Program":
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
        return Program(self.instructions, tuple(outputs), condition).pruned()
