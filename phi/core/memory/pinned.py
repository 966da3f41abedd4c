"""Host memory that a GPU's kernels read and write where it lies."""

import mmap
import re
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from phi.core.errors import HostMemoryError, InvalidArgumentError
from phi.core.torch_internals import storage_at

_PORTABLE_AND_MAPPED = 3  # so that every GPU finds it at the host's own address
_MEMINFO, _CGROUP = Path("/proc/meminfo"), Path("/sys/fs/cgroup")


def pinned_like(like: torch.Tensor) -> torch.Tensor:
    """With its dtype, dims and gapless strides. torch's own pool would round each size up to a power of two."""
    tensor = torch.empty(0, dtype=like.dtype, device="cpu")
    if not like.numel():
        return tensor.reshape(like.shape)
    memory = torch.frombuffer(_pinned_pages(like.nbytes), dtype=torch.uint8)
    return tensor.set_(memory.untyped_storage(), 0, like.shape, like.stride())


def is_pinned(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and (tensor.is_pinned() or not tensor.numel())


def seen_from(gpu: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as a tensor of that GPU, which does not keep it alive."""
    if not is_pinned(tensor):
        raise InvalidArgumentError("offloaded state must be in pinned host memory")
    storage = tensor.untyped_storage()
    seen = torch.empty(0, dtype=tensor.dtype, device=gpu)
    return seen.set_(
        storage_at(storage.data_ptr(), gpu, len(storage)), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def available_bytes() -> int:
    """Of the host's memory, and within a container's limit. Cached files would make way."""
    left = [1024 * _counts(_MEMINFO)["MemAvailable"]]
    with suppress(OSError, ValueError):  # there is no limit
        used = _counts(_CGROUP / "memory.stat")
        left.append(int((_CGROUP / "memory.max").read_text("ascii")) - used["anon"] - used["shmem"])
    return min(left)


def _counts(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count in re.findall(r"(\w+):?\s+(\d+)", path.read_text("ascii"))}


def _pinned_pages(size: int) -> mmap.mmap:
    """Linux grants more than it has, and kills a process that then touches it. So this asks first."""
    runtime: Any = torch.cuda.cudart()
    problem = f"offload=True cannot pin {size:,} more bytes of host memory"
    if size > (available := available_bytes()):
        raise HostMemoryError(f"{problem}, since {available:,} are left. moment_dtype=torch.int8 needs fewer")
    try:
        pages = mmap.mmap(-1, size)
    except OSError as error:
        raise HostMemoryError(f"{problem}: {error}") from None
    address = torch.frombuffer(pages, dtype=torch.uint8).data_ptr()
    if (status := runtime.cudaHostRegister(address, size, _PORTABLE_AND_MAPPED)) != runtime.cudaError.success:
        with suppress(RuntimeError):  # CUDA keeps the error for the next launch
            torch.ones(1, device="cuda")
        raise HostMemoryError(f"{problem}: {runtime.cudaGetErrorString(status)}")
    weakref.finalize(pages, runtime.cudaHostUnregister, address).atexit = False
    return pages
