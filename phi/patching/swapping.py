"""Give one module another `forward`, by a subclass of the same name. Its class and its file stay as they are.

Setting `module.forward` would make torch.compile compile each layer anew, and keep the weights alive in a cycle.
"""

import copyreg
import functools
import weakref
from typing import Any, cast

import torch
from torch.compiler import is_dynamo_compiling

from phi.core.torch_internals import jit_is_tracing
from phi.patching.finding import Findings
from phi.patching.swap import BASE, SWAP, Proofs, Refusal, Request, Swap, own_class

Module = torch.nn.Module
_subclasses: weakref.WeakValueDictionary[type, type[Module]] = weakref.WeakValueDictionary()


def install(module: Module, swap: Swap | None) -> None:
    """None takes a swap out. A class that someone has since derived from the subclass stays, and runs as its base."""
    if swap is not None:
        module.__class__ = subclass_for(module)
        vars(module)[SWAP] = swap
    elif hasattr(type(module), BASE):
        vars(module).pop(SWAP, None)
        if BASE in vars(type(module)):
            module.__class__ = own_class(module)


def subclass_for(module: Module) -> type[Module]:
    try:
        return type(module) if hasattr(type(module), BASE) else _subclass_of(type(module))
    except Exception as error:  # from its own `__init_subclass__` or metaclass
        raise Refusal(f"its class cannot be derived from: {error}") from error


def _subclass_of(base: type[Module]) -> type[Module]:
    if (known := _subclasses.get(base)) is not None:
        return known

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        swap = getattr(self, SWAP, None)  # someone may hold this method after the class is back
        if swap is None or swap.original is not base.forward:
            return base.forward(self, *args, **kwargs)
        # Dynamo gets a layer's own code, which Inductor fuses with its neighbours.
        if swap.kind == "loss" if is_dynamo_compiling() else not jit_is_tracing():
            result = swap.run(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return base.forward(self, *args, **kwargs)

    def reduce(self: Any, protocol: Any) -> Any:
        """pickle would look the subclass up by its name, and find the base."""
        make, arguments, *rest = cast(Any, base.__reduce_ex__(self, max(protocol, 2)))
        if make is copyreg.__newobj__ and BASE in vars(type(self)):  # type: ignore[attr-defined]
            return blank, (base,), *rest
        return base if make is type(self) else make, arguments, *rest

    def set_state(self: Module, state: Any) -> None:
        base.__setstate__(self, state)
        _revive(self)

    forward.__code__ = forward.__code__.replace(co_name="forward")  # Dynamo counts its compiles for each code object
    members = {"forward": functools.wraps(base.forward)(forward), "__reduce_ex__": reduce, "__setstate__": set_state}
    members |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    metaclass: Any = type(base)
    subclass = _subclasses[base] = metaclass(base.__name__, (base,), {**members, BASE: base, SWAP: None})
    return subclass  # type: ignore[no-any-return]


def blank(base: type[Module]) -> Module:
    """Pickles of patched models name this function."""
    return object.__new__(_subclass_of(base))


def _revive(module: Module) -> None:
    """A loaded module has only the request that it was patched by. Its children have been revived already."""
    stored = vars(module).get(SWAP)
    if isinstance(stored, Swap):  # a copy
        return
    install(module, None)
    if stored is not None:
        kinds, keep_logits, shared = stored  # the last is one dict for all modules of the file
        findings = Findings(Request(frozenset(kinds), keep_logits, shared.setdefault("proofs", Proofs())), subclass_for)
        findings.examine(module)
        for each, swap in findings.swaps.items():
            install(each, swap)
