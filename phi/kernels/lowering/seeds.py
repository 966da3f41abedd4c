"""Put the seed and offset of a call into memory on its device, where its loops read them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from phi import functor as fn
from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.core.memory.allocation import allocator
from phi.core.meta import TensorMeta
from phi.core.place import Place
from phi.kernels.lowering.functor_call import Preparer, prepare_call
from phi.registry.define.prepared import Binding, Launch, Slot

DRAWN_BELOW = 2**63 - 1

Seeder = Callable[[Sequence[torch.Tensor], tuple[Any, ...]], torch.Tensor]
"""From a call's tensors and numbers to its pair. It also fills `seed_offset_out`."""


def prepare_seeder(op: str, binding: Binding, prepare: Preparer) -> Seeder:
    given, wanted, place = binding.inputs["seed_offset"], binding.outputs.get("seed_offset_out"), binding.lead.place
    allocate = allocator(TensorMeta((2,), DataType.INT64, place))
    readable = given is not None and given.meta.is_contiguous and not any(binding.signs_of(given))
    seed_at, offset_at = binding.numbers.get("seed"), binding.numbers.get("offset", 0)
    writer = cache(lambda: _prepare_writer(place, prepare))

    def seeder(tensors: Sequence[torch.Tensor], numbers: tuple[Any, ...]) -> torch.Tensor:
        seed, offset = (None, 0) if seed_at is None else (numbers[seed_at], numbers[offset_at])
        if given is not None:
            if seed is not None or offset:
                raise InvalidArgumentError(f"{op}: give either seed and offset, or seed_offset, and not both")
            if readable and wanted is None:
                return tensors[given.position]
        elif seed is None and offset:
            raise InvalidArgumentError(f"{op}: offset is {offset}, but there is no seed; give both, or neither")

        pair = allocate() if wanted is None else tensors[wanted.position]
        if given is not None:
            return pair.copy_(tensors[given.position])
        if seed is None:
            return pair.random_(0, DRAWN_BELOW)  # one of torch's own kernels, which a CUDA graph replays afresh
        address = pair.data_ptr()
        writer()((pair, pair), (address, address + 8), (_signed(seed), _signed(offset)))
        return pair

    return seeder


@fn.functor(scalars=["first", "second"])
def _two_numbers(seed: fn.Value, offset: fn.Value) -> dict[str, fn.Value]:
    return {"first": seed, "second": offset}


def _prepare_writer(place: Place, prepare: Preparer) -> Launch:
    """A copy from the host would wait for the GPU, and could not be captured."""
    cell = TensorMeta((), DataType.INT64, place)
    binding = Binding({}, {"first": Slot(0, cell), "second": Slot(1, cell)}, {"seed": 0, "offset": 1}, {}, {}, cell)
    return prepare_call(_two_numbers, prepare, None, binding)


def _signed(word: int) -> int:
    return word - 2**64 if word >= 2**63 else word
