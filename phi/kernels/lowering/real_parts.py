"""Restate a call for the loops, which take real tensors and float64 numbers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from phi.compiler.tracing import HALF_WORD, second_part
from phi.core.meta import TensorMeta
from phi.core.sizes import per_size
from phi.functor import Input
from phi.registry.define.prepared import Binding, Launch, Slot


class RealParts:
    """A complex tensor becomes two views with a step of 2. A complex number becomes two numbers, and so does an int64.

    The imaginary parts' addresses go in front of the call's.
    """

    def __init__(self, given: Binding, numbers: Mapping[str, Input]) -> None:
        slots = [slot for slot in (*given.inputs.values(), *given.outputs.values()) if slot]
        offsets = {at: meta.dtype.itemsize // 2 for at, meta in slots if meta.dtype.is_complex}
        self._offsets = list(offsets.items())
        imaginary = {position: index for index, position in enumerate(offsets)}

        def split(named: Mapping[str, Slot | None]) -> dict[str, Any]:
            parts: dict[str, Slot | None] = {}
            for name, slot in named.items():
                parts[name] = slot and Slot(len(offsets) + slot.position, _real_part(slot.meta))
                if slot and slot.position in imaginary:
                    parts[second_part(name)] = Slot(imaginary[slot.position], _real_part(slot.meta))
            return parts

        in_order = sorted(given.numbers, key=given.numbers.__getitem__)
        self._splitters = [_splitter(numbers[name]) for name in in_order]
        names = [
            part
            for name, splitter in zip(in_order, self._splitters, strict=True)
            for part in ((name,) if splitter is _whole else (name, second_part(name)))
        ]
        self._splits_numbers = len(names) > len(in_order)
        self.binding = replace(
            given,
            inputs=split(given.inputs),
            outputs=split(given.outputs),
            numbers={name: position for position, name in enumerate(names)},
            lead=TensorMeta(given.lead.dims, given.lead.dtype.real_type, given.lead.place),
            signs={},
        )

    def adapted(self, launch: Launch) -> Launch:
        """From a launch for `binding`, one for the call as it was given."""
        offsets, splitters = self._offsets, self._splitters
        if not offsets and not self._splits_numbers:
            return launch

        def in_parts(
            whole: Launch, tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]
        ) -> None:
            whole(
                [*[tensors[position] for position, _ in offsets], *tensors],
                (*[addresses[position] + offset for position, offset in offsets], *addresses),
                tuple([part for split, number in zip(splitters, numbers, strict=True) for part in split(number)]),
            )

        return per_size(partial, in_parts, launch)


def _real_part(meta: TensorMeta) -> TensorMeta:
    if not meta.dtype.is_complex:
        return meta
    return TensorMeta(meta.dims, meta.dtype.real_type, meta.place, [2 * stride for stride in meta.strides])


def _whole(number: Any) -> tuple[Any, ...]:
    return (number,)


def _splitter(number: Input) -> Callable[[Any], tuple[Any, ...]]:
    if number.in_halves:
        return lambda value: divmod(int(value), HALF_WORD)[::-1]
    return (lambda value: (value.real, value.imag)) if number.stored_as.is_complex else _whole
