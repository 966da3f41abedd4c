"""How the items of a call's lists are shared among ranks, for a kernel that needs each one whole."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from phi.core.strides import Dims, row_major


@dataclass(frozen=True)
class Shards:
    """A DTensor's mesh and placements, and the dims of each whole item."""

    mesh: Any
    placements: tuple[Any, ...]
    dims: tuple[Dims, ...] = field(default=(), repr=False)

    def reduced(self, local: torch.Tensor, is_maximum: bool = False) -> torch.Tensor:
        """In place. Replicas count once."""
        for dim, placement in enumerate(self.placements):
            if not placement.is_replicate():
                dist.all_reduce(local, dist.ReduceOp.MAX if is_maximum else dist.ReduceOp.SUM, self.mesh.get_group(dim))
        return local

    def on_whole(self, function: Callable[[torch.Tensor], torch.Tensor], stack: torch.Tensor, dims: Dims) -> Any:
        """Given this rank's parts of some items, the same parts of the results. Each rank takes some whole items."""
        module: Any = sys.modules["torch.distributed.tensor"]
        stacked = [_behind_a_new_dim(placement) for placement in self.placements]
        dealt = [placement if placement.is_replicate() else module.Shard(0) for placement in self.placements]
        shape = torch.Size((len(stack), *dims))

        def moved(local: torch.Tensor, source: list[Any], target: list[Any]) -> Any:
            whole = module.DTensor.from_local(local, self.mesh, source, shape=shape, stride=row_major(shape))
            local = whole.redistribute(None, target).to_local()
            return (local.wait() if hasattr(local, "wait") else local).contiguous()

        return moved(function(moved(stack, stacked, dealt)), dealt, stacked)


def _behind_a_new_dim(placement: Any) -> Any:
    if placement.is_replicate():
        return placement
    strided = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return type(placement)(placement.dim + 1, **strided)
