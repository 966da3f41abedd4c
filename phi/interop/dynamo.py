"""What Dynamo traces in place of `phi.run`. It puts one call into its graph, and AOTAutograd then runs through that.

So each compile plans the call anew, forward and backward, and torch's caches see all that the plan has told the graph.
"""

import itertools
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from phi.core.dense_tensor import DenseTensor
from phi.core.flags import current_flags, on_change
from phi.core.tensor_list import TensorList
from phi.core.torch_internals import has_memory_budget
from phi.registry.define.table import find_definition, on_table_change, registered, run_deferred
from phi.registry.run import dispatch


class _Revisions:
    """An attribute for each op, on which compiled code is guarded. It is text, or Dynamo would let it vary."""


class _Flags:
    text = repr(current_flags())


_revisions, _flags, _changes = _Revisions(), _Flags(), itertools.count()


def call(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = [
        item for each in (*args, *kwargs.values()) for item in (each if isinstance(each, (list, tuple)) else (each,))
    ]
    if not any(isinstance(each, torch.Tensor) for each in given) or any(isinstance(each, _NOT_TORCH) for each in given):
        return dispatch(op, args, kwargs)  # a graph break
    revision = getattr(_revisions, f"of {op}", "") + _flags.text
    # To meet a budget the compiler may draw again in the backward pass. Only in a checkpoint does it draw the same.
    if torch.is_grad_enabled() and has_memory_budget() and _may_draw(op):
        return checkpoint(lambda: _in_graph(op, revision, *args, **kwargs), use_reentrant=False)
    return _in_graph(op, revision, *args, **kwargs)


_NOT_TORCH = np.ndarray, DenseTensor, TensorList


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(op: str, revision: str, /, *args: Any, **kwargs: Any) -> Any:
    return dispatch(op, args, kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_draw(op: str) -> bool:
    definition = find_definition(op)
    return not definition.inplace and any(kernel.may_draw for kernel in definition.kernels)


def _revise(name: str) -> None:
    """An op's revision, and that of every op whose backward pass runs it."""
    revised, ops = [name], registered()
    for each in revised:
        for spelling in (each, f"{each}_"):
            setattr(_revisions, f"of {spelling}", str(next(_changes)))
        revised += [op.name for op in ops if op.grad == each and op.name not in revised]


run_deferred()
on_table_change(_revise)
on_change(lambda: setattr(_flags, "text", repr(current_flags())))
