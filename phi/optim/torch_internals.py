"""The private attributes of torch's optimizers, schedulers, DTensors and FSDP1 that phi's optimizers use."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple

import torch

from phi.core.strides import row_major
from phi.core.torch_internals import PROFILER_IS_ON

_optimizer_module = vars(sys.modules[torch.optim.Optimizer.__module__])
_profiler_module = vars(torch.autograd.profiler)


def step_is_observed(optimizer: Any) -> bool:
    """Whether torch's wrapper around a step has anything to do: for a hook, or for a profiler. In doubt it has."""
    try:
        own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        shared = _optimizer_module["_global_optimizer_pre_hooks"] or _optimizer_module["_global_optimizer_post_hooks"]
        return bool(own or shared or _profiler_module[PROFILER_IS_ON])
    except (AttributeError, KeyError):
        return True


def has_own_pre_hooks(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_optimizer_step_pre_hooks", None))


@contextmanager
def as_a_step(optimizer: Any) -> Iterator[None]:
    """Tell its hooks and its scheduler, as torch's wrappers of `step` do."""

    def hooks(kind: str) -> list[list[Any]]:
        shared = _optimizer_module.get(f"_global_optimizer_{kind}_hooks", {})
        return [list(each.values()) for each in (shared, getattr(optimizer, f"_optimizer_step_{kind}_hooks", {}))]

    for hook in chain(*hooks("pre")):
        hook(optimizer, (optimizer,), {})
    yield
    optimizer._opt_called = True
    for hook in chain(*reversed(hooks("post"))):
        hook(optimizer, (optimizer,), {})


def sharded_like(like: Any, local: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    """A DTensor with the same placements. `from_local` would move its part to the mesh's device."""
    strides = like.stride() if dims == like.shape and not local.is_contiguous() else row_major(dims)
    spec = like._spec
    meta = type(spec.tensor_meta)(torch.Size(dims), strides, local.dtype)
    sharded: torch.Tensor = type(like)(local, spec.shallow_copy_with_tensor_meta(meta), requires_grad=False)
    return sharded


def leave_unscaling_to_the_scaler(optimizer: Any) -> None:
    """Take back what torch sets for fused=True. With it Lightning refuses to clip, and Accelerate misses skips."""
    vars(optimizer).pop("_step_supports_amp_scaling", None)


class FlatShard(NamedTuple):
    """What FSDP1 has flattened into one param."""

    params: list[torch.Tensor]  # that one, and with `use_orig_params` the user's
    group: Any  # over which it is sharded, if it is
    has_every_rank: bool  # each holds a shard or a copy


def flat_handle_type() -> type | None:
    return getattr(sys.modules.get("torch.distributed.fsdp._flat_param"), "FlatParamHandle", None)


def flat_shards(handles: Sequence[Any]) -> list[FlatShard]:
    """A handle that cannot be read is left out. The optimizer then warns, and asks for `norm_group`."""
    shards = []
    for handle in handles:
        with suppress(AttributeError):
            flat, group = handle.flat_param, handle.process_group
            is_whole = "HYBRID" in handle._sharding_strategy.name or group.size() == torch.distributed.get_world_size()
            sharded_over = group if handle.uses_sharded_strategy else None
            shards.append(FlatShard([flat, *(flat._params or ())], sharded_over, is_whole))
    return shards
