"""The tensors on which kernels are timed: generated if none are given, and always copies."""

import math
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from phi.core.dense_tensor import DenseTensor
from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.core.memory.footprint import Footprint
from phi.core.meta import TensorMeta
from phi.core.place import HOST, Backend, Place
from phi.debug.text import size
from phi.registry.define.kernel import Kernel
from phi.registry.define.op import Op
from phi.testing.calls.guessing import Guesser
from phi.testing.calls.pinned import pin
from phi.testing.calls.recipes import recipe_of
from phi.testing.calls.samples import Arguments, Sample, meta_of, tensors_in, with_own_seeds

ELEMENTS = {Backend.CPU: 1 << 24, Backend.GPU: 1 << 26}
_COLUMNS = 4096
_COPIES_AT_ONCE, _COPIES_WITH_BACKWARD = 5, 10


def generated(kernels: Sequence[Kernel], place: Place, elements: int | None, dtype: Any) -> Arguments:
    kernel = next((each for each in kernels if each.backend in (place.backend, Backend.ALL_BACKEND)), kernels[0])
    dtype = DataType(dtype or (DataType.FLOAT32 if DataType.FLOAT32 in kernel.dtypes else kernel.dtypes[0]))
    emulated = place != HOST and place.device.type == "cpu"
    elements = elements or (_COLUMNS if emulated else ELEMENTS[place.backend])
    width = math.gcd(elements, _COLUMNS)

    def objection(arguments: Arguments, dtype: DataType) -> str | None:
        try:
            key = pin(kernel, False, arguments, partial(meta_of, place=place)).plan.key
        except Exception as error:
            return str(error)
        return None if key.dtype is dtype else f"the key's dtype is {key.dtype}"

    recipe = recipe_of(kernel.schema) or Guesser(kernel, objection)
    for dims in (
        (elements // width, width),
        (elements,),
        (1, elements // width, width),
        (1, 1, elements // width, width),
    ):
        arguments = next(iter(recipe(dims, dtype).values()), None)
        if arguments and objection(arguments, dtype) is None:
            return with_own_seeds(arguments)
    raise InvalidArgumentError(f"no {dtype} arguments were found for {kernel.op}; pass them as to phi.run")


def _check_room(arguments: Arguments, place: Place, copies: int) -> None:
    """For what is still to be generated, its copy, the outputs and the plain copy."""
    metas = [each.meta() for each in tensors_in(arguments) if isinstance(each, Sample)]
    memory: float
    if place.device.type == "cuda":
        memory = torch.cuda.get_device_properties(place.device).total_memory
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    needed = copies * sum(max(Footprint.of(meta).span, meta.nbytes) for meta in metas)
    if needed > memory:
        raise InvalidArgumentError(f"bench: it would take some {size(needed)}, more than the memory of {place}")


class Copies:
    """The tensors that the kernels get, with the originals' strides and alignment."""

    def __init__(self, op: Op, arguments: Arguments, place: Place, backward: bool = False) -> None:
        _check_room(arguments, place, _COPIES_WITH_BACKWARD if backward else _COPIES_AT_ONCE)
        self.requiring_grad = {name for name, value in arguments.items() if getattr(value, "requires_grad", False)}
        self._places: dict[int, Place] = {}
        self._spans: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.arguments = dict(arguments)
        for name in arguments.keys() & op.inputs:
            value = arguments[name]
            if isinstance(value, Sequence):
                self.arguments[name] = [self._copy(item, place) for item in value]
            elif isinstance(value, Sample) or hasattr(value, "__dlpack__"):
                self.arguments[name] = self._copy(value, place)

    def _copy(self, source: Any, place: Place) -> torch.Tensor:
        if isinstance(source, Sample):
            original = source.tensor(place)
        else:
            view = DenseTensor(source)
            original, place = view.data.detach().resolve_conj().resolve_neg(), view.place
        count = Footprint.of(meta_of(original, place)).span // original.itemsize
        offset = original.data_ptr() % 64 // original.itemsize
        storage = original.new_empty(offset + count)
        self._spans.append((storage[offset:], original.as_strided((count,), (1,))))
        copy = storage.as_strided(original.shape, original.stride(), offset)
        self._places[id(copy)] = place
        return copy

    def meta_of(self, tensor: torch.Tensor) -> TensorMeta:
        return meta_of(tensor, self._places[id(tensor)])

    def restore(self) -> None:
        for copy, original in self._spans:
            copy.copy_(original)
