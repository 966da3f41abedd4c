"""Raise for a row that fails a function's `require`, before anything is written."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from phi.compiler.rows import WIDTH
from phi.core.errors import UnmetRequirementError
from phi.core.sizes import per_size
from phi.core.strides import Dims
from phi.kernels.cpu.numpy_function import numpy_function
from phi.kernels.cpu.storage import view_at, widened
from phi.kernels.lowering.row_call import RowCall
from phi.registry.define.prepared import Launch


def with_requirements(call: RowCall, launch: Launch) -> Launch:
    tests, positions = call.requirements, call.binding.numbers
    if not tests.outputs:
        return launch
    function, inputs = numpy_function(tests), tests.inputs
    streams = {name: call.inputs[name][:2] for name in inputs if name in call.inputs}

    def checked(
        launch: Launch,
        dims: Dims,
        strides: Sequence[Dims],
        tensors: Sequence[torch.Tensor],
        addresses: tuple[int, ...],
        numbers: tuple[Any, ...],
    ) -> None:
        rows = (1, *dims[:-1])  # never 0-d
        given = {
            name: widened(view_at(addresses[position], rows, (0, *own), dtype), dtype, inputs[name].dtype)
            for (name, (position, dtype)), own in zip(streams.items(), strides, strict=True)
        }
        known = given | {name: numbers[at] for name, at in positions.items()} | {WIDTH: np.int64(dims[-1])}
        for message, factor in zip(tests.output_names, function([known[name] for name in inputs])[1], strict=True):
            if np.isnan(factor).any():
                row = tuple(np.argwhere(np.isnan(np.broadcast_to(factor, rows)))[0].tolist())
                found = "".join(f", {name} is {values[row]}" for name, values in given.items())
                where = f"in row {list(row[1:])} of width {dims[-1]}{found}"
                raise UnmetRequirementError(f"{message.partition(' ')[2]}; but {where}")
        launch(tensors, addresses, numbers)

    return per_size(partial, checked, launch, call.binding.lead.dims, [call.inputs[name].strides for name in streams])
