"""The private interfaces of torch that a trace of torch's own copies uses.

Without the mode there is no such trace. Without the others it lists fewer copies, or not where they came from.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from types import NoneType
from typing import Any

import torch

from phi.core.torch_internals import gives, is_lazy_zeros, private, refuse

with suppress(ImportError):
    import torch.utils._python_dispatch

running_node: Callable[[], Any] = private(
    "_C._current_autograd_node", NoneType, lambda get: get() is None or get().name()
)
"""The node whose backward this thread is in, or None."""


def number_of(node: Any) -> int | None:
    """Its place among the nodes that its forward thread has made."""
    number: int | None = getattr(node, "_sequence_nr", NoneType)()
    return number


_next_node_number = private("_C._autograd._get_sequence_nr", int, gives(int))


def newest_node_number() -> int:
    """Of the last node that this thread has made. It never changes if torch does not say."""
    return int(_next_node_number()) - 1


class _MissingMode:
    def __init__(self) -> None:
        refuse("watching torch's own copies")


_mode_type = private("utils._python_dispatch.TorchDispatchMode", _MissingMode, lambda kind: isinstance(kind, type))


def dispatch_mode_type() -> Any:
    """The documented base of a mode that sees every op, which has no public name."""
    return _mode_type


def _keys_by_device(key_set: Any) -> dict[str, Any]:
    return {"cpu": key_set(torch._C.DispatchKey.CPU), "cuda": key_set(torch._C.DispatchKey.CUDA)}


_key_set = private("_C.DispatchKeySet", None, lambda kind: _keys_by_device(kind)["cpu"].has(torch._C.DispatchKey.CPU))
_BACKEND_KEYS = _keys_by_device(_key_set) if _key_set else {}


def backend_keys(tensors: Sequence[torch.Tensor]) -> Any:
    """What `op.redispatch` takes to go straight to a kernel. None unless all are plain tensors on one CPU or GPU."""
    kinds = {tensor.device.type for tensor in tensors}
    if len(kinds) != 1 or any(tensor.is_neg() or tensor.is_conj() or is_lazy_zeros(tensor) for tensor in tensors):
        return None
    return _BACKEND_KEYS.get(kinds.pop())
