"""The bytes that a call must move: each input's distinct elements read once, and each output written once."""

import math
from collections.abc import Container

from phi.registry.plan.route import Plan


def bytes_moved(plan: Plan, untouched: Container[str]) -> int:
    """Apart from the inputs and outputs that are `untouched`."""
    inputs = [each if isinstance(each, list) else [each] for name, each in plan.inputs.items() if name not in untouched]
    read = sum(
        meta.dtype.itemsize
        * math.prod(n if step else min(n, 1) for n, step in zip(meta.dims, meta.strides, strict=True))
        for metas in inputs
        for meta in metas
    )
    return read + sum(plan.route.metas[at].nbytes for name, at in plan.route.written.items() if name not in untouched)
