"""Register one functor as STRIDED and as ALL_LAYOUT, for the GPU and the CPU."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from phi.core.dtype import DataType
from phi.core.flags import current_flags
from phi.core.layout import Layout
from phi.core.meta import TensorMeta
from phi.core.strides import Dims
from phi.functor import Functor
from phi.kernels.define.inference import with_dims
from phi.kernels.define.variant import Variant, register_pool, register_triton
from phi.kernels.lowering.functor_call import Align, Wrapper
from phi.registry.define.kernel import Condition, Unavailable
from phi.registry.define.prepared import Aliases, Binding, Slot


def strided_compute_is_on(**_: Any) -> bool | str:
    return current_flags().use_stride_compute_kernel or Unavailable("use_stride_compute_kernel is off")


def register_family(
    op: str,
    functor: Functor,
    dtypes: Sequence[DataType],
    view: Align | None = None,
    aliases: Aliases | None = None,
    conditions: tuple[Condition, ...] = (),
    computes: bool = True,
    wrapper: Wrapper | None = None,
) -> None:
    """Only the STRIDED kernels alias. They decline while `use_stride_compute_kernel` is off, if the op `computes`."""
    strided = (strided_compute_is_on, *conditions) if computes else conditions
    for variant in (
        Variant(Layout.STRIDED, view, strided, True, aliases, wrapper),
        Variant(Layout.ALL_LAYOUT, view, conditions, wrapper=wrapper),
    ):
        register_triton(op, functor, dtypes, variant)
        register_pool(op, functor, dtypes=dtypes, variant=variant)


def restated(binding: Binding, dims: Dims, dtype: DataType, shapes: Mapping[str, Dims]) -> Binding:
    """The call as one over `dims`, in `dtype`'s compute type. `shapes` adds dimensions of size 1 to some arguments."""

    def reshaped(name: str, slot: Slot) -> Slot:
        return Slot(slot.position, with_dims(slot.meta, shapes.get(name, slot.meta.dims)))

    return replace(
        binding,
        inputs={name: slot and reshaped(name, slot) for name, slot in binding.inputs.items()},
        outputs={name: reshaped(name, slot) for name, slot in binding.outputs.items()},
        lead=TensorMeta(dims, dtype, binding.lead.place),
    )


def meta_of(binding: Binding, name: str) -> TensorMeta:
    slot = binding.inputs.get(name)
    return slot.meta if slot else binding.number_inputs[name]


def converting(source: DataType, target: DataType) -> DataType:
    """The type in which `source` data becomes `target` data with one rounding."""
    if source.real_type is DataType.FLOAT64 and target.real_type.is_floating:
        return DataType.COMPLEX128 if target.is_complex else DataType.FLOAT64
    return target
