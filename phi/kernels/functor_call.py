"""Trace a functor for one plan, and take the parts of the program that run in different places."""

from collections.abc import Callable, Set
from functools import partial, wraps
from typing import Any

from phi.core.dtype import DataType
from phi.core.flags import current_flags
from phi.core.place import HOST
from phi.functor import Functor, Input, Program
from phi.registry.prepared import Binding, Launch, prepared


def named_kernel(name: str, functor: Functor, prepare: Callable[[Functor, Binding], Launch]) -> prepared:
    """A kernel that runs a functor. Its source line is that of the math."""
    function = wraps(functor.body)(partial(prepare, functor))
    function.__name__ = function.__qualname__ = name
    return prepared(function)


class FunctorCall:
    """The outputs that have anything to write are either `elements` or `scalars`.

    A scalar may be held in a tensor of any size: an input's first element counts, and an output is filled.
    """

    def __init__(self, functor: Functor, binding: Binding) -> None:
        self.compatible = current_flags().use_accuracy_compatible_kernel
        arguments: dict[str, Any] = {**binding.attributes, "compatible": self.compatible}
        for name, slot in binding.inputs.items():
            arguments[name] = slot and Input(slot.meta.dtype, per_element=name not in functor.scalars)
        for name in binding.numbers:
            arguments[name] = Input(DataType.BOOL if name in binding.bools else DataType.FLOAT64, per_element=False)
        self.program = functor.trace(binding.lead.dtype.compute_type, arguments)

        outputs = {name: slot for name, slot in binding.outputs.items() if slot.meta.numel}
        self.scalars = outputs.keys() & functor.scalars
        self.elements = outputs.keys() - self.scalars
        self.on_host = {name for name, slot in outputs.items() if slot.meta.place == HOST}
        self.filled = {name for name in self.scalars if outputs[name].meta.numel > 1}
        input_at = {slot.position: name for name, slot in binding.inputs.items() if slot}
        self._overwritten = {name: input_at[at] for name, (at, _) in outputs.items() if at in input_at}

    def part(self, outputs: Set[str]) -> Program:
        return self.program.only(outputs).in_place(self._overwritten)
