"""The reference loop: any functor over row-major tensors, a chunk at a time, with NumPy."""

from collections.abc import Sequence
from typing import Any

import torch

from phi.functor import Functor, Program
from phi.kernels.cpu.numpy_function import numpy_function
from phi.kernels.cpu.scalars import scalar_reader, with_host_scalars
from phi.kernels.cpu.storage import flat_view, store, widened
from phi.kernels.functor_call import FunctorCall
from phi.registry.prepared import Binding, Launch, do_nothing

# Temporaries of this many elements stay in cache, and bound the extra memory.
CHUNK = 1 << 14


def prepare_reference(functor: Functor, binding: Binding) -> Launch:
    call = FunctorCall(functor, binding)
    elements = _prepare_elements(call.part(call.elements), binding) if call.elements else do_nothing
    return with_host_scalars(call.part(call.scalars), binding, elements)


def _prepare_elements(program: Program, binding: Binding) -> Launch:
    numel, compute_type = binding.lead.numel, binding.lead.dtype.compute_type
    function = numpy_function(program)
    inputs = program.inputs
    elements = {name: slot for name, step in inputs.items() if step.per_element and (slot := binding.inputs[name])}
    scalar_names = [name for name in inputs if name not in elements]
    read_scalars = scalar_reader(scalar_names, binding)
    outputs = [binding.outputs[name] for name in program.output_names]

    def launch(tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
        values = dict(zip(scalar_names, read_scalars(tensors, numbers), strict=True))
        views = {at: flat_view(addresses[at], numel, meta.dtype) for at, meta in (*elements.values(), *outputs)}
        for start in range(0, numel, CHUNK):
            chunk = slice(start, start + CHUNK)
            for name, (at, meta) in elements.items():
                values[name] = widened(views[at][chunk], meta.dtype, compute_type)
            skip, results = function([values[name] for name in inputs])
            if skip:
                return
            for (at, meta), result in zip(outputs, results, strict=True):
                store(views[at][chunk], result, meta.dtype)

    return launch
