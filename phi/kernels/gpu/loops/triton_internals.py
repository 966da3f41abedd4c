"""What phi needs of Triton beyond its language, none of which Triton promises to keep."""

import functools
import inspect
import os
import re
import subprocess
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, NamedTuple

import torch
import triton

from phi.core.errors import UnsupportedError
from phi.kernels.gpu.toolchain import missing_build_tool

WITHOUT_TRITON = "set FLAGS_disabled_kernels='*_triton' to run the CPU kernels instead"
_LAUNCH_EXTRAS = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl")
_CACHE_METHODS = {
    "__init__": ["self", "key", "override", "dump"],
    "get_file": ["self", "filename"],
    "get_group": ["self", "filename"],
    "put": ["self", "data", "filename", "binary"],
}


def is_interpreting() -> bool:
    try:
        return bool(triton.knobs.runtime.interpret)
    except AttributeError:
        return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@contextmanager
def _without_fallback() -> Iterator[None]:
    """`kernel[grid](...)` cannot stand in: it rounds the numbers in a tuple to float32."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        raise UnsupportedError(
            f"phi cannot compile its GPU kernels with Triton {triton.__version__} ({error}); use Triton 3.6 to 3.9, "
            f"or {WITHOUT_TRITON}"
        ) from error


@contextmanager
def _building_in_c() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        has_run = isinstance(error, subprocess.CalledProcessError)
        if cause := missing_build_tool() or (has_run and "Triton's C compiler has failed. Name another in CC"):
            raise UnsupportedError(f"{cause}; or {WITHOUT_TRITON} ({error!s:.200})") from error
        raise


@_without_fallback()
def target_named(name: str) -> Any:
    """A target to compile for ahead of time, such as "sm_90" or "gfx942"."""
    kind = import_module("triton.backends.compiler").GPUTarget
    return kind("cuda", int(name[3:]), 32) if name.startswith("sm_") else kind("hip", name, 64)


@_without_fallback()
@_building_in_c()
def current_target() -> Any:
    if torch.version.cuda and torch.cuda.is_initialized():  # Triton's own driver must first be built in C
        return target_named("sm_{}{}".format(*torch.cuda.get_device_capability()))
    return triton.runtime.driver.active.get_current_target()


@_without_fallback()
def has_ptx(target: Any) -> bool:
    return bool(target.backend == "cuda")


@_without_fallback()
def can_overlap(target: Any) -> bool:
    return has_ptx(target) and bool(target.arch >= 90)


def compile_kernel(
    kernel: Any,
    types: Sequence[Any],
    constants: Sequence[Any],
    alignments: Mapping[tuple[str, int], int],
    warps: int,
    target: Any,
    registers: int = 0,
) -> Any:
    """`types` are those of the first parameters, and `constants` the rest. `alignments` are of items in tuples."""
    with _without_fallback():
        names = kernel.arg_names
        source = import_module("triton.compiler").ASTSource(
            fn=kernel,
            signature=dict(zip(names, (*types, *["constexpr"] * len(constants)), strict=True)),
            constexprs=dict(zip(names[len(types) :], constants, strict=True)),
            attrs={(names.index(name), at): [["tt.divisibility", size]] for (name, at), size in alignments.items()},
        )
    # Nothing is fused or flushed unless the functor says so. Every variant of a kernel then gives the same bits.
    # With fusion a layer norm's gradient would shift a row by another mean than its forward pass did, and lose digits.
    exact = dict.fromkeys(("enable_fp_fusion", "enable_reflect_ftz")[: 1 + has_ptx(target)], False)
    limit = {"maxnreg": registers} if registers and has_ptx(target) else {}
    binary = triton.compile(source, target=target, options={"num_warps": warps, **exact, **limit})
    # Triton drops an option that it does not know.
    if ignored := [name for name in exact if getattr(getattr(binary, "metadata", None), name, None) is not False]:
        message = f"Triton {triton.__version__} ignores {' and '.join(ignored)}, so results may differ in the last bits"
        warnings.warn(message, stacklevel=1)
    return binary


@_without_fallback()
@_building_in_c()
def load_binary(binary: Any) -> None:
    """Onto the current GPU. From then on `binary[grid](...)` launches it."""
    binary[1, 1, 1]


def lack_of_resources() -> tuple[type[Exception], ...]:
    """What loading raises for a binary that needs more shared memory than the GPU has."""
    kind = getattr(triton, "OutOfResources", None)
    return (kind,) if kind else ()


class PlainKernel(NamedTuple):
    """A kernel for NVIDIA's driver that needs no scratch memory and no launch attributes."""

    image: bytes  # the cubin
    name: str
    parameters: list[str]  # PTX types, such as "u64"
    threads: int
    shared_bytes: int
    waits: bool  # for the kernel before it, so that it may be launched early


@functools.cache
def plain_kernel(binary: Any) -> PlainKernel | None:
    """None in any doubt, as when TRITON_STORE_BINARY_ONLY has left no PTX to read."""
    with suppress(AttributeError, KeyError, TypeError):
        metadata = binary.metadata
        if metadata.num_ctas != 1 or any(getattr(metadata, name, 0) for name in _LAUNCH_EXTRAS):
            return None
        ptx = binary.asm["ptx"]
        if entry := re.search(r"\.entry (\w+)\((.*?)\)[^{]*?\.reqntid (\d+)", ptx, re.DOTALL):
            parameters = re.findall(r"\.param \.(\w+)", entry[2])
            sizes = int(entry[3]), int(metadata.shared)
            return PlainKernel(binary.asm["cubin"], entry[1], parameters, *sizes, "griddepcontrol.wait" in ptx)
    return None


def _file_cache_type() -> Any:
    with suppress(AttributeError, ImportError, TypeError, ValueError):
        kind = import_module("triton.runtime.cache").FileCacheManager
        if {name: list(inspect.signature(getattr(kind, name)).parameters) for name in _CACHE_METHODS} == _CACHE_METHODS:
            return kind
    return object


class FileCache(_file_cache_type()):  # type: ignore[misc]
    """Triton's manager of one entry on disk, with the methods in `_CACHE_METHODS`."""

    def move_to(self, folder: str) -> None:
        self.cache_dir = os.path.join(folder, self.key)
        self.lock_path = os.path.join(self.cache_dir, "lock")
        os.makedirs(self.cache_dir, exist_ok=True)


@contextmanager
def cached_by(manager: type[FileCache]) -> Iterator[None]:
    """A manager that the user has chosen stays. So does Triton's own, if it has changed."""
    settings: Any = getattr(getattr(triton, "knobs", None), "cache", None)
    if FileCache.__base__ is object or getattr(settings, "manager_class", "missing") is not None:
        yield
        return
    # Not in `settings.scope()`, which would also undo what other threads do to TRITON_CACHE_DIR meanwhile.
    settings.manager_class = manager
    try:
        yield
    finally:
        del settings.manager_class
