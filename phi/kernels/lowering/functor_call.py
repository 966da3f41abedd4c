"""Trace a functor for one plan, and take the parts of the program that run in different places."""

from collections.abc import Callable, Sequence, Set
from functools import partial, wraps
from typing import Any

import torch

from phi.compiler.graph import Graph
from phi.core.dtype import DataType
from phi.core.flags import current_flags
from phi.core.place import HOST
from phi.functor import Functor, Input, Output
from phi.kernels.lowering.lazy_rows import with_absent_rows_kept
from phi.kernels.lowering.real_parts import RealParts
from phi.registry.define.prepared import Binding, Launch, prepared

Preparer = Callable[["FunctorCall"], Launch]
Align = Callable[[Binding], Binding]
"""Restates a call so that its tensors broadcast to `lead.dims` as in NumPy. `lead.dtype` sets the compute type."""
Wrapper = Callable[[Functor, Preparer, Align | None, Binding], Launch]
"""Stands in for `prepare_call`, where a call needs more than its functor."""


def named_kernel(
    name: str,
    functor: Functor,
    prepare: Preparer,
    view: Align | None = None,
    wrapper: Wrapper | None = None,
    **traits: Any,
) -> prepared:
    """A kernel that runs a functor. The `traits` are those of `prepared`."""
    return named(name, functor, partial(wrapper or prepare_call, functor, prepare, view), **traits)


def named(
    name: str,
    functor: Functor,
    prepare: Callable[[Binding], Any],
    **traits: Any,
) -> prepared:
    """The kernel's source line is that of the math."""
    function = wraps(functor.body)(prepare)
    function.__name__ = function.__qualname__ = name
    return prepared(function, **traits)


def prepare_call(functor: Functor, prepare: Preparer, view: Align | None, binding: Binding) -> Launch:
    binding = view(binding) if view else binding
    if not (binding.lead.numel and binding.outputs) and not functor.scalars:
        return partial(write_zeros, [at for at, meta in binding.outputs.values() if meta.numel])
    call = FunctorCall(functor, binding)
    return with_absent_rows_kept(binding, call.parts.adapted(prepare(call)))


def write_zeros(outputs: list[int], tensors: Sequence[torch.Tensor], *_: object) -> None:
    for position in outputs:
        tensors[position].zero_()


class FunctorCall:
    """The outputs that have anything to write are either `elements` or `scalars`. `binding` has only real numbers.

    An element output is summed over the dimensions that it lacks. A scalar may be held in a tensor of any size: an
    input's first element counts, and an output is filled.
    """

    def __init__(self, functor: Functor, given: Binding) -> None:
        self.compatible = current_flags().use_accuracy_compatible_kernel
        compute_type = given.lead.dtype.arithmetic_type
        numbers = {name: number_input(name, given, compute_type) for name in given.numbers}
        arguments: dict[str, Any] = {"compatible": self.compatible, **given.attributes, **numbers}
        for name, slot in given.inputs.items():
            arguments[name] = slot and Input(slot.meta.dtype, name not in functor.scalars, given.signs_of(slot))
        written = {
            name: Output(slot.meta.dtype, given.signs_of(slot))
            for name, slot in given.outputs.items()
            if name not in functor.scalars
        }
        self.program = functor.graph(compute_type, arguments, written)
        self.parts = RealParts(given, numbers)
        self.binding = binding = self.parts.binding

        outputs = {name: slot for name, slot in binding.outputs.items() if slot.meta.numel}
        self.scalars = outputs.keys() & functor.scalars
        self.elements = outputs.keys() - self.scalars
        self.on_host = {name for name, slot in outputs.items() if slot.meta.place == HOST}
        self.filled = {name for name in self.scalars if outputs[name].meta.numel > 1}
        input_at = {slot.position: name for name, slot in binding.inputs.items() if slot}
        self._overwritten = {name: input_at[at] for name, (at, _) in outputs.items() if at in input_at}

    def part(self, outputs: Set[str]) -> Graph:
        return self.program.only(outputs).in_place(self._overwritten)


def number_input(name: str, binding: Binding, compute_type: DataType) -> Input:
    """A run-time attribute may be of any kind that the compute type holds."""
    meta = binding.number_inputs.get(name)
    if meta is not None and meta.dtype is DataType.BOOL:
        return Input(DataType.BOOL, per_element=False)
    if compute_type.is_integer:
        return Input(DataType.INT64, per_element=False, in_halves=True)
    return Input(DataType.COMPLEX128 if compute_type.is_complex else DataType.FLOAT64, per_element=False)
