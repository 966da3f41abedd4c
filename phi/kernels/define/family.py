"""Register all the kernels of one functor: STRIDED and ALL_LAYOUT for the GPU and the CPU, and one in torch's ops."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from phi.compiler.rows import Role
from phi.core.dtype import DataType
from phi.core.flags import current_flags
from phi.core.layout import Layout
from phi.core.meta import TensorMeta
from phi.functor import Functor
from phi.kernels.define.gradient import DerivedGradient
from phi.kernels.define.variant import Variant, register_pool, register_triton
from phi.kernels.lowering.functor_call import Align, Wrapper, named
from phi.kernels.lowering.row_call import prepare_rows
from phi.kernels.rows_in_torch_ops import prepare_rows_in_torch_ops
from phi.kernels.torch_ops import prepare_torch_ops
from phi.registry.define.kernel import Arg, Condition, Unavailable
from phi.registry.define.op import Op
from phi.registry.define.prepared import Aliases, Binding, Launch
from phi.registry.define.table import defined_apart, find_op, register_kernel, register_op
from phi.registry.define.wiring import Wiring


def strided_compute_is_on(**_: Any) -> bool | str:
    return current_flags().use_stride_compute_kernel or Unavailable("use_stride_compute_kernel is off")


_BELOW_EVERY_LOOP = -1000


def register_family(
    op: str,
    functor: Functor,
    dtypes: Sequence[DataType],
    view: Align | None = None,
    aliases: Aliases | None = None,
    conditions: tuple[Condition, ...] = (),
    computes: bool = True,
    wrapper: Wrapper | None = None,
    in_torch_ops: Callable[[Functor, Align | None, Binding], Launch] = prepare_torch_ops,
    draws: bool = False,
    order: int = 0,
) -> None:
    """Only the STRIDED kernels alias. They decline while `use_stride_compute_kernel` is off, if the op `computes`.

    Give the `order` of the derivative that the op is, and the next one is derived from its functor when it is needed.
    """
    strided = (strided_compute_is_on, *conditions) if computes else conditions
    if functor.roles is not None:
        wrapper, in_torch_ops = prepare_rows, prepare_rows_in_torch_ops
        strided += (partial(_has_gapless_seeds, functor.roles),)
    for variant in (
        Variant(Layout.STRIDED, view, strided, True, aliases, wrapper, draws),
        Variant(Layout.ALL_LAYOUT, view, conditions, wrapper=wrapper, draws=draws),
    ):
        register_triton(op, functor, dtypes, variant)
        register_pool(op, functor, dtypes=dtypes, variant=variant)

    schema = find_op(op)
    traits = {"reads_signs": True, "in_torch_ops": True, "draws": draws, "fuses": in_torch_ops is prepare_torch_ops}
    anywhere = {name: Arg(backend="ALL_BACKEND") for name in schema.inputs if name not in schema.meta_only}
    register_kernel(
        op, backend="ALL_BACKEND", layout="STRIDED", dtypes=dtypes, inputs=anywhere, priority=_BELOW_EVERY_LOOP
    )(named(f"{op}_torch_ops", functor, partial(in_torch_ops, functor, view), **traits))
    if order:
        schema.derive = cache(partial(_derive, schema, functor, dtypes, view, order + 1))


def _has_gapless_seeds(roles: Mapping[str, Role], /, **arguments: Any) -> bool | str:
    seeds = (name for name, role in roles.items() if role is Role.DRAWS and arguments.get(name))
    return all(arguments[name].is_contiguous for name in seeds) or "a seed and its offset must lie side by side"


def _derive(op: Op, functor: Functor, dtypes: Sequence[DataType], view: Align | None, order: int) -> Wiring:
    gradient, name = DerivedGradient(op, functor, view, f"d{order}_"), f"{op.name}_grad"

    def register() -> None:
        options: dict[str, Any] = {"key": op.key, "meta_only": op.meta_only, "check_number": op.check_number}
        register_op(name, outputs=tuple(gradient.outgoing.values()), **options)(gradient.inference())
        register_family(name, gradient.functor(), dtypes, gradient.view, order=order)

    kept = {each: each for each in gradient.inputs}
    return Wiring(defined_apart(name, register), kept, gradient.incoming, gradient.outgoing, tuple(op.attributes))


def meta_of(binding: Binding, name: str) -> TensorMeta:
    slot = binding.inputs.get(name)
    return slot.meta if slot else binding.number_inputs[name]


def converting(source: DataType, target: DataType) -> DataType:
    """The type in which `source` data becomes `target` data with one rounding."""
    if source.real_type is DataType.FLOAT64 and target.real_type.is_floating:
        return DataType.COMPLEX128 if target.is_complex else DataType.FLOAT64
    return target
