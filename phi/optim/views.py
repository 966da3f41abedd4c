"""From a user's tensors to those that a call takes: this rank's part of a DTensor, real views, and stand-ins."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from phi.core.memory.foreign import ForeignTensor
from phi.core.memory.pinned import seen_from
from phi.core.memory.selected_rows import SelectedRows
from phi.core.tensor_list import TensorList, unchecked_list
from phi.core.torch_internals import is_wrapper_type
from phi.interop.torch_internals import is_stand_in
from phi.registry.plan.form import PLAIN_TYPES
from phi.registry.run import run


def sharding_of(tensor: torch.Tensor) -> tuple[Any, tuple[Any, ...]] | None:
    """A DTensor's mesh and placements. There is none before its module, which is slow to load, is imported."""
    module: Any = sys.modules.get("torch.distributed.tensor")
    if module is None or not isinstance(tensor, module.DTensor):
        return None
    return tensor.device_mesh, tuple(tensor.placements)


def is_wrapped(tensor: torch.Tensor) -> bool:
    """Whether a step reaches it through copies. A fake tensor has nothing to copy."""
    return is_wrapper_type(type(tensor)) and not is_stand_in(tensor) and sharding_of(tensor) is None


def identity_of(tensor: torch.Tensor) -> int:
    """Tensors that are tied through `.data` have the same. It is the address, if there is one."""
    return (not is_wrapper_type(type(tensor)) and tensor.numel() and tensor.data_ptr()) or id(tensor)


def storage_of(tensor: torch.Tensor) -> int:
    """Views of one buffer have the same, too."""
    return (not is_wrapper_type(type(tensor)) and not tensor.is_sparse and tensor.untyped_storage().data_ptr()) or id(
        tensor
    )


def reachable(tensors: Sequence[Any], seen_by: torch.device | None = None) -> TensorList:
    """They are all DTensors or none is, and likewise complex. Offloaded state is `seen_by` a GPU."""
    if sharding_of(tensors[0]) is not None:
        tensors = [tensor.to_local() for tensor in tensors]
    if tensors[0].is_complex():
        tensors = list(map(torch.view_as_real, tensors))
    if seen_by is not None:
        tensors = [seen_from(seen_by, tensor) for tensor in tensors]
    if not PLAIN_TYPES.issuperset(map(type, tensors)):
        tensors = [ForeignTensor(tensor) if is_wrapped(tensor) else tensor for tensor in tensors]
    return unchecked_list(tensors)


def reachable_grads(grads: Sequence[Any], params: Sequence[Any], lazy: Sequence[bool] | None) -> TensorList:
    """`lazy` has a switch for each, if any may be sparse."""
    if sharding_of(params[0]) is not None:
        grads = list(map(_placed_like, grads, params))
    elif params[0].is_complex():
        grads = [run("phi::contiguous", grad) if grad.is_conj() else grad for grad in grads]
    listed = reachable(grads)
    if lazy is None:
        return listed
    pairs = zip(listed.items, lazy, strict=True)
    return unchecked_list([SelectedRows(x, is_lazy) if getattr(x, "is_sparse", False) else x for x, is_lazy in pairs])


def _placed_like(grad: Any, param: Any) -> torch.Tensor:
    """Tensor parallelism can leave a grad as a partial sum."""
    placed: torch.Tensor = grad if grad.placements == param.placements else grad.redistribute(None, param.placements)
    return placed
