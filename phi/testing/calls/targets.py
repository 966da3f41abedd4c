"""What is to be checked or timed: the kernels that a name stands for, and where this machine can run them."""

import torch

from phi.core.errors import InvalidArgumentError
from phi.core.flags import EMULATE_GPU
from phi.core.place import HOST, Backend, Place
from phi.registry.define.kernel import Kernel
from phi.registry.define.op import Op
from phi.registry.define.table import list_kernels

NO_GPU = "there is no GPU here; FLAGS_emulate_gpu=1 runs Triton kernels in its interpreter"


def has_gpu() -> bool:
    return EMULATE_GPU or torch.cuda.is_available()


def places_for(kernel: Kernel) -> list[Place]:
    """Those of this machine on which it runs."""
    on_gpu = [Place("gpu")] if kernel.backend is not Backend.CPU and has_gpu() else []
    return [HOST] * (kernel.backend is not Backend.GPU) + on_gpu


def kernels_named_by(target: object) -> list[Kernel]:
    """A kernel with those stacked under it, all of an op's, or those that a function is registered as."""
    if isinstance(target, Kernel):
        return [target, *(kernels_named_by(target.stacked_on) if target.stacked_on else ())]
    if isinstance(target, Op | str):
        return list_kernels(target if isinstance(target, str) else target.name)
    registered = [kernel for kernel in list_kernels() if kernel.function is target]
    if len({kernel.op for kernel in registered}) == 1:
        return registered
    raise InvalidArgumentError(f"expected a kernel, an op or an op's name, not {target!r:.100}; see phi.list_kernels()")
