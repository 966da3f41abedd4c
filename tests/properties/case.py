"""One call of an op, and what must come of it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.properties.operands import Operand


@dataclass
class Case:
    inputs: dict  # in the op's order: each an Operand, a list of them, a number or None
    attributes: dict
    expected: dict  # for every output, in order: an Expected, a list of them, or None
    targets: dict = field(default_factory=dict)  # for a call in place, the input that each output is written into
    sums: bool = False  # the last bits of a sum depend on the strides, and on a GPU on the alignment
    rounds_stochastically: bool = False  # its draws count the elements in memory order
    ordered_like: dict = field(default_factory=dict)  # for an output, a function of the inputs with its memory order
    aliases: Callable | None = None  # from the outputs asked for, those that a STRIDED kernel makes views of `dout`
    needs: tuple = ()  # outputs that are always asked for
    completed: Callable | None = None  # from the results, the expectations that depend on them

    @property
    def operands(self):
        """By name, with an entry for each item of a list."""
        return {name: each for name, each in itemised(self.inputs).items() if isinstance(each, Operand)}


def itemised(named):
    flat = {}
    for name, value in named.items():
        flat |= {f"{name}[{at}]": each for at, each in enumerate(value)} if isinstance(value, list) else {name: value}
    return flat
