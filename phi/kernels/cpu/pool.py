"""Register a functor's CPU kernels: a generated one for each instruction set, and the reference below them."""

from functools import partial

from phi.core.dtype import FLOAT_TYPES
from phi.functor import Functor
from phi.kernels.cpu.generated import FlushRule, prepare_generated
from phi.kernels.cpu.isa import INSTRUCTION_SETS, can_use
from phi.kernels.cpu.reference import prepare_reference
from phi.kernels.functor_call import named_kernel
from phi.registry.kernel import Overrides
from phi.registry.table import register_kernel

_REFERENCE_PRIORITY = -100


def register_pool(op: str, functor: Functor, inputs: Overrides = None, flush: FlushRule | None = None) -> None:
    """`inputs` are the generated kernels' overrides. These read the four floating types and bool."""
    register = partial(register_kernel, op, backend="CPU", layout="ALL_LAYOUT", dtypes=FLOAT_TYPES)
    register(priority=_REFERENCE_PRIORITY)(named_kernel(f"{op}_reference", functor, prepare_reference))
    for rank, isa in enumerate(INSTRUCTION_SETS, start=1):
        kernel = named_kernel(f"{op}_{isa.name}", functor, partial(prepare_generated, isa=isa, flush=flush))
        # Tenths, so that a user's kernel just above the reference is above these as well.
        register(inputs=inputs, when=partial(can_use, isa), priority=_REFERENCE_PRIORITY + rank / 10)(kernel)
