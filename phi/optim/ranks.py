"""Which ranks hold the rest of a model. A DTensor says so itself, but a plain tensor that is a shard does not."""

import gc
import sys
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from phi.core.errors import InvalidArgumentError
from phi.optim.torch_internals import FlatShard, flat_handle_type, flat_shards
from phi.optim.views import sharding_of

NormGroup: TypeAlias = dist.ProcessGroup | DeviceMesh | Literal[False] | None
IN_DOUBT = (
    "cannot tell whether other ranks hold other parts of this model, which the grads' norm would leave out. "
    "If so, pass their process group as norm_group. If they hold copies, as under DDP, pass norm_group=False"
)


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
    """Worked out from all of the params, so that a rank with no grads joins the same collectives."""

    def __init__(self, params: list[torch.Tensor], norm_group: Any, optimizer: object = None) -> None:
        self._params = set(map(id, params))
        self._device = params[0].device if params else torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.group: Any = norm_group or None  # over which the whole norm is summed
        self.fsdp_groups: dict[int, Any] = {}  # by the id of each param that FSDP1 has sharded
        self.is_in_doubt = False
        if norm_group is None and has_ranks() and dist.get_world_size() > 1:
            self._find_groups(optimizer, params)

    def serves(self, params: list[torch.Tensor]) -> bool:
        return self._params == set(map(id, params))

    @property
    def is_local(self) -> bool:
        return self.group is None and not self.fsdp_groups

    def norm_across(self, group: Any, local_norm: torch.Tensor) -> torch.Tensor:
        """On a device that the group serves: NCCL takes no host memory, where FSDP1 may keep the params."""
        served = [each.partition(":")[0] for each in dist.get_backend_config(group).split(",")]
        squares = local_norm.to(self._device if self._device.type in served else served[0], torch.float64).square()
        dist.all_reduce(squares, group=group)
        return squares.sqrt()

    def _find_groups(self, optimizer: object, params: list[torch.Tensor]) -> None:
        world = dist.get_world_size()
        for zero in _instances(getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)):
            if optimizer is not None and getattr(zero, "optim", None) is optimizer:
                self.group, self.is_in_doubt = zero.process_group, zero.world_size < world
                self._device = next((x.device for each in zero.param_groups for x in each["params"]), self._device)
                return
        flat = flattened_params()
        meshes = [sharding[0].size() for sharding in map(sharding_of, params) if sharding is not None]
        self.is_in_doubt = max(meshes, default=world) < world  # the other ranks may hold other stages of a pipeline
        for param in params:
            found = flat.get(id(param))
            if found is not None and found.group is not None:
                self.fsdp_groups[id(param)] = found.group
            if param.requires_grad or param.grad is not None:
                self.is_in_doubt |= sharding_of(param) is None and not (found and found.has_every_rank)


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def flattened_params() -> dict[int, FlatShard]:
    """By the id of each that FSDP1 manages."""
    if not has_ranks():
        return {}
    return {id(param): found for found in flat_shards(_instances(flat_handle_type())) for param in found.params}


def _instances(kind: Any) -> list[Any]:
    """Neither FSDP1 nor ZeRO leaves a way from a param or an optimizer back to it. An instance refers to its class."""
    if kind is None:
        return []
    own = [each for each in gc.get_referrers(kind) if type(each) is kind]
    return own + [each for subclass in kind.__subclasses__() for each in _instances(subclass)]
