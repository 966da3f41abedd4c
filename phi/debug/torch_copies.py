"""See the layout copies that torch makes, from below autograd, where `contiguous` and `reshape` are a clone."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from threading import get_ident
from time import perf_counter_ns as now
from typing import Any

import torch

from phi.core.errors import InvalidArgumentError
from phi.core.meta import TensorMeta
from phi.core.place import place_of
from phi.core.strides import same_walk
from phi.core.support.locks import fork_safe_lock
from phi.core.torch_internals import (
    backend_keys,
    dispatch_mode_type,
    newest_node_number,
    running_autograd_node,
    running_node_number,
)
from phi.debug.text import short_path
from phi.registry.define.source import caller
from phi.registry.observe.recorder import this_thread

# Inference mode skips autograd, so these arrive whole. Each returns a view of its input, or a copy.
_WHOLE = {f"aten::{name}" for name in ("contiguous", "reshape", "reshape_as", "flatten", "ravel", "to")}
# And these copy their operands on the way to a matrix product.
_TAKEN_APART = {f"aten::{name}" for name in ("matmul", "linear", "einsum", "tensordot")}
# These do so within their kernels, which are watched too if they are given a view.
_COPY_INSIDE = {
    f"aten::{name}"
    for name in (
        *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data"),
        *("native_layer_norm", "native_layer_norm_backward", "convolution", "_convolution", "convolution_backward"),
    )
}

_MOST_NODES = 100_000

_lock = fork_safe_lock()


@dataclass(frozen=True)
class TorchCopy:
    op: str  # such as "contiguous" or "reshape"; torch's own functions call these too
    caller: str
    source: TensorMeta
    target: TensorMeta
    node: str | None  # of the backward pass, if it was made in one
    thread: str
    start_ns: int
    end_ns: int
    forward_caller: str | None = None  # the line that made that node, if the trace saw it

    @property
    def nbytes(self) -> int:
        return self.target.nbytes

    @property
    def reason(self) -> str:
        where = f", in {self.node}" if self.node else ""
        where += f" of {short_path(self.forward_caller)}" if self.forward_caller else ""
        return f"it has strides {self.source.strides}, and {self.op} gives {self.target.strides}{where}"

    @property
    def advice(self) -> str:
        if self.op == "accumulate_grad":
            return "give the param the memory order in which its gradient arrives"
        if self.op == "reshape":
            return "keep the dimensions that are merged next to each other in memory, or leave them unmerged"
        return "pass the view itself if what follows takes any strides, or make it in this order to begin with"


class TorchCopyWatch(dispatch_mode_type()):  # type: ignore[misc]
    supports_higher_order_operators = True

    leaves_phi_alone = True  # so that a trace changes no call

    def __init__(self, report: Callable[[TorchCopy], None]) -> None:
        super().__init__()
        self._report = report
        self._clones: dict[int, TorchCopy] = {}  # by their tensor's id, until the next op shows what they were for
        self._node_callers: OrderedDict[int | None, str] = OrderedDict()
        self._thread, self._newest_node = get_ident(), newest_node_number()
        with self:
            torch.empty(0)  # a mode's first op imports Dynamo, which is not to be timed

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would give up on each compiled function that it meets, and for good."""
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.name().partition(".")[0]
        self._note_new_node()
        if self._clones:
            self.flush(reshaped=id(args[0]) if name == "aten::_unsafe_view" else None)
        if name in _TAKEN_APART and not types:
            with self:
                if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if name in _COPY_INSIDE and not types and (keys := _backend_of_a_view(args)) is not None:
            with self:
                return function.redispatch(keys, *args, **kwargs)
        start = now()
        result = function(*args, **kwargs)
        if (ends := _copy_in(name, args, kwargs, result)) and (metas := _metas_if_reordered(*ends[1:])):
            node, made_at = running_autograd_node(), self._node_callers.get(running_node_number())
            copy = TorchCopy(ends[0], caller()[0], *metas, node, this_thread.name, start, now(), made_at)
            with _lock:
                self._clones[id(result)] = copy
        return result

    def _note_new_node(self) -> None:
        """Autograd makes an op's node just before the op arrives here."""
        if get_ident() == self._thread and (number := newest_node_number()) != self._newest_node:
            self._newest_node, self._node_callers[number] = number, caller()[0]
            if len(self._node_callers) > _MOST_NODES:
                self._node_callers.popitem(last=False)

    def flush(self, reshaped: int | None = None) -> None:
        with _lock:
            clones, self._clones = self._clones, {}
        for identity, copy in clones.items():
            self._report(replace(copy, op="reshape") if identity == reshaped else copy)


def _backend_of_a_view(args: Any) -> Any:
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    if any(each.layout is not torch.strided or each.is_nested for each in tensors):
        return None
    return None if all(each.is_contiguous() for each in tensors) else backend_keys(tensors)


def _copy_in(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> tuple[str, Any, Any] | None:
    """What to call the op, its source and its target, if it may have been a layout copy."""
    if name in ("aten::clone", "aten::_to_copy"):
        asks_for_an_order = kwargs.get("memory_format") not in (None, torch.preserve_format)
        return ("contiguous" if name == "aten::clone" else "to", args[0], result) if asks_for_an_order else None
    if name in _WHOLE:
        return name.removeprefix("aten::"), args[0], result
    if name == "aten::copy_" and running_autograd_node() == "AccumulateGrad":
        return "accumulate_grad", args[1], args[0]
    return None


def _metas_if_reordered(source: torch.Tensor, target: torch.Tensor) -> tuple[TensorMeta, TensorMeta] | None:
    try:
        if (source.dtype, source.device) != (target.dtype, target.device) or source.data_ptr() == target.data_ptr():
            return None
        given = TensorMeta(source.shape, source.dtype, place_of(source), source.stride())
        strides = target.stride() if target.shape == source.shape else None
        made = TensorMeta(source.shape, source.dtype, given.place, strides)
    except (RuntimeError, InvalidArgumentError):  # sparse, fake, or of a kind that phi cannot describe
        return None
    return None if same_walk(given.dims, given.strides, made.strides) else (given, made)
