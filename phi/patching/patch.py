"""`phi.patch` and `phi.unpatch`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, get_args

import torch

from phi.core.errors import InvalidArgumentError, unknown
from phi.patching.finding import Findings
from phi.patching.report import Report
from phi.patching.swap import Kind, Proofs, Request
from phi.patching.swapping import install, subclass_for

_KINDS: tuple[Kind, ...] = get_args(Kind)


def patch(model: torch.nn.Module, *, only: Iterable[str] | None = None, keep_logits: bool = False) -> Report:
    """Run this model's norms, gated MLPs, rotary embeddings, loss and LoRA layers on phi. Other models do not change.

    A layer is swapped only if a test shows that phi's kernel computes the same function. Print the returned report to
    see which layers were swapped, and why others were not.

    - `only` lists the kinds of layer to swap: "norm", "mlp", "rope", "loss" or "lora". The default is all.
    - `keep_logits=True` keeps the logits in training. Without it, a language model that is called with labels in
      training mode returns `logits=None`.
    """
    _check_model("patch", model)
    if not isinstance(keep_logits, bool):
        raise InvalidArgumentError(f"patch: keep_logits is {keep_logits!r:.100}; expected True or False")
    findings = Findings(Request(_kinds(only), keep_logits, Proofs()), subclass_for)
    findings.examine_all(model)  # all is decided before the first swap, so an error leaves no model half changed
    for module, swap in findings.swaps.items():
        install(module, swap)

    items = [
        replace(item, name=name)
        for name, module in model.named_modules()
        for kind in _KINDS
        if (item := findings.items.get((module, kind)))
    ]
    return Report([item for item in items if not item.reason], [item for item in items if item.reason])


def unpatch(model: torch.nn.Module) -> None:
    """Undo `patch`, so that every module of the model runs its own code again."""
    _check_model("unpatch", model)
    for module in model.modules():
        install(module, None)


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        hint = ". A Trainer goes to phi.patch_trainer" * (function == "patch" and hasattr(model, "train_dataset"))
        raise InvalidArgumentError(f"{function}: model is {type(model)}; expected a torch.nn.Module{hint}")


def _kinds(only: Any) -> frozenset[Kind]:
    if only is None:
        return frozenset(_KINDS)
    given = only.replace(",", " ").split() if isinstance(only, str) else only
    if not isinstance(given, Iterable):
        raise InvalidArgumentError(f"patch: only is {only!r:.100}; expected a list of kinds")
    kinds: Any = frozenset(str(each).strip().lower() for each in given)
    for kind in sorted(kinds.difference(_KINDS)):
        raise InvalidArgumentError(f"patch: {unknown('kind', kind, _KINDS)}")
    return kinds  # type: ignore[no-any-return]
