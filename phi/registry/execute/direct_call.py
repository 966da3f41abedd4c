"""Call a prepared kernel like any other: by name, on DenseTensors, with no dispatch."""

from collections.abc import Mapping
from typing import Any

import torch

from phi.core.dense_tensor import DenseTensor, lazy_sign
from phi.core.errors import InvalidArgumentError
from phi.core.layout import Layout
from phi.core.memory.backing import check_backed
from phi.core.memory.footprint import Footprint
from phi.core.meta import NumberMeta, TensorMeta
from phi.core.place import Backend
from phi.registry import hooks
from phi.registry.define.key import promoted_dtype
from phi.registry.define.op import Op, as_names
from phi.registry.define.prepared import Binding, Slot, prepared


def call_prepared(
    prepare: prepared,
    op: Op,
    layout: Layout,
    backends: Mapping[str, Backend],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    """`backends` has the arguments that must be on one; the rest may be anywhere."""
    as_names(kwargs, (*op.argument_names, *op.outputs), "argument")
    defaults = {name: spec.default for name, spec in op.attributes.items()}
    given = {**defaults, **dict(zip(op.inputs, args, strict=False)), **kwargs}

    tensors: list[torch.Tensor] = []
    slots: dict[str, Slot] = {}
    for name, value in given.items():
        if isinstance(value, DenseTensor):
            partner = op.inplace.get(name, "")
            if partner in slots and _is_same_view(given[partner], value):
                slots[name] = slots[partner]
            else:
                slots[name] = Slot(len(tensors), value.meta)
                tensors.append(value.data)

    numbers = {name: given[name] for name in op.inputs if name not in slots and given.get(name) is not None}
    numbers |= {name: given[name] for name, spec in op.attributes.items() if spec.runtime}
    metas = _checked_metas(op, layout, backends, given, numbers)
    _check_overlap(op, {name: given[name] for name in slots}, slots)
    deciding = [meta for name in op.key if (meta := metas[name])]
    dtype = promoted_dtype(deciding)
    if op.check_number is not None:
        for name, number in numbers.items():
            op.check_number(name, number, dtype)
    place = next((slot.meta.place for name, slot in slots.items() if name in backends), deciding[0].place)
    binding = Binding(
        inputs={name: slots.get(name) for name in op.inputs if name not in numbers},
        outputs={name: slots[name] for name in op.outputs if name in slots},
        numbers={name: position for position, name in enumerate(numbers)},
        number_inputs={name: meta for name, meta in metas.items() if isinstance(meta, NumberMeta)},
        attributes={name: given[name] for name in op.attributes if name not in numbers},
        lead=TensorMeta(deciding[0].dims, dtype, place),
    )
    prepare(binding)(tensors, tuple(tensor.data_ptr() for tensor in tensors), tuple(numbers.values()))


def _checked_metas(
    op: Op, layout: Layout, backends: Mapping[str, Backend], given: dict[str, Any], numbers: dict[str, Any]
) -> dict[str, TensorMeta | None]:
    """The kernel works on raw addresses, so refuse what the registry would have refused or transformed."""
    metas: dict[str, TensorMeta | None] = {}
    for name in (*op.inputs, *op.outputs):
        value = given.get(name)
        if isinstance(value, DenseTensor):
            metas[name] = value.meta
            if name not in op.meta_only:
                _check_memory(name, value, layout, backends.get(name, value.place.backend), name in op.outputs)
        elif name in numbers and isinstance(value, int | float | complex):
            metas[name] = NumberMeta((), type(value))
        elif value is None and (name not in op.inputs or op.inputs[name].optional):
            metas[name] = None
        else:
            raise InvalidArgumentError(f"{name} must be a phi.DenseTensor, not {type(value).__name__}")
    for name, inferred in op.infer({name: metas[name] for name in op.inputs}, given).items():
        expected, actual = inferred if isinstance(inferred, TensorMeta | None) else metas[op.inplace[name]], metas[name]
        if actual is not None and (expected is None or (actual.dims, actual.dtype) != (expected.dims, expected.dtype)):
            raise InvalidArgumentError(f"{name} is {actual}; expected {expected}")
    return metas


def _check_memory(name: str, tensor: DenseTensor, layout: Layout, backend: Backend, written: bool) -> None:
    check_backed(name, tensor.data)
    any_view = layout is Layout.STRIDED
    if backend is not tensor.place.backend or not (any_view or tensor.is_contiguous) or lazy_sign(tensor.data):
        order = "plain" if any_view else "row-major"
        raise InvalidArgumentError(f"{name} is {tensor}; expected {order} {backend} memory, or use phi.run")
    if written and Footprint.of(tensor.meta).overlaps_itself():
        raise InvalidArgumentError(f"{name} is {tensor}, which overlaps itself")


def _is_same_view(first: DenseTensor, second: DenseTensor) -> bool:
    alike = first.dtype is second.dtype and Footprint.of(first.meta).is_same_view(Footprint.of(second.meta))
    return alike and first.data.data_ptr() == second.data.data_ptr()


def _check_overlap(op: Op, tensors: Mapping[str, DenseTensor], slots: Mapping[str, Slot]) -> None:
    for name in tensors.keys() & op.outputs:
        output, in_place = tensors[name], slots[name] == slots.get(op.inplace.get(name, ""))
        for other, tensor in tensors.items():
            if slots[other] == slots[name] or other in op.meta_only or not tensor.numel or not output.numel:
                continue
            if op.pointwise and in_place and other in op.inputs and _is_same_view(output, tensor):
                continue
            if Footprint.of(output.meta).overlaps(
                output.data.data_ptr(), Footprint.of(tensor.meta), tensor.data.data_ptr()
            ):
                raise InvalidArgumentError(f"{name} overlaps {other} in memory; give each its own tensor")


hooks.call_kernel = call_prepared
