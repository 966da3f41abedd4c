"""Start a loop: through the driver, through Triton, or in Triton's interpreter."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from phi.core.dtype import DataType
from phi.core.errors import UnsupportedError
from phi.core.support.locks import fork_safe_lock
from phi.kernels.gpu.lists.spec import Members
from phi.kernels.gpu.loop_spec import Extents, LoopPass, LoopSpec, SizedLaunch
from phi.kernels.gpu.loops.compiler import compile_loop, functor_of, loop_of
from phi.kernels.gpu.loops.conversions import INTERPRETED
from phi.kernels.gpu.loops.cuda_driver import direct_launch, load_directly
from phi.kernels.gpu.loops.disk_cache import tolerant_cache
from phi.kernels.gpu.loops.overlap import NEVER
from phi.kernels.gpu.loops.triton_internals import WITHOUT_TRITON, is_interpreting, lack_of_resources, load_binary
from phi.kernels.gpu.rows.spec import Rows
from phi.kernels.lowering.tiling import map_leaves
from phi.registry.observe.compiles import compiling

# The interpreter patches Triton's modules while it runs, and a binary should be built only once.
_lock = fork_safe_lock()


def load_passes(passes: Sequence[LoopPass], device: torch.device, address_count: int, number_count: int) -> SizedLaunch:
    """The passes' own blocks and geometries do not count: each launch brings its `Extents`."""
    if device.type == "cuda" and (INTERPRETED or is_interpreting()):
        raise UnsupportedError(
            "TRITON_INTERPRET is set, and Triton's interpreter cannot run phi's kernels on a GPU's memory. Unset it, "
            f"or {WITHOUT_TRITON}. FLAGS_emulate_gpu=1 interprets them on host tensors"
        )
    if INTERPRETED:
        return functools.partial(_one_by_one, passes, [_interpret] * len(passes))
    with _lock:
        binaries = [_binary(work.spec, device.index) for work in passes]
    starters = [functools.partial(_launch_through_triton, binary) for binary in binaries]
    through_triton = functools.partial(_one_by_one, passes, starters)
    return direct_launch(passes, binaries, through_triton, device.index, address_count, number_count) or through_triton


def _one_by_one(
    passes: Sequence[LoopPass],
    starters: Sequence[Callable[..., None]],
    extents: Extents,
    _: Sequence[torch.Tensor],
    addresses: tuple[int, ...],
    numbers: tuple[Any, ...],
    first: int = 0,
) -> None:
    integers = iter(extents.integers)
    sized = [
        work._replace(blocks=blocks, geometry=map_leaves(work.spec.geometry, lambda _: next(integers)))
        for work, blocks in zip(passes, extents.blocks, strict=True)
    ]
    for start, work in zip(starters[first:], sized[first:], strict=True):
        start(work, addresses, numbers)


@functools.cache  # never evicted: a captured CUDA graph may still use the binary
def _binary(spec: LoopSpec, gpu: int) -> Any:
    family = type(spec.shape).__name__ if isinstance(spec.shape, Members) else "GPU", spec.program.family
    noted = compiling("a loop with Triton", family, {"GPU": str(gpu), **spec.traits})
    with noted, torch.cuda.device(gpu), tolerant_cache():
        try:
            return _loaded(spec, gpu)
        except lack_of_resources():  # views in different layouts take shared memory too
            if not isinstance(spec.shape, Rows):
                raise
            return _loaded(spec._replace(shape=spec.shape.in_one_stage()), gpu)


def _loaded(spec: LoopSpec, gpu: int) -> Any:
    binary = compile_loop(spec)
    return binary if load_directly(binary, spec, gpu) else _in_triton(binary)


@functools.cache
def _in_triton(binary: Any) -> Any:
    with tolerant_cache():
        load_binary(binary)
    return binary


def _launch_through_triton(binary: Any, work: LoopPass, addresses: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
    groups = (tuple(addresses[position] for position in group) for group in work.groups.values())
    _in_triton(binary)[work.blocks, 1, 1](*groups, *_other_arguments(work, numbers))


def _interpret(work: LoopPass, addresses: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
    groups = (
        tuple(_pointer(addresses[at], dtype) for at, dtype in zip(work.groups[name], dtypes, strict=True))
        for name, dtypes in work.spec.pointer_groups.items()
    )
    with _lock, np.errstate(all="ignore"):
        loop_of(work.spec)[(work.blocks,)](*groups, *_other_arguments(work, numbers))


def _pointer(address: int, dtype: DataType) -> torch.Tensor:
    """The interpreter takes only a tensor's address and dtype, but wants one size of storage for each address."""
    if not address:  # of an empty tensor, which is never read
        return torch.empty(1, dtype=dtype.torch_dtype, device="cpu")
    return torch.frombuffer((ctypes.c_char * 8).from_address(address), dtype=dtype.torch_dtype)


def _other_arguments(work: LoopPass, numbers: Sequence[Any]) -> tuple[Any, ...]:
    by_value = tuple(float(numbers[position]) for position in work.numbers)
    return by_value, work.geometry, functor_of(work.spec), work.spec.shape, NEVER
