"""DTensors, as FSDP2 and tensor parallelism make them. Each rank steps its own part."""

import sys
from typing import Any

import torch


def sharding_of(tensor: torch.Tensor) -> tuple[Any, tuple[Any, ...]] | None:
    """A DTensor's mesh and placements. There is none before its module, which is slow to load, is imported."""
    module: Any = sys.modules.get("torch.distributed.tensor")
    if module is None or not isinstance(tensor, module.DTensor):
        return None
    return tensor.device_mesh, tuple(tensor.placements)


def placed_like(grad: Any, param: Any) -> torch.Tensor:
    """Tensor parallelism can leave a grad as a partial sum."""
    placed: torch.Tensor = grad if grad.placements == param.placements else grad.redistribute(None, param.placements)
    return placed


def norm_across_shards(local_norm: torch.Tensor, sharding: Any, later: Any) -> torch.Tensor:
    """Replicas count once. So does the mesh, if its ranks sum their norms again in the process group `later`."""
    mesh, placements = sharding
    squares = local_norm.double().square()
    for dim, placement in enumerate(placements):
        if not placement.is_replicate():
            torch.distributed.all_reduce(squares, group=mesh.get_group(dim))
    if later is not None:
        squares /= len(set(mesh.mesh.flatten().tolist()).intersection(torch.distributed.get_process_group_ranks(later)))
    return squares.sqrt()
