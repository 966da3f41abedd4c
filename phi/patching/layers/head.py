"""A language model's head and its loss. During a call with labels, the head returns logits that are not computed."""

import inspect
import threading
import warnings
from typing import Any

import torch

from phi.core.errors import PatchWarning
from phi.patching.internals import has_own_loss_function, is_intercepted, leave_if_still_in, records_plainly
from phi.patching.layers.embedding import SharedTable
from phi.patching.layers.logits import Logits, Projection
from phi.patching.swap import Refusal, own_class, swap_of
from phi.registry.plan.form import PLAIN_TYPES

Module = torch.nn.Module


class _Current:
    """The call with labels that is running."""

    def __init__(self) -> None:
        self.call: _Call | None = None


class _OfThisThread(_Current, threading.local):
    pass


class _Call:
    def __init__(self, head: Any, keeps: bool) -> None:
        self.head, self.keeps, self.records = head, keeps, torch.is_grad_enabled()
        self.projections: list[Projection] = []
        self.table: SharedTable | None = None


_eager, _traced = _OfThisThread(), _Current()  # Dynamo would write past a thread's own storage


def run_head(head: Any, x: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    call = _traced.call if torch.compiler.is_dynamo_compiling() and _traced.call is not None else _eager.call
    if call is None or call.head is not head or args or kwargs or call.records != torch.is_grad_enabled():
        return NotImplemented
    if type(x) not in PLAIN_TYPES or x.ndim < 2 or not (x.is_cuda or x.is_cpu):
        return NotImplemented
    weight = head.weight if call.table is None else call.table.for_head(head.weight)
    call.projections.append(Projection(x, weight, head.bias, call.keeps))
    return call.projections[-1].logits()


def run_embedding(embedding: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = None if torch.compiler.is_dynamo_compiling() else _eager.call
    if call is None or not records_plainly(call.head.weight):
        return NotImplemented
    call.table = call.table or SharedTable(call.head.weight)
    try:
        with call.table:
            return own_class(embedding).forward(embedding, *args, **kwargs)
    except BaseException:
        leave_if_still_in(call.table)  # under a mode no layer would join its products again
        raise


class LanguageModel:
    def __init__(self, model: Module, path: str, keep_logits: bool) -> None:
        self.path, self._keep_logits, self._forward = path, keep_logits, own_class(model).forward
        self._labels_at = list(inspect.signature(self._forward).parameters).index("labels") - 1
        # Dynamo passes only tensors to one that is made in compiled code.
        self._makes_a_loss_module = "CrossEntropyLoss" in inspect.unwrap(self._forward).__code__.co_names

    def __call__(self, model: Module, /, *args: Any, **kwargs: Any) -> Any:
        if (args[self._labels_at] if len(args) > self._labels_at else kwargs.get("labels")) is None:
            return NotImplemented
        current = _traced if torch.compiler.is_dynamo_compiling() else _eager
        if current is _traced and self._makes_a_loss_module:
            return NotImplemented
        head, obstacle = _head_at(model, self.path, is_running=True)
        if obstacle is None and swap_of(head) is None:
            obstacle = "it has been replaced, so patch the model again"
        if obstacle is not None:
            self._warn(model, obstacle)
            return NotImplemented
        outer, call = current.call, _Call(head, self._keep_logits or not model.training)
        current.call = call
        try:
            output = _settled(self._forward(model, *args, **kwargs))
        finally:
            current.call = outer
            for each in call.projections:
                each.descendants = []  # a cycle would keep the tensors until the next collection
        for each in call.projections:
            if each.needed_by:
                self._warn(model, f"the model passes its logits to {each.needed_by}")
        return output

    def _warn(self, model: Module, reason: str) -> None:
        if model.training and not torch.compiler.is_dynamo_compiling():
            warnings.warn(f"{self.path} computes all of its logits: {reason}", PatchWarning, stacklevel=2)


def _settled(value: Any) -> Any:
    """Logits that only the loss has used become None, and all others become tensors."""
    if isinstance(value, Logits):
        source = value.source
        return None if source.is_fused and not (source.keeps or source.needed_by) else value.value()
    if type(value) in (list, tuple):
        return type(value)([_settled(each) for each in value])
    if isinstance(value, dict):
        for key, each in list(value.items()):
            if isinstance(each, Logits) or type(each) in (list, tuple, dict):
                value[key] = _settled(each)  # the key stays, so that the others keep their positions
    return value


def _head_at(model: Module, path: str, is_running: bool) -> tuple[Any, str | None]:
    """With why its logits must be computed. The weights of a sharded model are whole only while it runs."""
    module: Any = model
    for name in path.split("."):
        module = getattr(module, name, None)
        if not isinstance(module, Module):
            return None, f"{name} is gone"
        if is_intercepted(module):
            return module, f"{name} has hooks, which must see them"
    if own_class(module).forward is not torch.nn.Linear.forward or hasattr(module, "parametrizations"):
        return module, f"it is a {own_class(module).__module__}.{own_class(module).__name__}, and no plain Linear"
    for each in (module.weight, module.bias):
        if each is not None and type(each) not in PLAIN_TYPES and (is_running or not _is_sharded_by_fsdp(model)):
            return module, f"it holds a {type(each).__name__}, which may be sharded or quantised"
    if has_own_loss_function(model):
        return module, "the model has been given a loss_function, which may need them"
    return module, None


def _is_sharded_by_fsdp(model: Module) -> bool:
    return hasattr(model, "unshard")


def find_head(model: Module) -> str | None:
    """Its path, in a model that names its head as those of transformers do, and takes labels."""
    if not hasattr(type(model), "get_output_embeddings"):
        return None
    if "labels" not in inspect.signature(own_class(model).forward).parameters:
        return None
    try:
        head = model.get_output_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        return None
    return next((name for name, module in model.named_modules() if module is head and name), None)


def check_head(model: Module, path: str) -> Module:
    head, obstacle = _head_at(model, path, is_running=False)
    if obstacle is not None:
        raise Refusal(obstacle)
    return head  # type: ignore[no-any-return]
