"""Kernels that do their set-up once per plan, so that a repeated call goes straight to a launch.

A launch takes addresses and numbers. So a call makes no `DenseTensor`, and passes no argument by name.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from phi.core.dense_tensor import NO_SIGNS, Signs
from phi.core.meta import TensorMeta
from phi.core.sizes import per_size

Launch = Callable[[Sequence[torch.Tensor], tuple[int, ...], tuple[Any, ...]], None]
"""Runs one call, given its tensors, their addresses, and its Python numbers."""

Addresses = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]
ListLaunch = Callable[[Sequence[torch.Tensor], Addresses, tuple[Any, ...]], None]
"""The same for an op with lists. It leaves out each index at which all lists have the address 0.

It may have a method `standby(addresses, numbers, name)`, for more calls in which just the list of that name has moved.
"""

Aliases = Callable[[Mapping[str, TensorMeta], Sequence[str]], Mapping[str, str]]
"""From the inputs' metas and the wanted outputs."""


class Slot(NamedTuple):
    """Where a `Launch` finds a tensor, and what it will be like."""

    position: int
    meta: TensorMeta


class Slots(NamedTuple):
    """The same for each item of a list."""

    positions: Sequence[int]
    metas: Sequence[TensorMeta]


@dataclass(frozen=True)
class Binding:
    """What stays the same over all calls of a plan, after its transforms."""

    inputs: Mapping[str, Slot | None]  # all of the op's inputs but those given as numbers or lists
    outputs: Mapping[str, Slot]  # the wanted ones; in place, an output has its input's position
    numbers: Mapping[str, int]  # run-time attributes, and inputs given as numbers
    number_inputs: Mapping[str, TensorMeta]  # the metas of those inputs
    attributes: Mapping[str, Any]
    lead: TensorMeta  # the dims of the op's first key input, with the key's dtype and the kernel's place
    signs: Mapping[int, Signs] = field(default_factory=dict)  # by position, for a kernel that `reads_signs`
    lists: Mapping[str, Slots] = field(default_factory=dict)  # inputs and outputs alike
    per_item: tuple[str, ...] = ()  # the numbers that come as a `PerItem`

    def signs_of(self, slot: Slot) -> Signs:
        return self.signs.get(slot.position, NO_SIGNS)

    def shifted(self, count: int) -> "Binding":
        """For a launch that is given so many other tensors in front of the call's."""
        return replace(
            self,
            inputs={name: slot and Slot(slot.position + count, slot.meta) for name, slot in self.inputs.items()},
            outputs={name: Slot(position + count, meta) for name, (position, meta) in self.outputs.items()},
            signs={position + count: signs for position, signs in self.signs.items()},
        )


class prepared:
    """Decorates `prepare(binding) -> Launch`, to register it as a kernel. For an op with lists it gives a `ListLaunch`.

    One that `reads_signs` is given lazily conjugated and negated views as they are. `aliases` maps each output that is
    to be a view of an input, and so needs no work, to that input. One `in_torch_ops` uses no address, and puts each
    new output into the list of tensors itself; if it `fuses`, those ops are as fast as a loop once they are compiled.
    One that `draws` may use torch's random numbers. One that `reads_rows` takes a lazy `SelectedRows` as it is.

    The sizes in a binding may be those of `core/sizes.py`. A launch keeps them only by way of `per_size`.
    """

    def __init__(
        self,
        prepare: Callable[[Binding], Any],
        reads_signs: bool = False,
        aliases: Aliases | None = None,
        in_torch_ops: bool = False,
        draws: bool = False,
        fuses: bool = False,
        reads_rows: bool = False,
    ) -> None:
        functools.update_wrapper(self, prepare)
        self._prepare = prepare
        self.reads_signs, self.aliases, self.draws = reads_signs, aliases, draws
        self.in_torch_ops, self.fuses, self.reads_rows = in_torch_ops, fuses, reads_rows

    def __call__(self, binding: Binding) -> Any:
        return self._prepare(binding)


def do_nothing(tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
    """The launch of a call that has nothing to write."""


def in_sequence(launches: Sequence[Launch]) -> Launch:
    launches = [launch for launch in launches if launch is not do_nothing]
    return launches[0] if len(launches) == 1 else per_size(functools.partial, _launch_all, launches)


def _launch_all(launches: Sequence[Launch], *arguments: Any) -> None:
    for launch in launches:
        launch(*arguments)
