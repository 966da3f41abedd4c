"""softmax, and the activations of a gated MLP."""

import numbers
from typing import Any, Literal

import torch

from phi.core.errors import InvalidArgumentError
from phi.nn.arguments import check_beside, check_floats, is_widened_by_autocast
from phi.registry.run import run

Tensor = torch.Tensor


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.nn.functional.softmax` on phi's kernels."""
    return _along("softmax", input, dim, dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.log_softmax` on phi's kernels."""
    return _along("log_softmax", input, dim, dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`. The backward pass keeps only the two inputs."""
    check_floats("swiglu", "gate", gate)
    check_beside("swiglu", "up", up, gate)
    return run("phi::swiglu", gate, up)  # type: ignore[no-any-return]


def geglu(gate: Tensor, up: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`gelu(gate, approximate) * up`. The backward pass keeps only the two inputs."""
    check_floats("geglu", "gate", gate)
    check_beside("geglu", "up", up, gate)
    return run("phi::geglu", gate, up, approximate=approximate)  # type: ignore[no-any-return]


for _name in ("softmax", "log_softmax", "swiglu", "geglu"):
    torch.fx.wrap(_name)  # leaves for symbolic_trace


def _along(layer: str, x: Tensor, dim: int | None, dtype: torch.dtype | None) -> Tensor:
    options: dict[str, Any] = {}
    if isinstance(x, Tensor) and dtype is not None and dtype is not x.dtype:
        if dtype is torch.float32 and x.dtype in (torch.float16, torch.bfloat16):
            options["dtype"] = "float32"
        else:
            x = run("phi::cast", x, dtype=dtype)
    check_floats(layer, "input", x)
    if dtype is None and is_widened_by_autocast(x):
        options["dtype"] = "float32"

    rank = max(x.ndim, 1)
    dim = (0 if rank in (1, 3) else 1) if dim is None else dim  # as torch guesses it
    if not isinstance(dim, (int, numbers.Integral)) or not -rank <= dim < rank:
        raise InvalidArgumentError(f"{layer}: dim is {dim!r:.100}; expected one from {-rank} to {rank - 1}")
    axis, order = int(dim) % rank, list(range(rank))
    if axis == rank - 1 and x.ndim and x.is_contiguous():
        return run(f"phi::{layer}", x, **options)  # type: ignore[no-any-return]

    order[axis], order[-1] = order[-1], order[axis]  # so that the result is contiguous, as torch's is
    out: Tensor = run(f"phi::{layer}", x.transpose(axis, -1) if x.ndim else x[None], dim_order=tuple(order), **options)
    return out.transpose(axis, -1) if x.ndim else out[0]
