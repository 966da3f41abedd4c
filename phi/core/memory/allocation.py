"""New tensors, from torch's allocator."""

import ctypes
import functools
import mmap
import re
from collections.abc import Callable
from typing import Any

import torch

from phi.core.memory.backing import check_allocated
from phi.core.meta import TensorMeta, meta_per_size
from phi.core.place import HOST
from phi.core.sizes import per_size
from phi.core.torch_internals import direct_allocator, func_transform_is_on

# From this size glibc maps fresh pages for each tensor, and faulting them in takes longer than any elementwise op.
HUGE_PAGES_FROM = 32 << 20


def allocate(meta: TensorMeta) -> torch.Tensor:
    tensor = torch.empty_strided(meta.dims, meta.strides, dtype=meta.dtype.torch_dtype, device=meta.place.device)
    if type(tensor) is not torch.Tensor or func_transform_is_on():
        check_allocated(tensor)
    if _wants_huge_pages(meta):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        whole_pages = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise()(tensor.data_ptr() + skipped, whole_pages, mmap.MADV_HUGEPAGE)  # only a hint, so it may fail
    return tensor


def allocator(meta: TensorMeta) -> Callable[[], torch.Tensor]:
    """The same, for repeated calls. A GPU tensor's device must be current."""
    direct = direct_allocator(meta.place.device)
    if direct is None or _wants_huge_pages(meta):
        return per_size(functools.partial, allocate, meta_per_size(meta))
    return per_size(functools.partial, direct, meta.dims, meta.strides, meta.dtype.torch_dtype)


def is_out_of_memory(error: BaseException) -> bool:
    """Such an error says nothing of the next attempt. torch's CPU allocator and CUDA raise a plain `RuntimeError`."""
    says_so = isinstance(error, RuntimeError) and re.search("can't allocate memory|out of memory", str(error))
    return bool(says_so) or isinstance(error, MemoryError | torch.OutOfMemoryError)


def _wants_huge_pages(meta: TensorMeta) -> bool:
    return meta.place == HOST and meta.nbytes >= HUGE_PAGES_FROM and hasattr(mmap, "MADV_HUGEPAGE")


@functools.cache
def _madvise() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )
