"""A module whose `forward` stays its own, but calls phi for its rotation and for what lies beside its norms.

Behaviour cannot show whether anything comes between an add and a norm. Only the block's source can, so it is edited.
The edited function runs over a copy of its globals, and a guard notices a change to the real ones. Each edited call
falls back on the plain one at run time.
"""

import inspect
from types import FunctionType
from typing import Any

import torch

from phi.patching.layers.projections import project
from phi.patching.layers.residual import add_and_norm, norm_and_fork
from phi.patching.layers.rope import Rotation, find_rotation, norm_later
from phi.patching.proving.guard import Guard
from phi.patching.rewriting.attention import NORM_LATER, PROJECT, defer_norms, join_projections
from phi.patching.rewriting.rebuilding import rebuilt
from phi.patching.rewriting.residuals import ADD_AND_NORM, NORM_AND_FORK, fuse_residual_adds
from phi.patching.rewriting.source import Source
from phi.patching.swap import Proofs, Refusal, own_class

Names = frozenset[str]
_HELPERS = {ADD_AND_NORM: add_and_norm, NORM_AND_FORK: norm_and_fork, PROJECT: project, NORM_LATER: norm_later}


class Block:
    def __init__(self, forward: Any, norms: Names, linears: Names, takes_rotations: bool) -> None:
        self._guard, self.rotates, self.refusal = Guard(), False, ""
        self.partners: dict[str, str] = {}  # for some of its norms, what each is fused with
        inner = inspect.unwrap(forward)
        if not isinstance(inner, FunctionType):
            return
        try:
            read = self._guard.expect_globals(inner)
        except Refusal:
            return
        rotations, partners = self._rotations(read) if takes_rotations else {}, dict[str, str]()
        source = Source.of(inner) if rotations or norms.intersection(inner.__code__.co_names) else None
        if source and rotations:
            partners |= dict.fromkeys(defer_norms(source, norms, rotations), "the rotation")
            join_projections(source, linears)
        if source:
            partners |= dict.fromkeys(fuse_residual_adds(source, norms), "a residual add")
        if not (rotations or partners):
            return
        if function := rebuilt(forward, source.compiled() if source else None, rotations | _HELPERS):
            self._forward, self.rotates, self.partners = function, bool(rotations), partners
        elif rotations:
            self.refusal = "a decorator of its forward cannot be rebuilt"

    def __call__(self, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self._forward(module, *args, **kwargs) if self._guard.holds(module) else NotImplemented

    def _rotations(self, read: dict[str, object]) -> dict[str, Rotation]:
        found = {}
        for name, value in read.items():
            try:
                if rotation := find_rotation(value, self._guard):
                    found[name] = rotation
            except Refusal as refusal:
                self.refusal = f"{name}: {refusal}"
        return found


def find_block(module: torch.nn.Module, norms: Names, takes_rotations: bool, proofs: Proofs) -> Block:
    """`norms` names its children that are patched norms."""
    linears = frozenset(name for name, child in module.named_children() if type(child) is torch.nn.Linear)
    key = own_class(module), "block", norms, linears, takes_rotations
    if key not in proofs:
        proofs[key] = Block(own_class(module).forward, norms, linears, takes_rotations)
    return proofs[key]  # type: ignore[no-any-return]
