"""Run a functor over rows as plain torch ops."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from phi.compiler.graph import Graph, Level
from phi.compiler.primitives import expanded, requirement
from phi.compiler.rows import COLUMN, ROW_VALUES, WIDTH, Role
from phi.core.dtensor import replicated_like, whole_of
from phi.functor import Functor
from phi.kernels.cpu.numpy_function import numpy_function
from phi.kernels.lowering.functor_call import Align
from phi.kernels.lowering.row_call import role_of, trace_rows
from phi.kernels.torch_ops import OWN_PRIMITIVES, draws_in_torch_ops, evaluate, hand_over, padded_to
from phi.registry.define.prepared import Binding, Launch


def prepare_rows_in_torch_ops(functor: Functor, view: Align | None, given: Binding) -> Launch:
    """As `prepare_torch_ops`. It finds the rows' values again, which a compiler may share with the forward pass."""
    binding = view(given) if view else given
    binding = replace(binding, inputs={**binding.inputs, ROW_VALUES: None}, signs={})
    dims, compute_type = binding.lead.dims, binding.lead.dtype.arithmetic_type
    graph = trace_rows(functor, binding, OWN_PRIMITIVES | {requirement.name}).only(binding.outputs)
    nodes = graph.instructions
    fixed = {at: f"scalar {at}" for at, x in enumerate(nodes) if x.level is Level.CALL and x.operation != "constant"}
    rows = graph.with_inputs(fixed)
    scalars = Graph(nodes, tuple((name, at) for at, name in fixed.items() if name in rows.inputs)).pruned()
    scalars = expanded(scalars, compute_type, frozenset())
    slots = {name: slot for name, slot in (*binding.inputs.items(), *binding.outputs.items()) if slot}
    roles = {name: role_of(functor, name, slot.meta, len(dims)) for name, slot in slots.items()}
    written = {slot.position for slot in binding.outputs.values()}

    def lined_up(name: str, tensors: Any, like: torch.Tensor) -> torch.Tensor:
        position = slots[name].position
        tensor: torch.Tensor = tensors[position].clone() if position in written else tensors[position]
        if roles[name] is Role.DRAWS:
            return replicated_like(like, draws_in_torch_ops(whole_of(tensor).to(like.device), dims))
        if roles[name] is Role.PER_ROW:
            return tensor.unsqueeze(-1) if tensor.ndim else tensor
        return padded_to(tensor, dims[-1]) if roles[name] is Role.PREFIX else tensor

    def launch(tensors: Any, _: object, numbers: tuple[Any, ...]) -> None:
        known = {name: numbers[at] for name, at in binding.numbers.items()}
        passed = numpy_function(scalars)([int(dims[-1]) if x == WIDTH else known[x] for x in scalars.inputs])[1]
        inputs = {name: np.asarray(value).item() for name, value in zip(scalars.output_names, passed, strict=True)}
        present = [name for name in binding.inputs if name in slots and roles[name] is not Role.DRAWS]
        like = max(
            (tensors[slots[name].position] for name in [x for x in present if x in rows.inputs] or present),
            key=lambda each: each.ndim,
        )
        inputs |= {name: lined_up(name, tensors, like) for name in rows.inputs if name in slots}
        if COLUMN in rows.inputs:
            inputs[COLUMN] = replicated_like(like, torch.arange(dims[-1], device=like.device))
        results, read = evaluate(rows, inputs, like.device, dims[-1]), list(inputs.values())
        for name, at in rows.outputs:
            slot, result = binding.outputs[name], results[name]
            result = result if result.ndim else replicated_like(like, result)
            over, kept = (*dims[:-1], dims[-1] if rows.instructions[at].per_element else 1), slot.meta.dims
            if roles[name] is Role.PREFIX:
                result, over = result.expand(over).narrow(-1, 0, kept[-1]), (*dims[:-1], kept[-1])
            hand_over(result, over, (*kept, 1) if roles[name] is Role.PER_ROW else kept, slot, tensors, read)

    return launch
