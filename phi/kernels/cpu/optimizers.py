"""The optimizers on the CPU."""

from phi.core.dtype import HALF_TYPES
from phi.kernels.cpu.generated import FlushRule
from phi.kernels.cpu.pool import register_pool
from phi.kernels.variant import DENSE, Variant
from phi.ops import OPTIMIZERS
from phi.registry.kernel import Arg
from phi.registry.table import find_op

_INPUTS = {"learning_rate": Arg(("float64", "float32", *HALF_TYPES))}
# Idle weights' moments decay into denormals, which are many times slower. Their root, 1e-19, is lost beside this.
FLUSH = FlushRule("epsilon", at_least=1e-12)


def register_optimizers(variant: Variant) -> None:
    for op, functor in OPTIMIZERS.items():
        flush = FLUSH if "epsilon" in find_op(op).attributes else None
        register_pool(op, functor, _INPUTS, flush, variant=variant)


register_optimizers(DENSE)
