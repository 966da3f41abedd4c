"""Which ranks hold the rest of a model. A DTensor says so itself, but a plain tensor that is a shard does not."""

import gc
import sys
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from phi.core.errors import InvalidArgumentError
from phi.core.torch_internals import flat_handle_type, flat_shards
from phi.optim.shards import sharding_of

NormGroup: TypeAlias = dist.ProcessGroup | DeviceMesh | Literal[False] | None


def checked_norm_group(value: Any) -> Any:
    if value is None or value is False or isinstance(value, dist.ProcessGroup):
        return value
    if isinstance(value, DeviceMesh) and value.ndim == 1:
        return value.get_group()
    raise InvalidArgumentError(
        f"norm_group is {value!r:.100}; expected a process group that this rank is in, a 1-D mesh, False or None"
    )


@dataclass
class KeptByCopies:
    """A process group means nothing in another process, so a pickle has None in its place."""

    group: Any

    def __deepcopy__(self, memo: Any) -> "KeptByCopies":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Spread:
    """Worked out from all of an optimizer's params, so that a rank with no grads joins the same collectives."""

    def __init__(self, optimizer: torch.optim.Optimizer, norm_group: Any) -> None:
        params = [param for group in optimizer.param_groups for param in group["params"]]
        self._params = set(map(id, params))
        self._device = params[0].device if params else torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.group: Any = norm_group or None  # over which the whole norm is summed
        self.fsdp_groups: dict[int, Any] = {}  # by the id of each param that FSDP1 has sharded
        self.is_in_doubt = False
        if norm_group is None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self._find_groups(optimizer, params)

    def serves(self, optimizer: torch.optim.Optimizer) -> bool:
        return self._params == {id(param) for group in optimizer.param_groups for param in group["params"]}

    @property
    def is_local(self) -> bool:
        return self.group is None and not self.fsdp_groups

    def norm_across(self, group: Any, local_norm: torch.Tensor) -> torch.Tensor:
        """On a device that the group serves: NCCL takes no host memory, where FSDP1 may keep the params."""
        served = [each.partition(":")[0] for each in dist.get_backend_config(group).split(",")]
        squares = local_norm.to(self._device if self._device.type in served else served[0], torch.float64).square()
        dist.all_reduce(squares, group=group)
        return squares.sqrt()

    def _find_groups(self, optimizer: torch.optim.Optimizer, params: list[torch.Tensor]) -> None:
        world = dist.get_world_size()
        for zero in _instances(getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)):
            if getattr(zero, "optim", None) is optimizer:
                self.group, self.is_in_doubt = zero.process_group, zero.world_size < world
                self._device = next((x.device for each in zero.param_groups for x in each["params"]), self._device)
                return
        flat = {id(param): found for found in flat_shards(_instances(flat_handle_type())) for param in found.params}
        meshes = [sharding[0].size() for sharding in map(sharding_of, params) if sharding is not None]
        self.is_in_doubt = max(meshes, default=world) < world  # the other ranks may hold other stages of a pipeline
        for param in params:
            found = flat.get(id(param))
            if found is not None and found.group is not None:
                self.fsdp_groups[id(param)] = found.group
            if param.requires_grad or param.grad is not None:
                self.is_in_doubt |= sharding_of(param) is None and not (found and found.has_every_rank)


def _instances(kind: Any) -> list[Any]:
    """Neither FSDP1 nor ZeRO leaves a way from a param or an optimizer back to it. An instance refers to its class."""
    if kind is None:
        return []
    own = [each for each in gc.get_referrers(kind) if type(each) is kind]
    return own + [each for subclass in kind.__subclasses__() for each in _instances(subclass)]
