"""The bytes that a call must move: each input's distinct elements read once, and each output written once."""

from collections.abc import Container

from phi.core.strides import distinct_elements
from phi.registry.plan.route import Plan


def bytes_moved(plan: Plan, untouched: Container[str]) -> int:
    """Apart from the inputs and outputs that are `untouched`."""
    inputs = [each if isinstance(each, list) else [each] for name, each in plan.inputs.items() if name not in untouched]
    read = sum(distinct_elements(x.dims, x.strides) * x.dtype.itemsize for metas in inputs for x in metas)
    return read + sum(plan.route.metas[at].nbytes for name, at in plan.route.written.items() if name not in untouched)
