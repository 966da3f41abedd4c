"""Whether real memory stands behind a tensor. Its dims and its address do not tell."""

import torch

from phi.core.dense_tensor import check_dense
from phi.core.errors import InvalidArgumentError
from phi.core.memory.footprint import Footprint


def check_backed(name: str, tensor: torch.Tensor) -> None:
    """A storage can be resized under its views."""
    try:
        storage = tensor.untyped_storage()
        held = storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError:
        raise InvalidArgumentError(f"{name} has no memory, like autograd's zeros and torch.func's tensors") from None
    itemsize, span = tensor.itemsize, Footprint.of_tensor(tensor).span
    if span and not held:
        raise InvalidArgumentError(f"{name} has no memory; its storage was freed")
    if span and held < (needed := int(tensor.storage_offset()) * itemsize + span):
        raise InvalidArgumentError(f"{name} needs {needed} bytes, but its storage was resized to {held}")


def check_allocated(tensor: torch.Tensor) -> None:
    """A mode of torch's may hand out stand-ins for new tensors, whose address is 0."""
    try:
        check_dense(tensor)
    except InvalidArgumentError:
        raise InvalidArgumentError(
            "new tensors get no memory here, as under FakeTensorMode or torch.func, so no kernel can run"
        ) from None


def check_can_allocate() -> None:
    check_allocated(torch.empty(1, device="cpu"))
