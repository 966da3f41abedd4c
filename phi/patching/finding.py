"""Decide what becomes of each module. Nothing is changed here."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from phi.patching.layers.block import find_block
from phi.patching.layers.embedding import tied_embeddings
from phi.patching.layers.head import LanguageModel, check_head, find_head, run_embedding, run_head
from phi.patching.layers.lora import find_lora
from phi.patching.layers.mlp import find_mlp
from phi.patching.layers.norm import Norm, find_norm
from phi.patching.report import Item
from phi.patching.swap import Kind, Refusal, Request, Swap, own_class, swap_of

Module = torch.nn.Module


class Findings:
    def __init__(self, request: Request, prepare: Callable[[Module], object]) -> None:
        """`prepare` raises a refusal for a module that cannot be swapped."""
        self._request, self._prepare = request, prepare
        self.swaps: dict[Module, Swap | None] = {}
        self.items: dict[tuple[Module, Kind], Item] = {}  # without their names

    def examine_all(self, model: Module) -> None:
        for module in reversed([*model.modules()]):  # children before their parents
            self.examine(module)

    def examine(self, module: Module) -> None:
        """Its children must have been examined, or be patched already."""
        earlier, proofs = swap_of(module), self._request.proofs
        if earlier is not None and earlier.run in (run_head, run_embedding):
            return  # its model decides
        if isinstance(module, (torch.fx.GraphModule, getattr(torch.jit, "ScriptModule", ()))):  # torch is removing jit
            return  # its code is a graph
        kinds = self._request.kinds | {earlier.kind} if earlier else self._request.kinds
        self.swaps[module] = None
        if "loss" in kinds and (path := find_head(module)):
            self._take_head(module, path)
        finders: dict[Kind, Any] = {"norm": find_norm, "mlp": find_mlp, "lora": find_lora}
        for kind, find in finders.items():
            try:
                if kind in kinds and self.swaps[module] is None and (layer := find(module, proofs)):
                    self._take(module, layer, kind)
                    self.items[module, kind] = Item("", kind, runs=layer.name)
            except Refusal as refusal:
                self.items[module, kind] = Item("", kind, str(refusal))
        if self.swaps[module] is None:
            self._take_block(module, kinds)

    def _take_head(self, model: Module, path: str) -> None:
        earlier = swap_of(model)
        request = earlier.request if earlier and "loss" not in self._request.kinds else self._request
        try:
            head = check_head(model, path)
            self._prepare(head)
            self._take(model, LanguageModel(model, path, request.keep_logits), "loss", request)
            self._take(head, run_head, "loss")
            self._take_embeddings(model, head)
            item = Item("", "loss", runs="cross_entropy" if request.keep_logits else "linear_cross_entropy")
        except Refusal as refusal:
            item = Item("", "loss", str(refusal))
        self.items[model.get_submodule(path), "loss"] = item

    def _take_embeddings(self, model: Module, head: Module) -> None:
        """They are a part of the head's item."""
        for embedding in tied_embeddings(model, head.weight):
            if self.swaps.get(embedding, swap_of(embedding)) is None:
                with suppress(Refusal):
                    self._take(embedding, run_embedding, "loss")

    def _take_block(self, module: Module, kinds: frozenset[Kind]) -> None:
        swaps = {name: self.swaps.get(child, swap_of(child)) for name, child in module.named_children()}
        norms = frozenset(name for name, swap in swaps.items() if swap and isinstance(swap.run, Norm))
        block = find_block(module, norms, "rope" in kinds, self._request.proofs)
        refusal, rotates = block.refusal, block.rotates
        try:
            if block.rotates or block.partners:
                self._take(module, block, "rope" if block.rotates else "norm")
                for name, partner in block.partners.items():
                    if item := self.items.get((norm := module.get_submodule(name), "norm")):
                        self.items[norm, "norm"] = replace(item, runs=f"{item.runs}, fused with {partner}")
        except Refusal as error:
            refusal, rotates = str(error) if rotates else refusal, False
        if rotates:
            self.items[module, "rope"] = Item("", "rope", runs=f"rope, but not for {refusal}" if refusal else "rope")
        elif refusal:
            self.items[module, "rope"] = Item("", "rope", refusal)

    def _take(self, module: Module, run: Callable[..., Any], kind: Kind, request: Request | None = None) -> None:
        if "forward" in vars(module) and swap_of(module) is None:
            raise Refusal("its forward has been replaced on the instance; patch the model before that happens")
        self._prepare(module)
        self.swaps[module] = Swap(own_class(module).forward, run, request or self._request, kind)
