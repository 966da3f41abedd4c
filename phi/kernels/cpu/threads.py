"""Find torch's own OpenMP threads, for generated code to run on."""

import ctypes
import functools
import os
from typing import NamedTuple

import torch

from phi.core.torch_internals import extension_library

_forked = False


class OpenMP(NamedTuple):
    """The addresses of the runtime's functions, which are named as in C."""

    GOMP_parallel: int = 0
    omp_get_thread_num: int = 0
    omp_get_num_threads: int = 0


@functools.cache
def openmp() -> OpenMP | None:
    """The runtime that torch is linked to. A process may hold others, whose threads would compete with torch's."""
    try:
        library = ctypes.CDLL(extension_library())
        return OpenMP(*(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in OpenMP._fields))
    except (OSError, AttributeError):
        return None


def thread_count() -> int:
    """All of torch's threads, even for a small tensor: a smaller team makes libgomp end the threads left over."""
    return 1 if _forked else torch.get_num_threads()


def _note_fork() -> None:
    """A child inherits the pool's bookkeeping but not its threads, and would wait for them forever."""
    global _forked
    _forked = True
    if openmp.cache_info().currsize:  # phi may be what started the pool, and then must keep torch off it too
        torch.set_num_threads(1)


# At import, and not at the first launch: torch may have started the pool before then.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
