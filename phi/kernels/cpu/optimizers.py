"""The optimizers on the CPU."""

from phi.core.dtype import HALF_TYPES
from phi.kernels.cpu.generated import FlushRule
from phi.kernels.cpu.pool import register_pool
from phi.ops.adam import adam_step
from phi.ops.radam import radam_step
from phi.registry.kernel import Arg

_INPUTS = {"learning_rate": Arg(("float64", "float32", *HALF_TYPES))}
# Idle weights' moments decay into denormals, which are many times slower. Their root, 1e-19, is lost beside this.
_FLUSH = FlushRule("epsilon", at_least=1e-12)

register_pool("adam", adam_step, _INPUTS, _FLUSH)
register_pool("adamw", adam_step, _INPUTS, _FLUSH)
register_pool("radam", radam_step, _INPUTS, _FLUSH)
