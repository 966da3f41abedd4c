"""Many tensors as one argument."""

from collections.abc import Iterable, Sequence
from typing import Any, overload

import torch

from phi.core.dense_tensor import DenseTensor, wrap
from phi.core.place import Place


class TensorList(Sequence[DenseTensor]):
    """What a kernel gets for a list argument: a sequence that makes each `DenseTensor` only when it is asked for."""

    __slots__ = ("items", "places")
    items: Sequence[Any]  # torch tensors or DenseTensors, none of them sparse or nested
    places: Sequence[Place] | None  # None where torch knows them

    def __init__(self, tensors: Iterable[object]) -> None:
        given = list(tensors)
        views = [DenseTensor(each) for each in given]
        self.items = [each if isinstance(each, torch.Tensor) else view for each, view in zip(given, views, strict=True)]
        self.places = None

    @property
    def data(self) -> list[torch.Tensor]:
        """The torch tensors, as `torch._foreach` functions take them."""
        return [item.data if isinstance(item, DenseTensor) else item for item in self.items]

    def __len__(self) -> int:
        return len(self.items)

    @overload
    def __getitem__(self, index: int) -> DenseTensor: ...
    @overload
    def __getitem__(self, index: slice) -> "TensorList": ...
    def __getitem__(self, index: int | slice) -> "DenseTensor | TensorList":
        if isinstance(index, slice):
            return unchecked_list(self.items[index], self.places and self.places[index])
        item = self.items[index]
        if isinstance(item, DenseTensor):
            return item
        return wrap(item, self.places[index]) if self.places else DenseTensor(item)

    def __repr__(self) -> str:
        return f"<TensorList of {len(self)}>"


def unchecked_list(items: Sequence[Any], places: Sequence[Place] | None = None) -> TensorList:
    """For items of which none can be a nested tensor. A call finds any other fault."""
    listed = TensorList.__new__(TensorList)
    listed.items, listed.places = items, places
    return listed
