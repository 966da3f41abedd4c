"""`scale` and its gradient."""

from phi.kernels.strided.family import register_family
from phi.ops.arithmetic_schema import NUMERIC_TYPES
from phi.ops.scale import scale, scale_grad

register_family("scale", scale, NUMERIC_TYPES)
register_family("scale_grad", scale_grad, NUMERIC_TYPES)
