"""`cast`, `contiguous` and their gradient."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from phi import functor as fn
from phi.core.dtype import FLOAT8_TYPES, DataType
from phi.core.errors import InvalidArgumentError
from phi.core.layout import Layout
from phi.core.meta import TensorMeta
from phi.functor import Value
from phi.functor.tracing import Functor
from phi.kernels.define.family import converting, register_family, strided_compute_is_on
from phi.kernels.define.inference import DataTypeName, check_tensor, in_order_of, restated
from phi.kernels.lowering.functor_call import Align, Preparer, prepare_call
from phi.registry.define.prepared import Binding, Launch, Slot, do_nothing, prepared
from phi.registry.define.table import register_kernel, register_op


@register_op("cast", grad="cast_grad", yields=True)
def cast(x: TensorMeta, *, dtype: DataTypeName) -> TensorMeta:
    """A copy of `x` in another dtype, in `x`'s memory order."""
    check_tensor(x=x)
    return in_order_of([x], x.dims, dtype)


@register_op("contiguous", grad="cast_grad", yields=True)
def contiguous(x: TensorMeta) -> TensorMeta:
    """A row-major copy of `x`."""
    check_tensor(x=x)
    return TensorMeta(x.dims, x.dtype, x.place)


@register_op("cast_grad", outputs="dx", key="dout", meta_only="x", yields=True)
def cast_grad(x: TensorMeta, dout: TensorMeta) -> TensorMeta:
    """`dout` in `x`'s dtype: the gradient of `cast` and of `contiguous`."""
    check_tensor(x=x, dout=dout)
    if dout.dims != x.dims:
        raise InvalidArgumentError(f"dout has dims {dout.dims}, but x has {x.dims}")
    return in_order_of([x, dout], x.dims, x.dtype)


@fn.functor()
def copy(x: Value) -> dict[str, Value]:
    return {"out": x}


@fn.functor()
def copy_gradient(dout: Value) -> dict[str, Value]:
    return {"dx": dout}


_BITS = {1: DataType.INT8, 2: DataType.INT16, 4: DataType.INT32, 8: DataType.INT64}
_BELOW_EVERY_OTHER = -101


def _converting(binding: Binding) -> Binding:
    if (ends := _ends(binding)) is None:
        return binding
    (_, source), (_, target) = ends
    return restated(binding, target.meta.dims, converting(source.meta.dtype, target.meta.dtype), {})


def prepare_copy(functor: Functor, prepare: Preparer, view: Align | None, binding: Binding) -> Launch:
    return prepare_call(functor, prepare, _as_bits, binding)


def _as_bits(binding: Binding) -> Binding:
    """Data that keeps its dtype and signs is moved as integers, which keeps every bit."""
    ends = _ends(binding)
    if ends is None:
        return binding
    (read, source), (written, target) = ends
    dtype = source.meta.dtype
    if dtype is not target.meta.dtype or binding.signs_of(source) != binding.signs_of(target):
        return _converting(binding)
    bits = _BITS.get(dtype.itemsize, dtype)
    source, target = (Slot(at, TensorMeta(meta.dims, bits, meta.place, meta.strides)) for at, meta in (source, target))
    return replace(binding, inputs={read: source}, outputs={written: target}, lead=target.meta, signs={})


def loops_can_convert(source: DataType, target: DataType) -> bool:
    """Triton's 8-bit floats saturate where torch's give NaN, and older GPUs lack them."""
    return source is target or (source not in FLOAT8_TYPES and target not in FLOAT8_TYPES)


def _ends(binding: Binding) -> tuple[tuple[str, Slot], tuple[str, Slot]] | None:
    name = "dout" if "dout" in binding.inputs else "x"
    source = binding.inputs[name]
    return ((name, source), next(iter(binding.outputs.items()))) if source and binding.outputs else None


def _can_convert(x: TensorMeta, dout: TensorMeta | None = None, dtype: DataType | None = None) -> bool | str:
    other = dout.dtype if dout else dtype or x.dtype
    return loops_can_convert(x.dtype, other) or "it converts no 8-bit floats"


def _register_torch_kernel(op: str, layout: Layout) -> None:
    def prepare(binding: Binding) -> Launch:
        ends = _ends(binding)
        if ends is None:
            return do_nothing
        (_, source), (_, target) = ends

        def launch(tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
            tensors[target.position].copy_(tensors[source.position].detach())

        return launch

    def when(**arguments: Any) -> bool | str:
        if _can_convert(**arguments) is True:
            return "it is only for 8-bit floats"
        return layout is not Layout.STRIDED or strided_compute_is_on()

    prepare.__name__ = prepare.__qualname__ = f"{op}_strided_torch" if layout is Layout.STRIDED else f"{op}_torch"
    register_kernel(op, backend="ALL_BACKEND", layout=layout, dtypes=DataType, when=when, priority=_BELOW_EVERY_OTHER)(
        prepared(prepare)
    )


register_family("contiguous", copy, tuple(DataType), _converting, computes=False, wrapper=prepare_copy)
register_family("cast", copy, tuple(DataType), _converting, conditions=(_can_convert,), wrapper=prepare_copy)
register_family(
    "cast_grad",
    copy_gradient,
    tuple(DataType),
    _converting,
    lambda *_: {"dx": "dout"},
    (_can_convert,),
    wrapper=prepare_copy,
    order=1,
)
for _op in ("cast", "cast_grad"):
    for _layout in (Layout.STRIDED, Layout.ALL_LAYOUT):
        _register_torch_kernel(_op, _layout)
