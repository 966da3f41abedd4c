"""Plain tensors beside a DTensor. Its module is slow to import, and is loaded already wherever there is one."""

import sys
from typing import Any

import torch


def is_dtensor(tensor: object) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def whole_of(tensor: Any) -> torch.Tensor:
    whole: torch.Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return whole


def local_of(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return local


def replicated_like(like: Any, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, which all ranks have alike, in a form that may meet `like` in an op."""
    result: torch.Tensor = type(like).from_local(tensor, like.device_mesh) if is_dtensor(like) else tensor
    return result


def part_like(like: Any, whole: torch.Tensor) -> torch.Tensor:
    """`whole`, which all ranks have alike, sharded as the DTensor `like` is."""
    distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
    part: torch.Tensor = distribute(whole, like.device_mesh, like.placements, src_data_rank=None)
    return part


def as_on_first_rank(like: Any, tensor: torch.Tensor) -> torch.Tensor:
    if not is_dtensor(like):
        return tensor
    first: torch.Tensor = sys.modules["torch.distributed.tensor"].distribute_tensor(tensor, like.device_mesh).to_local()
    return first
