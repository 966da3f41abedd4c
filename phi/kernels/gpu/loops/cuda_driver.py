"""Load and launch compiled kernels through the CUDA driver, which skips Triton's argument handling.

Triton 3.6 would build a launcher in C for each kernel, which takes as long as compiling the kernel does.

A plan packs its arguments once, and each call is one `cuLaunchKernelEx` through ctypes. Triton launches any binary
whose parameter list is not the expected one. Triton's launch hooks do not see direct launches. `torch.profiler` does.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from phi.core.torch_internals import current_stream
from phi.kernels.gpu.loop_spec import Extents, Frame, LoopPass, LoopSpec, SizedLaunch
from phi.kernels.gpu.loops.triton_internals import plain_kernel
from phi.kernels.lowering.tiling import leaves

# Triton ends each kernel's parameters with pointers to scratch memory, which are null where it needs none.
_MAX_SCRATCH_POINTERS = 2
_SLOT_BYTES = 8
# One CUlaunchAttribute: PROGRAMMATIC_STREAM_SERIALIZATION, padding, and a value of 64 bytes. See `overlap.py`.
_MAY_START_EARLY = (ctypes.c_int * 18)(6, 0, 1)
_CAPTURES_EARLY_STARTS_FROM = 12030  # the driver's version
_SHARED_WITHOUT_ASKING = 48 << 10  # bytes
_MOST_DYNAMIC_SHARED, _PREFER_SHARED = 8, 1  # a CUfunction_attribute, and a CUfunc_cache
_functions: dict[Any, int] = {}  # the CUfunction of each binary that was loaded here


class _LaunchConfig(ctypes.Structure):
    """The driver's CUlaunchConfig."""

    _fields_ = (
        ("blocks", ctypes.c_uint),
        ("rest_of_grid", ctypes.c_uint * 2),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class _Frames(threading.local):
    """A call takes one out while it fills it, since a signal's handler could make the same call."""

    def __init__(self) -> None:
        self.idle: list[Any] = []


@functools.cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _launch_kernel_ex() -> Any:
    try:
        return _driver().cuLaunchKernelEx
    except (OSError, AttributeError):
        return None


@functools.cache
def _driver_version() -> int:
    version = ctypes.c_int()
    _driver().cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _ensure_context(gpu: int) -> None:
    """A new thread has none until it calls CUDA's runtime. Its launch would fail, which NVIDIA's sanitizer reports."""
    driver, context, device = _driver(), ctypes.c_void_p(), ctypes.c_int()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    if not context and not driver.cuDeviceGet(ctypes.byref(device), gpu):
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        driver.cuCtxSetCurrent(context)


def has_plain_parameters(binary: Any, spec: LoopSpec) -> bool:
    """Whether the binary takes just: the pointers, the float64 numbers, the integers, and unused scratch pointers."""
    if (kernel := plain_kernel(binary)) is None:
        return False
    pointers = sum(map(len, spec.pointer_groups.values()))
    expected = ["u64"] * pointers + ["f64"] * spec.numbers + [f"u{name[1:]}" for name in leaves(spec.geometry)]
    return any(kernel.parameters == expected + ["u64"] * scratch for scratch in range(_MAX_SCRATCH_POINTERS + 1))


def load_directly(binary: Any, spec: LoopSpec, gpu: int) -> bool:
    """Onto the current GPU. False if the binary is left to Triton, which also gives the cause of any failure."""
    kernel = plain_kernel(binary)
    if kernel is None or not has_plain_parameters(binary, spec) or _launch_kernel_ex() is None:
        return False
    _ensure_context(gpu)
    driver, module, function = _driver(), ctypes.c_void_p(), ctypes.c_void_p()
    failed = driver.cuModuleLoadData(ctypes.byref(module), kernel.image)
    failed = failed or driver.cuModuleGetFunction(ctypes.byref(function), module, kernel.name.encode())
    if kernel.shared_bytes > _SHARED_WITHOUT_ASKING:
        failed = failed or driver.cuFuncSetCacheConfig(function, _PREFER_SHARED)
        failed = failed or driver.cuFuncSetAttribute(function, _MOST_DYNAMIC_SHARED, kernel.shared_bytes)
    if function.value and not failed:
        _functions[binary] = function.value
    return binary in _functions


def direct_launch(
    passes: Sequence[LoopPass],
    binaries: Sequence[Any],
    through_triton: Callable[..., None],
    gpu: int,
    address_count: int,
    number_count: int,
) -> SizedLaunch | None:
    """None if a binary needs Triton's own launch. `through_triton` also takes the pass to start from."""
    if not all(binary in _functions for binary in binaries):
        return None
    launch_kernel = _launch_kernel_ex()
    pack = struct.Struct(f"={address_count}Q{number_count}d").pack_into
    frames = _Frames()

    def launch(
        extents: Extents, tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]
    ) -> None:
        idle_frames = frames.idle
        try:
            slots, launches, last_extents = idle_frames.pop()
        except IndexError:
            _ensure_context(gpu)
            slots, launches, last_extents = *_new_frame(passes, binaries, address_count, number_count), None
        if extents is not last_extents:
            slots[address_count + number_count : -1] = extents.integers
            for (config, *_), blocks in zip(launches, extents.blocks):  # noqa: B905  (strict= costs time)
                config.blocks = blocks
        pack(slots, 0, *addresses, *numbers)
        stream = current_stream(gpu)
        for config, arguments, index in launches:
            config.stream = stream
            if launch_kernel(*arguments):
                # Nothing ran. Triton tries again, and raises if it fails too.
                through_triton(extents, tensors, addresses, numbers, index)
                break
        idle_frames.append((slots, launches, extents))

    new_frame = functools.partial(_new_frame, passes, binaries, address_count, number_count)
    launch.__dict__["frame"] = functools.partial(_DirectFrame, new_frame, pack, through_triton, gpu)
    return launch


