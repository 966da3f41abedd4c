"""A `Linear` with a LoRA adapter. It is found by PEFT's names for its children, and proved as other layers are."""

from collections.abc import Callable
from functools import partial
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from phi.core.torch_internals import tensors_are_faked
from phi.nn.arguments import FLOATS, after_autocast, autocast_of
from phi.patching.internals import children_of, is_intercepted, is_plain_call, plain_weights
from phi.patching.layers.low_rank import can_multiply, linear_with_adapter
from phi.patching.proving.guard import Guard
from phi.patching.proving.probe import Draws, Probe
from phi.patching.proving.stand_in import Stubs, proved, stand_in
from phi.patching.proving.watch import Watch
from phi.patching.swap import Proofs, Refusal

Tensor = torch.Tensor
Module = torch.nn.Module
_BASE, _PARTS = "base_layer", ("lora_dropout", "lora_A", "lora_B")  # in the order in which an input passes them
_F32, _BF16 = torch.float32, torch.bfloat16
# Leading dims, a scale, whether in training, and the dtypes of the base layer and of the adapter.
_PROBES = (
    ((2, 3), 1, True, _F32, _F32),
    ((5,), 1e3, False, _F32, _F32),
    ((2, 3), 1, True, _BF16, _F32),
    ((2, 3), 1, False, _BF16, _BF16),
)
_ANY_WIDTH = 24
_MOST_STATES = 32  # a scale that changes in every step would otherwise be proved in every step


class _Sum(NamedTuple):
    adapter: str
    scale: float


class Adapted:
    """A layer is switched between adapters, merged and disabled as it is used. So each state has a proof of its own."""

    name = "one node with its base layer"

    def __init__(self, proofs: Proofs) -> None:
        self._proofs = proofs

    def __call__(self, module: Any, x: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not is_plain_call(x) or x.dtype not in FLOATS or tensors_are_faked():
            return NotImplemented
        try:
            scale, dropout, tensors = self.parts(module)
        except Refusal:
            return NotImplemented
        weight, _, down, up = tensors
        if not down.requires_grad and (module.training or torch.is_grad_enabled()):
            return NotImplemented  # its own code then keeps no input, which is why LoRA-FA freezes that matrix
        is_cast = autocast_of(x) is not None
        dtype, *dtypes = (after_autocast(each) if is_cast else each.dtype for each in (x, weight, down, up))
        if dtypes[0] is not dtype or dtypes[1] is not dtypes[2] or not can_multiply(dtype, dtypes[1]):
            return NotImplemented
        if not (down.is_contiguous() and up.is_contiguous()):
            return NotImplemented
        if x.shape[-1] != weight.shape[1] or not (x.device == weight.device == down.device == up.device):
            return NotImplemented
        dropped = dropout(x) if type(dropout) is torch.nn.Dropout else x
        tensors = x, None if dropped is x else dropped, *tensors
        if is_cast:
            tensors = [None if each is None else each.to(dtype) for each in tensors]
        return linear_with_adapter(scale, *tensors)

    def parts(self, module: Any) -> tuple[float, Module, Any]:
        """The scale, the dropout, and the base's weight and bias with the adapter's two matrices."""
        own = children_of(module)
        children = [children_of(own[name]) for name in _PARTS]
        names = tuple(map(tuple, children))
        adapter, scale = proved(self._proofs, ("lora", names), module, partial(_prove, module, names), _MOST_STATES)
        dropout, down, up = (each[adapter] for each in children)
        if (
            type(dropout) not in (torch.nn.Dropout, torch.nn.Identity)
            or is_intercepted(dropout)
            or vars(dropout).get("inplace")
        ):
            raise Refusal("its dropout is not torch's, works in place, or has hooks")
        match plain_weights((own.get(_BASE), down, up)):
            case [weight, bias, down, None, up, None] if not weight.requires_grad:
                return scale, dropout, (weight, bias, down, up)
        raise Refusal("it is not a frozen torch.nn.Linear and two more without a bias, all plain and without hooks")


def _prove(module: Module, names: tuple[tuple[str, ...], ...], guard: Guard) -> _Sum:
    draw, seen = Draws(), set()
    for leading, size, training, dtype, of_adapter in _PROBES:
        new = partial(draw, (*leading, _ANY_WIDTH), size)
        x, base, results, stubs = new(dtype), new(dtype), [new(of_adapter) for _ in _PARTS], Stubs()
        given: dict[str, Callable[[], object]] = {_BASE: partial(stubs.stub, _BASE, copy := base.clone())}
        for part, adapters, result in zip(_PARTS, names, results, strict=True):
            weight = SimpleNamespace(dtype=of_adapter)
            by_name = {name: stubs.stub((part, name), result, weight=weight) for name in adapters}
            given[part] = partial(MappingProxyType, by_name)
        watch = Watch(frozenset(), (x, copy, *results))
        with torch.set_grad_enabled(training):
            out = watch.run(stand_in(module, guard, given, training), x)
        adapter = _adapter_passed(stubs, x)
        scale = next((each for _, floats in watch.steps for each in floats), 1.0)
        seen.add((_Sum(adapter, scale), tuple(watch.steps)))
        if len(seen) > 1 or out.dtype is not dtype:
            raise Refusal("its steps depend on its dtypes or its mode")
        if dtype is _F32 and not Probe(draw, [base, results[-1]], [out]).matches(partial(_formula, scale)):
            raise Refusal("it is not its base layer's result plus a multiple of its adapter's")
    return seen.pop()[0]


def _formula(scale: float, base: Tensor, term: Tensor) -> list[Tensor]:
    return [base + scale * term]


def _adapter_passed(stubs: Stubs, x: Tensor) -> str:
    match stubs.calls:
        case [base, dropout, down, up] if base.name == _BASE and base.given is x:
            adapter: str = dropout.name[1]
            is_chain = down.given is dropout.result and up.given is down.result
            takes_x = dropout.given is x or (x.dtype is not _F32 and torch.equal(dropout.given, x))
            if takes_x and is_chain and [dropout.name, down.name, up.name] == [(part, adapter) for part in _PARTS]:
                return adapter
    raise Refusal("it does not add exactly one adapter to its base layer")


def find_lora(module: Module, proofs: Proofs) -> Adapted | None:
    if not all(isinstance(getattr(module, name, None), torch.nn.ModuleDict) for name in _PARTS):
        return None
    (layer := Adapted(proofs)).parts(module)
    return layer
