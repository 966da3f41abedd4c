"""Put the seed and offset of a call into memory on its device, where its loops read them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from phi import functor as fn
from phi.core.dtensor import as_on_first_rank, whole_of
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
    seed_and_offset = _reader(op, binding)
    writer = cache(lambda: _prepare_writer(place, prepare))

    def seeder(tensors: Sequence[torch.Tensor], numbers: tuple[Any, ...]) -> torch.Tensor:
        seed, offset = seed_and_offset(numbers)
        if given is not None and readable and wanted is None:
            return tensors[given.position]

        pair = allocate() if wanted is None else tensors[wanted.position]
        if given is not None:
            return pair.copy_(tensors[given.position])
        if seed is None:
            return pair.random_(0, DRAWN_BELOW)  # one of torch's own kernels, which a CUDA graph replays afresh
        address = pair.data_ptr()
        writer()((pair, pair), (address, address + 8), (_signed(seed), _signed(offset)))
        return pair

    return seeder


def pair_in_torch_ops(
    op: str, binding: Binding, tensors: list[Any], numbers: tuple[Any, ...], like: torch.Tensor
) -> torch.Tensor:
    """The same without addresses, on the device of `like`. The ranks of a DTensor all take the first one's draw."""
    given, wanted = binding.inputs["seed_offset"], binding.outputs.get("seed_offset_out")
    seed, offset = _reader(op, binding)(numbers)
    pair: torch.Tensor
    if given is not None:
        pair = whole_of(tensors[given.position]).to(like.device, copy=True)
    elif seed is None:
        pair = as_on_first_rank(like, torch.randint(DRAWN_BELOW, (2,), device=like.device))
    else:
        pair = torch.tensor([_signed(seed), _signed(offset)], device=like.device)
    if wanted is not None:
        tensors[wanted.position] = pair
    return pair


def _reader(op: str, binding: Binding) -> Callable[[tuple[Any, ...]], tuple[Any, Any]]:
    """Of the attributes `seed` and `offset`, among a call's numbers."""
    seed_at, offset_at = binding.numbers.get("seed"), binding.numbers.get("offset", 0)
    has_pair = binding.inputs["seed_offset"] is not None

    def read(numbers: tuple[Any, ...]) -> tuple[Any, Any]:
        seed, offset = (None, 0) if seed_at is None else (numbers[seed_at], numbers[offset_at])
        if has_pair and (seed is not None or offset):
            raise InvalidArgumentError(f"{op}: give either seed and offset, or seed_offset, and not both")
        if seed is None and offset:
            raise InvalidArgumentError(f"{op}: offset is {offset}, but there is no seed; give both, or neither")
        return seed, offset

    return read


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
