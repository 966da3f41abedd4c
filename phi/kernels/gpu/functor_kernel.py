"""Make a GPU kernel of a functor."""

import functools
import importlib.util
from collections.abc import Sequence, Set
from functools import partial
from typing import Any

import torch

from phi.compiler.graph import Graph
from phi.compiler.schedule import schedule
from phi.core.dtype import DataType
from phi.core.sizes import per_size
from phi.kernels.cpu.scalars import with_host_scalars
from phi.kernels.gpu.lists.lazy_rows import LazyRowsLaunch
from phi.kernels.gpu.loop_launch import ONE_BLOCK
from phi.kernels.gpu.scratch import Scratch
from phi.kernels.gpu.torch_pow import prepare_with_torch_pow
from phi.kernels.lowering.functor_call import FunctorCall
from phi.kernels.lowering.lazy_rows import lazy_input
from phi.kernels.lowering.passes import is_flat
from phi.registry.define.kernel import Unavailable
from phi.registry.define.prepared import Binding, Launch, do_nothing, in_sequence


@functools.cache
def triton_is_installed() -> bool | str:
    return importlib.util.find_spec("triton") is not None or Unavailable("Triton is not installed")


def prepare_functor(call: FunctorCall) -> Launch:
    """One pass over the elements, with small launches beside it for scalars and partial sums.

    No block may read a scalar that has already advanced, such as Adam's powers. So a second launch on the same stream
    writes the one-element outputs. A tensor that fits one block needs no second launch.
    """
    binding = call.binding
    on_gpu = call.scalars - call.on_host
    filled = on_gpu & call.filled
    streamed, cells = call.part(call.elements | filled), call.part(on_gpu - filled)
    is_lazy = bool(lazy_input(binding))
    if binding.lead.numel <= ONE_BLOCK and not (filled or is_lazy) and is_flat(streamed, binding):
        launch = _on_gpu([call.part(call.elements | on_gpu)], binding)
    elif filled or is_lazy or _has_costly_scalars(streamed):
        launch = _with_scalars_first(call.program.only(call.elements | on_gpu), on_gpu - filled, binding)
    else:
        launch = _on_gpu([streamed, cells], binding)  # in this order, so that no block sees a scalar's new value
    return with_host_scalars(call.part(call.scalars & call.on_host), binding, launch)


def _has_costly_scalars(program: Graph) -> bool:
    """Whether each thread would spend long on float64 scalars. What leads up to a `power` has its own launch."""
    operations = {step.operation for step in program.instructions if not step.per_element}
    return bool(operations & {"exp", "log", "sin", "cos"}) and "power" not in operations


def _with_scalars_first(program: Graph, cell_outputs: Set[str], binding: Binding) -> Launch:
    """One thread works out the scalars and writes the one-element outputs. The pass reads its results alone."""
    scalars, streamed = schedule(program, cell_outputs)
    scratch = Scratch([name for name in scalars.output_names if name not in cell_outputs], DataType.FLOAT64, binding)

    def launch(
        both: Launch, tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]
    ) -> None:
        both(*scratch.allocate(tensors, addresses, numbers)[1])

    if lazy_input(binding) in streamed.inputs:
        rows: Launch = LazyRowsLaunch(streamed, scratch.binding)
        return partial(launch, in_sequence([_on_gpu([scalars], scratch.binding), rows]))
    return per_size(partial, launch, _on_gpu([scalars, streamed], scratch.binding))


def _on_gpu(programs: list[Graph], binding: Binding) -> Launch:
    programs = [program for program in programs if program.outputs]
    return prepare_with_torch_pow(programs, binding) if programs else do_nothing
