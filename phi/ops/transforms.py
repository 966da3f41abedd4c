"""The copy behind the registry's transforms."""

import functools
import warnings
from contextlib import nullcontext
from functools import partial

import torch

from phi.core.dense_tensor import Signs
from phi.core.dtype import dtype_of
from phi.core.flags import on_change
from phi.core.memory.allocation import is_out_of_memory
from phi.core.meta import TensorMeta
from phi.core.place import HOST, Place, place_of
from phi.core.strides import Dims
from phi.kernels.cpu.generated import prepare_generated
from phi.kernels.cpu.isa import INSTRUCTION_SETS, can_use
from phi.kernels.gpu.functor_kernel import prepare_functor, triton_is_installed
from phi.kernels.lowering.functor_call import Preparer
from phi.ops.copies import copy, loops_can_convert, prepare_copy
from phi.registry.define.prepared import Binding, Launch, Slot
from phi.registry.define.source import caller
from phi.registry.execute.copying import set_copy_hook

_End = tuple[Dims, torch.dtype, Signs]

_broken_places: set[Place] = set()


def copy_through_loops(target: torch.Tensor, source: torch.Tensor) -> None:
    """torch keeps the copies between devices, those of one element, and those that no fast loop can make here."""
    if target.device != source.device and any((*Signs.of(target), *Signs.of(source))):
        # Between devices torch applies a lazy sign twice if the view has gaps. So only plain values cross.
        source = source.resolve_conj().resolve_neg().to(target.device)
    launch, place = None, place_of(target)
    if target.device == source.device and target.numel() > 1 and place not in _broken_places:
        views = ((tensor.stride(), tensor.dtype, Signs.of(tensor)) for tensor in (target, source))
        launch = _prepared(target.shape, place, *views)
    if launch is not None:
        try:
            with torch.cuda.device(target.device) if target.is_cuda else nullcontext():
                launch((target, source), (target.data_ptr(), source.data_ptr()), ())
            return
        except Exception as error:  # Triton may be installed, and yet lack a C compiler or not know the GPU
            if is_out_of_memory(error):
                raise
            _broken_places.add(place)
            warnings.warn(
                f"phi's copy loops cannot run on {place}, so torch makes the copies: {error!r}", stacklevel=caller()[1]
            )
    target.copy_(source)


@functools.lru_cache(maxsize=1024)
def _prepared(dims: Dims, place: Place, *views: _End) -> Launch | None:
    target, source = (TensorMeta(dims, dtype_of(dtype), place, strides) for strides, dtype, _ in views)
    backend = _fastest_backend(place)
    if backend is None or not loops_can_convert(source.dtype, target.dtype):
        return None
    signs = {position: view[2] for position, view in enumerate(views)}
    binding = Binding({"x": Slot(1, source)}, {"out": Slot(0, target)}, {}, {}, {}, target, signs)
    return prepare_copy(copy, backend, None, binding)


def _fastest_backend(place: Place) -> Preparer | None:
    if place != HOST:
        return prepare_functor if triton_is_installed() is True else None
    usable = [isa for isa in INSTRUCTION_SETS if can_use(isa) is True]
    return partial(prepare_generated, isa=usable[-1]) if usable else None


on_change(_prepared.cache_clear)
set_copy_hook(copy_through_loops)
