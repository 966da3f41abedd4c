"""Run a functor as plain torch ops, for what no loop can read: torch.func's tensors, subclasses and other devices."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from phi.compiler.graph import Graph, Level, Node
from phi.compiler.primitives import expanded
from phi.compiler.schedule import schedule
from phi.compiler.tracing import Input, Output, second_part
from phi.core.dtensor import is_dtensor
from phi.core.dtype import HALF_TYPES, DataType
from phi.core.errors import UnmetRequirementError
from phi.core.strides import Dims
from phi.core.torch_internals import tensors_are_faked
from phi.functor.tracing import Functor
from phi.kernels.cpu.numpy_function import numpy_function
from phi.kernels.lowering.functor_call import Align, number_input
from phi.kernels.lowering.philox import DRAWS_PER_BLOCK, philox
from phi.kernels.lowering.tiling import ceil_div
from phi.registry.define.prepared import Binding, Launch, Slot

_OPERATIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{
        name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "neg", "abs", "maximum", "minimum", "where")
    },
    **{name: getattr(torch, name) for name in ("lt", "le", "gt", "ge", "eq", "sqrt", "exp", "log", "floor")},
    **{name: getattr(torch, name) for name in ("sin", "cos", "sigmoid", "tanh", "erf", "log1p", "expm1")},
    "ne": lambda x, y: torch.logical_not(x == y),  # the DTensor of torch 2.11 has no rule for `!=`
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "div_rounded": torch.div,
    "sqrt_rounded": torch.sqrt,
    "fma": lambda x, y, z: x * y + z,
    "multiply_add": lambda x, y, z: x * y + z,
    "fast_exp2": torch.exp2,
    "normal_cdf": lambda x: 0.5 * torch.erfc(x * -(0.5**0.5)),
    "bell": lambda x: (tail := _lower_tail(x)) * (1 - tail),
    "power": torch.pow,
    "spread": lambda x: x,
    "stop_gradient": torch.detach,
    "bit_and": torch.bitwise_and,
    "bit_or": torch.bitwise_or,
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "block_max": lambda x: x.amax(-1, keepdim=True),  # each block is a row
    "round_stochastically": lambda x, draw: ((x.view(torch.int32) + draw.int()) & -65536).view(torch.float32),
}
OWN_PRIMITIVES = frozenset(_OPERATIONS)


def evaluate(graph: Graph, inputs: Mapping[str, Any], device: torch.device, width: int = -1) -> dict[str, torch.Tensor]:
    """Each input is a tensor or a Python number. A row is the last dimension, and is broadcast to a given `width`."""
    values: list[torch.Tensor] = []
    has_bell = any(node.operation == "bell" for node in graph.instructions)
    for node in graph.instructions:
        operands, dtype = [values[at] for at in node.operands], node.dtype.torch_dtype
        match node.operation:
            case "input":
                values.append(_as_tensor(inputs[node.text], node.dtype, device))
            case "constant":
                values.append(_as_tensor(node.number, node.dtype, device))
            case "cast":
                values.append(operands[0].to(dtype))
            case "reinterpret":
                values.append(operands[0].view(dtype))
            case "round":
                values.append(_rounded(operands[0], DataType(node.text)).to(dtype))
            case "sum" if node.level is not Level.ROW:
                values.append(operands[0].sum())
            case "sum" | "max" | "swap":
                values.append(_along_rows(node, operands[0].expand(*operands[0].shape[:-1], width)))
            case "require":
                values.append(_required(operands[0], node.text))
            case "sigmoid" if has_bell:  # so that a compiler computes one exponential for both
                tail = _lower_tail(operands[0])
                values.append(torch.where(operands[0] < 0, tail, 1 - tail))
            case operation:
                values.append(_OPERATIONS[operation](*operands))
    return {name: values[at] for name, at in graph.outputs}


def prepare_torch_ops(functor: Functor, view: Align | None, binding: Binding) -> Launch:
    """Its launch takes a list, and fills the places that are None there. Other outputs are written in place."""
    lined_up = view(binding) if view else binding
    compute_type, dims = lined_up.lead.dtype.arithmetic_type, lined_up.lead.dims
    slots = {name: slot for name, slot in lined_up.inputs.items() if slot}
    numbers = {name: number_input(name, binding, compute_type)._replace(in_halves=False) for name in binding.numbers}
    arguments = {**binding.attributes, **numbers, **dict.fromkeys(binding.inputs)}
    arguments |= {name: Input(slot.meta.dtype, per_element=True) for name, slot in slots.items()}
    outputs = {name: Output(slot.meta.dtype) for name, slot in lined_up.outputs.items()}
    graph = functor.graph(compute_type, arguments, outputs, unexpanded=OWN_PRIMITIVES).only(
        {*outputs, *map(second_part, outputs)}
    )
    written = {slot.position for slot in lined_up.outputs.values()}
    scalars, elements = schedule(graph)
    on_the_host = numpy_function(expanded(scalars, compute_type.real_type, frozenset()))  # some devices lack float64

    def launch(tensors: Any, _: object, given: tuple[Any, ...]) -> None:
        inputs: dict[str, Any] = {}
        for name, position in binding.numbers.items():
            inputs |= _parts(name, given[position], numbers[name].stored_as)
        passed = on_the_host([inputs[name] for name in scalars.inputs])[1]
        inputs = {name: np.asarray(value).item() for name, value in zip(scalars.output_names, passed, strict=True)}
        for name, slot in slots.items():
            if name in elements.inputs or second_part(name) in elements.inputs:
                # A later output, or torch's own backward pass, may need a target as it was.
                tensor = tensors[slot.position].clone() if slot.position in written else tensors[slot.position]
                inputs |= _parts(name, _with_dims(tensor, slot.meta.dims), slot.meta.dtype)
        read = [each for each in inputs.values() if isinstance(each, torch.Tensor)]
        like = max(read or [tensors[slot.position] for slot in slots.values()], key=lambda each: each.ndim)
        results = evaluate(elements, inputs, like.device)
        for name, slot in lined_up.outputs.items():
            parts = [results[part] for part in (name, second_part(name)) if part in results]
            parts = [
                part if part.ndim or not like.ndim else torch.ones_like(like, dtype=part.dtype) * part for part in parts
            ]
            whole = torch.complex(*parts) if len(parts) > 1 else parts[0]
            hand_over(whole, dims, slot.meta.dims, binding.outputs[name], tensors, read)

    return launch


def hand_over(terms: torch.Tensor, dims: Dims, kept: Dims, output: Slot, tensors: Any, read: Sequence[Any]) -> None:
    """Make an output of terms over `dims`, which are summed to `kept`. It shares no memory with what was `read`."""
    position, meta = output
    result = _with_dims(_summed_to(terms, dims, kept), meta.dims)
    if tensors[position] is None:
        is_new = terms.shape == dims and not any(terms is each for each in (*read, *tensors))
        result = result.to(meta.dtype.torch_dtype, copy=not is_new)
        tensors[position] = result.contiguous() if meta.is_contiguous else result
    else:
        tensors[position].copy_(result)


def padded_to(rows: torch.Tensor, width: int) -> torch.Tensor:
    """With zeros. Unlike `pad`, these ops keep a DTensor's placements."""
    if rows.shape[-1] == width:
        return rows
    zeros = torch.zeros_like(rows.sum(-1, keepdim=True), dtype=rows.dtype)
    return torch.cat((rows, zeros.expand(*rows.shape[:-1], width - rows.shape[-1])), -1)


