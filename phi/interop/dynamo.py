"""What Dynamo traces in place of `phi.run`. It puts one call into its graph, and AOTAutograd then runs through that.

So each compile plans the call anew, forward and backward, and torch's caches see all that the plan has told the graph.
"""

import itertools
from enum import Enum
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from phi.core.errors import PhiError
from phi.core.flags import current_flags, on_change
from phi.core.torch_internals import has_memory_budget, is_wrapper_type
from phi.interop.torch_internals import break_graph, is_compiling_here
from phi.registry.define.table import BUILT_IN, find_definition, on_table_change, registered, run_deferred
from phi.registry.plan.form import PLAIN_TYPES, SYMBOLS
from phi.registry.run import dispatch


class _Revisions:
    """An attribute for each op, on which compiled code is guarded. It is text, or Dynamo would let it vary."""


_CONSTANTS = int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format, *SYMBOLS
_USUAL_KINDS = PLAIN_TYPES | {bool, int, float, str, type(None)}
_revisions, _flags, _changes = _Revisions(), repr(current_flags()), itertools.count()


def call(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Before each run of compiled code, Dynamo checks every name that this has read. So a usual call reads few."""
    given = (*args, *kwargs.values())
    revision = getattr(_revisions, f"of {op}", "") + _flags
    if _is_usual(*[type(each) for each in given]):
        return _in_graph(op, revision, *args, **kwargs)
    if not _holds_a_tensor(given) or not _fits_a_graph(given):
        break_graph(f"{op}: a graph holds only torch tensors, numbers, strings, enums, and tuples and dicts of those")
        return dispatch(op, args, kwargs)
    # To meet a budget the compiler may draw again in the backward pass. Only in a checkpoint does it draw the same.
    # See https://github.com/pytorch/pytorch/issues/190758.
    if torch.is_grad_enabled() and has_memory_budget() and _may_draw(op):
        return checkpoint(lambda: _in_graph(op, revision, *args, **kwargs), use_reentrant=False)
    return _in_graph(op, revision, *args, **kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_usual(*kinds: type) -> bool:
    return _USUAL_KINDS.issuperset(kinds) and not PLAIN_TYPES.isdisjoint(kinds) and not has_memory_budget()


def _holds_a_tensor(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(_holds_a_tensor(each) for each in value)
    return isinstance(value, torch.Tensor)


def _fits_a_graph(value: Any, in_a_dict: bool = False) -> bool:
    if isinstance(value, torch.Tensor):  # AOTAutograd's check of custom ops fails on any other subclass
        return type(value) in PLAIN_TYPES or is_wrapper_type(type(value))
    if type(value) in (list, tuple, torch.Size):
        return all(_fits_a_graph(each, in_a_dict) for each in value)
    if type(value) is dict:
        return all(_fits_a_graph(each, True) for each in (*value.keys(), *value.values()))
    return not in_a_dict if isinstance(value, Enum) else value is None or isinstance(value, _CONSTANTS)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(op: str, revision: str, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return dispatch(op, args, kwargs)
    except PhiError as error:
        if is_compiling_here():  # Dynamo then breaks the graph, and the real call raises phi's own error
            raise NotImplementedError(str(error)) from None
        raise


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_draw(op: str) -> bool:
    definition = find_definition(op)
    return not definition.inplace and any(kernel.may_draw for kernel in definition.kernels)


def _revise(name: str) -> None:
    """An op's revision, and that of every op whose backward pass runs it."""
    revised, ops = [name], registered()
    for each in revised:
        for spelling in (each, f"{each}_", BUILT_IN + each):
            setattr(_revisions, f"of {spelling}", str(next(_changes)))
        revised += [op.name for op in ops if op.grad == each and op.name not in revised]


def _note_flags() -> None:
    global _flags
    _flags = repr(current_flags())


run_deferred()
on_table_change(_revise)
on_change(_note_flags)
