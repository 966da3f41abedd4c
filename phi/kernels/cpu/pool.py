"""Register a functor's CPU kernels: a generated one for each instruction set, and the reference below them."""

from collections.abc import Sequence
from functools import partial

from phi.core.dtype import FLOAT_TYPES, DataType
from phi.functor import Functor
from phi.kernels.cpu.generated import FlushRule, prepare_generated
from phi.kernels.cpu.isa import INSTRUCTION_SETS, can_use
from phi.kernels.cpu.reference import prepare_reference
from phi.kernels.variant import DENSE, Variant
from phi.registry.kernel import Overrides

_REFERENCE_PRIORITY = -100


def register_pool(
    op: str,
    functor: Functor,
    inputs: Overrides = None,
    flush: FlushRule | None = None,
    dtypes: Sequence[DataType] = FLOAT_TYPES,
    variant: Variant = DENSE,
) -> None:
    """`inputs` are the generated kernels' overrides."""
    register = partial(variant.register, op, functor, backend="CPU", dtypes=dtypes)
    register("reference", prepare_reference, priority=_REFERENCE_PRIORITY)
    for rank, isa in enumerate(INSTRUCTION_SETS, start=1):
        prepare = partial(prepare_generated, isa=isa, flush=flush)
        # Tenths, so that a user's kernel just above the reference is above these as well.
        register(isa.name, prepare, partial(can_use, isa), inputs=inputs, priority=_REFERENCE_PRIORITY + rank / 10)