def _required(factor: torch.Tensor, message: str) -> torch.Tensor:
    """No `if` can look at a tensor of torch.func, but an index can. One rank of a DTensor must not raise alone."""
    if factor.is_cpu and not is_dtensor(factor):
        try:
            torch.zeros(1, device="cpu")[factor.isnan().long().reshape(-1)]
        except IndexError:
            raise UnmetRequirementError(message) from None
    return factor


def _along_rows(node: Node, rows: torch.Tensor) -> torch.Tensor:
    width = rows.shape[-1]
    if node.operation == "swap":
        distance = int(node.text)
        runs = ceil_div(width, 2 * distance)
        padded = padded_to(rows, runs * 2 * distance)
        first, second = padded.reshape(*rows.shape[:-1], runs, 2 * distance).chunk(2, -1)
        return torch.cat((second, first), -1).reshape(padded.shape).narrow(-1, 0, width)
    if node.operation == "sum":
        return rows.sum(-1, keepdim=True)
    return rows.amax(-1, keepdim=True) if width else rows.sum(-1, keepdim=True) - math.inf


def draws_in_torch_ops(pair: torch.Tensor, dims: Dims) -> torch.Tensor:
    """From a seed and an offset. What an int64's `>>` shifts in lands among Philox's leftovers."""
    count = math.prod(dims)
    halves = philox(torch.arange(ceil_div(count, DRAWS_PER_BLOCK), device=pair.device), pair[0], pair[1])
    draws = torch.stack([(half >> shift) & 0xFFFF for half in halves for shift in range(0, 64, 16)], dim=-1)
    return draws.flatten()[:count].reshape(dims)


def _lower_tail(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x < 0, x, -x).sigmoid()


def _rounded(value: torch.Tensor, dtype: DataType) -> torch.Tensor:
    """Inductor keeps half types in float32, and so would skip a plain cast. It must round for a look at the bits."""
    narrow = value.to(dtype.torch_dtype)
    if dtype in HALF_TYPES and tensors_are_faked() and not narrow.requires_grad:
        return (~narrow.view(torch.int16)).bitwise_not().view(narrow.dtype)
    return narrow


def _as_tensor(value: Any, dtype: DataType, device: torch.device) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.to(dtype.torch_dtype)
    with np.errstate(all="ignore"):  # torch would refuse a number that rounds to inf
        return torch.full((), np.asarray(value).astype(dtype.value).item(), dtype=dtype.torch_dtype, device=device)


def _parts(name: str, value: Any, dtype: DataType) -> dict[str, Any]:
    if not dtype.is_complex:
        return {name: value}
    if isinstance(value, torch.Tensor) and value.is_conj():  # vmap has no rule for its negated view
        return {name: value.conj().real, second_part(name): -value.conj().imag}
    return {name: value.real, second_part(name): value.imag}


def _with_dims(tensor: torch.Tensor, dims: Dims) -> torch.Tensor:
    return tensor if tensor.shape == dims else tensor.reshape(dims)


def _summed_to(terms: torch.Tensor, dims: Dims, kept: Dims) -> torch.Tensor:
    """As a loop over `dims` leaves an output that lacks some of them."""
    terms = terms if terms.shape == dims else terms.expand(dims)
    sizes = (1,) * (len(dims) - len(kept)) + kept
    axes = [axis for axis, (size, own) in enumerate(zip(dims, sizes, strict=True)) if own == 1 and size != 1]
    return terms.sum(axes, keepdim=True) if axes else terms