class _DirectFrame(Frame):
    def __init__(self, new_frame: Any, pack: Any, through_triton: Any, gpu: int, extents: Extents) -> None:
        self._through_triton, self._extents, self._gpu = through_triton, extents, gpu
        (slots, self._launches), self._launch_kernel = new_frame(), _launch_kernel_ex()
        self._pack = functools.partial(pack, slots, 0)
        slots[-1 - len(extents.integers) : -1] = extents.integers
        for (config, *_), blocks in zip(self._launches, extents.blocks, strict=True):
            config.blocks, config.stream = blocks, current_stream(gpu)

    def fill(self, addresses: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
        self._arguments = addresses, numbers
        self._pack(*addresses, *numbers)

    def start(self) -> None:
        for _, arguments, index in self._launches:
            if self._launch_kernel(*arguments):
                _ensure_context(self._gpu)
                self._through_triton(self._extents, (), *self._arguments, index)
                break


def _new_frame(
    passes: Sequence[LoopPass], binaries: Sequence[Any], address_count: int, number_count: int
) -> tuple[Any, list[Any]]:
    """Slots for a call's addresses and numbers, the passes' integers, and a null; and launches that point into them.

    A 32-bit integer is read from the low half of its slot.
    """
    counts = [len(leaves(work.spec.geometry)) for work in passes]
    start = address_count + number_count
    null = start + sum(counts)
    slots = (ctypes.c_int64 * (null + 1))()
    launches = []
    for index, (work, binary, count) in enumerate(zip(passes, binaries, counts, strict=True)):
        used = [*(at % address_count for at in work.pointers), *(address_count + at for at in work.numbers)]
        used += [*range(start, start + count), *[null] * _MAX_SCRATCH_POINTERS]
        start += count
        parameters = (ctypes.c_void_p * len(used))(*(ctypes.addressof(slots) + _SLOT_BYTES * at for at in used))
        kernel, function = plain_kernel(binary), ctypes.c_void_p.from_param(_functions[binary])
        assert kernel is not None
        config = _LaunchConfig(0, (1, 1), (kernel.threads, 1, 1), kernel.shared_bytes)
        if kernel.waits and _driver_version() >= _CAPTURES_EARLY_STARTS_FROM:
            config.attributes, config.attribute_count = ctypes.addressof(_MAY_START_EARLY), 1
        arguments = ctypes.byref(config), function, ctypes.byref(parameters), None
        launches.append((config, arguments, index))
    return slots, launches
