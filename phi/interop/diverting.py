"""Which calls do not run straight on their tensors' memory, and which way they go instead."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch.overrides import handle_torch_function

from phi.core.errors import InvalidArgumentError
from phi.core.torch_internals import func_transform_is_on, is_wrapper_type, tensors_are_faked
from phi.interop.in_a_graph import run_through_library
from phi.interop.in_torch_ops import run_in_torch_ops
from phi.interop.planning import with_few_symbols
from phi.interop.torch_internals import has_foreign_mode, has_storage, is_awaited, is_stand_in, overrides_are_on
from phi.registry.execute.guards import with_tangent
from phi.registry.hooks import MISS
from phi.registry.plan.form import PLAIN_TYPES, CallForm
from phi.registry.run import dispatch

_OWN_DEVICES = "cpu", "cuda", "meta"


class Way(NamedTuple):
    opaque: str = ""  # why only torch's own ops can reach the tensors; if not, the call goes through torch.library
    is_without_data: bool = False
    is_overridden: bool = False  # by a subclass's `__torch_function__`


def divert(form: CallForm, values: tuple[Any, ...]) -> Any:
    """The call's result, or MISS if it is to run on its tensors' memory."""
    way = way_of(form, values)
    if way is None:
        return MISS
    if way.is_overridden:
        return _through_torch_function(form, values)
    form, values = with_few_symbols(form, values, keeps_numbers=not way.opaque)
    if way.opaque:
        return run_in_torch_ops(form, values, way.opaque)
    return run_through_library(form, values, must=way.is_without_data)


def way_of(form: CallForm, values: tuple[Any, ...]) -> Way | None:
    tensors = form.tensors(values)
    if not tensors or not all(map(isinstance, tensors, repeat(torch.Tensor))):
        return None
    if any(tensor.is_nested or tensor.layout is not torch.strided for tensor in tensors):
        return None  # to be refused
    has_torch_ops = any(kernel.in_torch_ops for kernel in form.definition.kernels)
    if opaque := _why_opaque(form, tensors):
        if not has_torch_ops:
            raise InvalidArgumentError(
                f"{form.name}: {opaque}, so no kernel can read it. Define the op with @phi.elementwise or "
                "@phi.rowwise, which can also run as torch's own ops; or call it on plain tensors, such as each "
                "sample or each local shard"
            )
        return Way(opaque)
    if has_torch_ops and (func_transform_is_on() or with_tangent(tensors) is not None):
        return Way("it is under a transform of torch.func" if func_transform_is_on() else "it carries a tangent")
    if func_transform_is_on():
        return None
    on_meta = [tensor.is_meta for tensor in tensors]
    if any(on_meta) and any(not is_meta and tensor.ndim for is_meta, tensor in zip(on_meta, tensors, strict=True)):
        return None  # to be refused
    if any(on_meta) or any(map(is_stand_in, tensors)) or tensors_are_faked():
        return Way(is_without_data=True)
    if any(map(_overrides_functions, set(map(type, tensors)))):
        return Way(is_overridden=True)
    return Way() if has_foreign_mode() or any(map(is_awaited, tensors)) else None


def _why_opaque(form: CallForm, tensors: Sequence[torch.Tensor]) -> str:
    for position, tensor in enumerate(tensors):
        kind = type(tensor)
        if is_wrapper_type(kind) and not (is_stand_in(tensor) or is_awaited(tensor)):
            why = f"is a {kind.__name__}, which has no memory of its own"
        elif not has_storage(tensor):
            why = "has no storage, as under torch.vmap or torch.func"
        elif tensor.device.type not in _OWN_DEVICES:
            why = f"is on {tensor.device}, for which phi has no loops"
        else:
            continue
        return f"{form.tensor_names[position] if position < len(form.tensor_names) else 'an item of a list'} {why}"
    return ""


def _overrides_functions(kind: type[torch.Tensor]) -> bool:
    """Even a subclass with no code of its own does, so that results have its type."""
    return kind not in PLAIN_TYPES and not is_wrapper_type(kind) and overrides_are_on(kind)


def _through_torch_function(form: CallForm, values: tuple[Any, ...]) -> Any:
    """The subclass sees the op as one function, as it does those of `torch.nn.functional`."""
    has_several = len(form.op.outputs) > 1

    def phi_op(*given: Any) -> Any:
        result = dispatch(form.definition, (), dict(zip(form.positions, given, strict=True)))
        return tuple(result) if has_several else result  # torch cannot rebuild a named tuple

    result = handle_torch_function(phi_op, form.tensors(values), *values)
    return form.op.result_type._make(result) if has_several else result
