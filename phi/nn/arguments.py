"""Check the arguments of a layer, in the names that its caller has used."""

import numbers
from typing import Any

import torch

from phi.core.dtype import FLOAT_TYPES
from phi.core.errors import InvalidArgumentError
from phi.registry.run import run

FLOATS = tuple(dtype.torch_dtype for dtype in FLOAT_TYPES)


def check_floats(layer: str, name: str, tensor: Any, dims: tuple[int, ...] | None = None) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.dtype not in FLOATS:
        found = tensor.dtype if isinstance(tensor, torch.Tensor) else type(tensor)
        raise InvalidArgumentError(f"{layer}: {name} is {found}; expected a torch tensor of {' or '.join(FLOAT_TYPES)}")
    if dims is not None and tensor.shape != dims:
        raise InvalidArgumentError(f"{layer}: {name} has dims {tuple(tensor.shape)}; expected {tuple(dims)}")


def check_beside(layer: str, name: str, tensor: Any, first: torch.Tensor, dims: tuple[int, ...] | None = None) -> None:
    """As in torch, a tensor on another device is a mistake. `phi.run` would copy it on every call."""
    check_floats(layer, name, tensor, dims)
    check_device(layer, name, tensor, first)


def check_device(layer: str, name: str, tensor: torch.Tensor, first: torch.Tensor) -> None:
    if tensor.device != first.device and tensor.ndim:
        raise InvalidArgumentError(f"{layer}: {name} is on {tensor.device}, but the first input is on {first.device}")


def as_number(value: Any) -> Any:
    """torch also takes a tensor without dimensions for a float."""
    return value.item() if isinstance(value, torch.Tensor) and not value.ndim else value


def checked_rate(p: float) -> float:
    if not isinstance(p, (float, int, numbers.Real)) or not 0 <= p <= 1:
        raise InvalidArgumentError(f"p is {p!r:.100}; expected a dropout probability from 0 to 1")
    return float(p)


def is_widened_by_autocast(x: torch.Tensor) -> bool:
    """Whether torch's norms and softmax would now give float32 for a half tensor. On a CPU they never do."""
    return x.is_cuda and x.dtype.itemsize == 2 and torch.is_autocast_enabled("cuda")


def autocast_of(x: torch.Tensor) -> torch.dtype | None:
    """The dtype of autocast on its device, if that is on."""
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # the first two are quicker
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def after_autocast(x: torch.Tensor) -> torch.dtype:
    """In which a matrix product takes it."""
    return x.dtype if x.dtype is torch.float64 else autocast_of(x) or x.dtype


def under_autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def flattened(tensor: torch.Tensor, first: int, last: int) -> torch.Tensor:
    """With these dimensions as one. Where that takes a copy, a trace shows it."""
    used = [axis for axis in range(first, last + 1) if tensor.shape[axis] != 1]
    for slower, faster in zip(used, used[1:]):  # noqa: B905, RUF007  (for Dynamo)
        if tensor.stride(slower) != tensor.stride(faster) * tensor.shape[faster]:
            return run("phi::contiguous", tensor).flatten(first, last)  # type: ignore[no-any-return]
    return tensor.flatten(first, last)
