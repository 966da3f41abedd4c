"""The module or the optimizer that an op ran in, and what phi would run in its place."""

import re
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

import torch

from phi import optim
from phi.patching.finding import Findings
from phi.patching.proving.watch import apart
from phi.patching.report import without_indices
from phi.patching.swap import Kind, Proofs, Refusal, Request, swap_of
from phi.patching.swapping import subclass_for

Module = torch.nn.Module
# Of attention and of a language model, a patch replaces only these functions.
_FUNCTIONS = {"rope": "rotate|rotary|rope", "loss": "loss|cross_entropy"}

_proofs = Proofs()


@dataclass(frozen=True, eq=False)
class Owner:
    path: str
    like: str = ""  # what it has in common with the same module of the other layers
    remedy: str = ""
    functions: str = ""  # a pattern of those to which the remedy applies

    def remedy_in(self, function: str) -> str:
        return self.remedy if re.search(self.functions, function, re.IGNORECASE) else ""


NOBODY = Owner("")
ITS_CALLER = Owner("")  # of a module that is no child: one that is global, or made on the spot
PHIS_OPTIMIZER = Owner("phi.optim", "phi.optim")
SHARDING = Owner("FSDP", "FSDP")
CLIPPING = Owner("clipping", "clipping", "pass max_grad_norm to an optimizer of phi.optim, which clips within its step")


class Owners:
    """It keeps no module alive."""

    def __init__(self) -> None:
        self._modules: dict[int, tuple[Owner, object]] = {}  # by id, since a module need not have a hash
        self._optimizers: dict[type, Owner] = {}

    def known(self, module: Module) -> Owner | None:
        return self._modules.get(id(module), (None,))[0]

    def learn(self, running: list[Module]) -> Owner:
        """`running` are the modules that have called each other, the innermost first. Returns that one's."""
        if not self.known(running[-1]):
            self._name_all_of(running[-1])
        return self.known(running[0]) or self._keep(running[0], ITS_CALLER)

    def _keep(self, module: Module, owner: Owner) -> Owner:
        modules, key = self._modules, id(module)
        modules[key] = owner, weakref.ref(module, lambda _: modules.pop(key, None))
        return owner

    def _name_all_of(self, root: Module) -> None:
        remedies: dict[int, tuple[str, str]] = {}
        with suppress(Refusal):
            remedies = apart(_remedies, root)
        named = [("", root)]
        with suppress(TypeError):  # one of them has no hash
            named = list(root.named_modules())
        for path, module in named:
            name = type(module).__name__
            like = f"{without_indices(path)} ({name})" if path else name
            self._keep(module, Owner(path or name, like, *remedies.get(id(module), ())))

    def of_optimizer(self, optimizer: object) -> Owner:
        kind = type(optimizer)
        if kind not in self._optimizers:
            name, has_twin = kind.__name__, kind.__module__.startswith("torch.") and hasattr(optim, kind.__name__)
            how = f"use phi.optim.{name}, which" if has_twin else "write its rule under @phi.optimizer, which"
            self._optimizers[kind] = Owner(f"{name}.step", f"{name}.step", f"{how} steps in one pass over memory")
        return self._optimizers[kind]


def _remedies(root: Module) -> dict[int, tuple[str, str]]:
    """For each module in which `phi.patch` would change something. It is asked, and changes nothing."""
    findings = Findings(Request(frozenset(get_args(Kind)), False, _proofs), subclass_for)
    findings.examine_all(root)
    remedies: dict[int, tuple[str, str]] = {}
    for (module, kind), item in findings.items.items():
        if item.runs and swap_of(module) is None:
            remedy = f"call phi.patch(model), which runs {item.runs.partition(',')[0]} in its place"
            if kind == "loss":  # the item is the head's, and the loss is its parent's
                module = next(each for each in root.modules() if module in each.children())
            activations = [each for each in module.children() if kind == "mlp" and not [*each.parameters()]]
            remedies |= dict.fromkeys(map(id, (module, *activations)), (remedy, _FUNCTIONS.get(kind, "")))
    return remedies
