"""Refuse a call with lists if a tensor's storage is too small for it."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from phi.core.backing import check_backed
from phi.core.distinct import map_distinct
from phi.registry.call import Call, naming
from phi.registry.prepared import Addresses, Mask

_storage, _offset, _capacity = torch.Tensor.untyped_storage, torch.Tensor.storage_offset, torch.UntypedStorage.nbytes


class StorageGuard:
    """Looks only at the tensors that have moved since it last did, as resizing a storage moves it."""

    def __init__(self, op: str, call: Call, spans: Addresses, foreign: Mask) -> None:
        self._op, self._call, self._spans = op, call, spans
        self._watched = (spans > 0) & ~foreign
        self._itemsizes = np.array(map_distinct(attrgetter("footprint.itemsize"), call.tensor_operands), np.int64)
        self.forget()

    def forget(self) -> None:
        self._passed = np.full(len(self._spans), -1)

    def check(self, tensors: Sequence[Any], addresses: Addresses, taking_part: Mask | None) -> None:
        moved = (addresses != self._passed) & self._watched
        (positions,) = (moved if taking_part is None else moved & taking_part).nonzero()
        if not len(positions):
            return
        picked = list(map(tensors.__getitem__, positions.tolist()))
        starts = np.fromiter(map(_offset, picked), np.int64, len(picked)) * self._itemsizes[positions]
        held = np.fromiter(map(_capacity, map(_storage, picked)), np.int64, len(picked))
        # Without memory, a view has its offset for an address.
        for at in positions[(held < starts + self._spans[positions]) | (addresses[positions] <= starts)]:
            with naming(self._op):
                check_backed(self._call.tensor_names[at], tensors[at])
        self._passed = addresses if taking_part is None else np.where(taking_part, addresses, -1)
