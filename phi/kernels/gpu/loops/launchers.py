"""Start the flat loop: through the driver, through Triton, or in Triton's interpreter."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from phi.core.locks import fork_safe_lock
from phi.kernels.gpu.flat_spec import FlatPass, FlatSpec
from phi.kernels.gpu.loops.compiler import compile_flat
from phi.kernels.gpu.loops.conversions import INTERPRETED
from phi.kernels.gpu.loops.cuda_driver import LoadedPass, direct_launch
from phi.kernels.gpu.loops.device_function import device_function
from phi.kernels.gpu.loops.disk_cache import tolerant_cache
from phi.kernels.gpu.loops.flat import flat_loop
from phi.registry.prepared import Launch, in_sequence

# The interpreter patches Triton's modules while it runs, and a binary should be built only once.
_lock = fork_safe_lock()


def load_passes(passes: Sequence[FlatPass], device: torch.device, address_count: int, number_count: int) -> Launch:
    if INTERPRETED:
        return in_sequence([functools.partial(_interpret, flat) for flat in passes])
    with _lock:
        binaries = [_binary(flat.spec, device.index) for flat in passes]
    loaded = [
        LoadedPass(flat, binary, functools.partial(_launch_through_triton, flat, binary))
        for flat, binary in zip(passes, binaries, strict=True)
    ]
    direct = direct_launch(loaded, device.index, address_count, number_count)
    return direct or in_sequence([each.through_triton for each in loaded])


@functools.cache  # never evicted: a captured CUDA graph may still use the binary
def _binary(spec: FlatSpec, gpu: int) -> Any:
    with torch.cuda.device(gpu), tolerant_cache():
        binary = compile_flat(spec)
        binary[1, 1, 1]  # loads it onto the GPU, without a launch
    return binary


def _launch_through_triton(
    flat: FlatPass, binary: Any, _: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]
) -> None:
    binary[flat.blocks, 1, 1](*_arguments(flat, addresses, numbers))


def _interpret(flat: FlatPass, tensors: Sequence[torch.Tensor], _: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
    with _lock, np.errstate(all="ignore"):
        flat_loop[(flat.blocks,)](*_arguments(flat, tensors, numbers))


def _arguments(flat: FlatPass, tensors: Sequence[Any], numbers: Sequence[Any]) -> tuple[Any, ...]:
    spec = flat.spec
    groups = (tuple(tensors[position] for position in group) for group in flat.groups)
    by_value = tuple(float(numbers[position]) for position in flat.numbers)
    functor = device_function(spec.program, spec.inputs)
    return *groups, by_value, flat.numel, functor, spec.block
