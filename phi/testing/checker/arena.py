"""One block of random bytes that holds a call's tensors, so that any byte which a kernel changes can be found."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from phi.core.memory.footprint import Footprint
from phi.core.meta import TensorMeta

# Between two tensors: room for a whole unmasked block of 4,096 float64s.
GUARD = 1 << 15
_ALIGNMENT = 256
_PERIOD = 1_048_573  # a prime, so that no two guards are alike

Bytes = npt.NDArray[np.uint8]


class _Region(NamedTuple):
    base: int  # where its storage begins
    start: int  # its first element
    end: int
    meta: TensorMeta


class Stray(NamedTuple):
    """The first byte that was changed, and should not have been."""

    position: int  # of the nearest tensor
    where: str  # "inside", "between", "before" or "after" its elements
    distance: int  # in elements, from its start or past its end


@functools.cache
def _noise() -> Bytes:
    return np.random.default_rng(0).integers(0, 256, _PERIOD, np.uint8)


class Arena:
    def __init__(self, contents: Mapping[int, tuple[TensorMeta, torch.Tensor | None]], salt: int) -> None:
        """For each position a meta, and the host tensor to copy if it has one. The noise differs with `salt`."""
        self._regions: dict[int, _Region] = {}
        base = GUARD
        for position, (meta, source) in contents.items():
            start = base + (0 if source is None else int(source.storage_offset()) % _ALIGNMENT * source.itemsize)
            region = self._regions[position] = _Region(base, start, start + Footprint.of(meta).span, meta)
            base = -(-(region.end + GUARD) // _ALIGNMENT) * _ALIGNMENT
        size = base + GUARD
        self._before = (_noise()[:size] if size <= _PERIOD else np.resize(_noise(), size)) ^ np.uint8(salt)
        for position, (_, source) in contents.items():
            _, start, end, _ = self._regions[position]
            if source is not None and end > start:
                span = source.as_strided(((end - start) // source.itemsize,), (1,))
                elements = self._elements(self._before, position)  # its gaps keep their noise
                elements[...] = np.ndarray(
                    elements.shape, elements.dtype, span.view(torch.uint8).numpy(), 0, elements.strides
                )
        device = next(iter(contents.values()))[0].place.device
        self._memory = torch.from_numpy(self._before).to(device, copy=True)

    def tensor(self, position: int) -> torch.Tensor:
        """It has a storage of its own, which begins where a real one would and takes in the guard behind it."""
        base, start, end, meta = self._regions[position]
        storage = self._memory.untyped_storage()[base : end + GUARD]
        empty = torch.empty(0, dtype=meta.dtype.torch_dtype, device=self._memory.device)
        return empty.set_(storage, (start - base) // meta.dtype.itemsize, meta.dims, meta.strides)

    def inspect(self, writable: Iterable[int]) -> tuple[dict[int, npt.NDArray[np.bool_]], Stray | None]:
        """Which elements of each writable tensor are as they were, and the first change outside of them."""
        after, unchanged = self._memory.to("cpu", copy=True).numpy(), {}
        for position in writable:
            if position in self._regions:
                now, then = (self._elements(image, position) for image in (after, self._before))
                unchanged[position] = np.asarray(now == then)
                now[...] = then
        if np.array_equal(after.view(np.uint64), self._before.view(np.uint64)):
            return unchanged, None
        return unchanged, self._locate(int(np.flatnonzero(after != self._before)[0]))

    def _elements(self, image: Bytes, position: int) -> npt.NDArray[Any]:
        _, start, _, meta = self._regions[position]
        dims, strides, itemsize = Footprint.of(meta)
        return np.ndarray(dims, f"u{itemsize}" if itemsize <= 8 else f"V{itemsize}", image.data, start, strides)

    def _locate(self, byte: int) -> Stray:
        def distance(position: int) -> int:
            region = self._regions[position]
            return max(region.start - byte, byte - region.end + 1, 0)

        position = min(self._regions, key=distance)
        _, start, end, meta = self._regions[position]
        itemsize = meta.dtype.itemsize
        if not start <= byte < end:
            return Stray(position, "before" if byte < start else "after", -(-distance(position) // itemsize))
        marks = np.zeros_like(self._before)
        marks[byte] = 1
        elements = self._elements(marks, position)
        inside = np.any(elements != np.zeros((), elements.dtype))
        return Stray(position, "inside" if inside else "between", (byte - start) // itemsize)
