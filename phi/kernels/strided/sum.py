"""`sum` and its gradient."""

from phi.core.dtype import DataType
from phi.kernels.strided.family import converting, meta_of, register_family, restated
from phi.ops.arithmetic_schema import NUMERIC_TYPES
from phi.ops.copies import copy_gradient
from phi.ops.sum import summand, summed_dims
from phi.registry.prepared import Binding


def _with_kept_dims(binding: Binding) -> Binding:
    x = meta_of(binding, "x")
    source = meta_of(binding, "dout").dtype if "dout" in binding.inputs else x.dtype
    target = next((slot.meta.dtype for slot in binding.outputs.values()), source)
    kept = summed_dims(x.dims, binding.attributes["axis"], keepdim=True)
    return restated(binding, x.dims, converting(source, target), {"out": kept, "dout": kept})


register_family("sum", summand, (*NUMERIC_TYPES, DataType.BOOL), _with_kept_dims)
register_family("sum_grad", copy_gradient, (*NUMERIC_TYPES, DataType.COMPLEX32), _with_kept_dims)
