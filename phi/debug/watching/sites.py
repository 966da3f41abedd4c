"""Whose an op is: a line of the user's, in a module. One in a backward pass is the forward line's.

The line and the module come from the stack's frames. Module hooks would turn a patch's fusions off, and make Dynamo
recompile. Autograd numbers its nodes, so noting the line of each new number gives the forward line of any backward op.
"""

import os
import sys
from functools import cache
from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple

import torch

from phi import optim
from phi.core.torch_internals import is_wrapper_type
from phi.debug.torch_internals import newest_node_number, number_of, running_node
from phi.debug.watching.ops import tensors_in
from phi.debug.watching.owners import CLIPPING, ITS_CALLER, NOBODY, PHIS_OPTIMIZER, SHARDING, Owner, Owners
from phi.registry.define.source import is_library_code

_MOST_KEPT = 100_000  # of nodes, of params and of sites

# None if torch moves one into C++. A trace then names fewer modules or optimizers.
_MODULE_CALL = getattr(torch.nn.Module.__call__, "__code__", None)
_STEP = getattr(torch.optim.Optimizer.profile_hook_step(lambda: None), "__code__", None)
_STARTS_BACKWARD = torch.autograd.__file__


class Site(NamedTuple):
    line: str
    function: str = ""
    module: str = ""  # its path
    like: str = ""
    remedy: str = ""
    updates: bool = False  # whether it is in an optimizer

    @property
    def is_a_line(self) -> bool:
        return not self.line.endswith(")")


RECOMPUTED = "a forward pass that ran again"
UNSEEN_FORWARD = Site("(a forward line that the trace did not see)")
ENGINE = Site("(autograd, outside any line's gradient)")
_WITHOUT_A_LINE: dict[Owner | None, Site] = {
    owner: Site("(a hook of the backward pass)", "", owner.path, owner.like, "", owner is PHIS_OPTIMIZER)
    for owner in (PHIS_OPTIMIZER, SHARDING)
}


# What a frame's file is. An enum's members take too long to look up.
_USERS, _LIBRARY, _RUNS_GENERATED_CODE, _ENGINE = "user's", "library", "runs generated code", "engine"


@cache
def _role_of(file: str) -> str | Owner:
    if file == _STARTS_BACKWARD:
        return _ENGINE
    if not is_library_code(file):
        return _LIBRARY if file.startswith("<eval_with_key>") else _USERS
    if file.startswith(os.path.dirname(optim.__file__)):
        return PHIS_OPTIMIZER
    if f"{os.sep}fsdp{os.sep}" in file:
        return SHARDING
    if file.endswith("clip_grad.py"):
        return CLIPPING
    return _RUNS_GENERATED_CODE if "_inductor" in file or "_aot_autograd" in file else _LIBRARY


class _Nodes:
    """The latest that one thread has made. Each thread counts its own."""

    def __init__(self, newest: int) -> None:
        self._ring = [UNSEEN_FORWARD] * _MOST_KEPT
        self.newest = newest
        self.has_gradients = False  # whether some are those of a backward pass with `create_graph`
        self.expected_at: Site | None = None  # of any that appear before the next op's own

    def add_up_to(self, number: int, site: Site) -> None:
        for each in range(max(self.newest, number - _MOST_KEPT) + 1, number + 1):
            self._ring[each % _MOST_KEPT] = site
        self.newest = max(self.newest, number)

    def age_of(self, number: int | None) -> int:
        return self.newest - number if number is not None and number <= self.newest else _MOST_KEPT

    def site_of(self, number: int | None) -> Site:
        return self._ring[(number or 0) % _MOST_KEPT] if self.age_of(number) < _MOST_KEPT else UNSEEN_FORWARD


class Found(NamedTuple):
    site: Site
    node: str | None  # of the backward pass that the op is in
    has_grown: bool  # the graph, since the last op


class Sites:
    def __init__(self, owners: Owners | None) -> None:
        """Without `owners` it finds only lines."""
        self._owners, self._sites = owners, dict[tuple[str, int, Owner], Site]()
        self._first = _Nodes(newest_node_number())
        self._nodes = {get_ident(): self._first}
        self._params: dict[int, Site] = {}  # where each was read, by its id
        self._latest_backward = UNSEEN_FORWARD

    def of_an_op(self, args: Any, frame: FrameType | None, may_add_nodes: bool) -> Found:
        """Autograd makes an op's node just before the op arrives here. One that writes to a view may add more later."""
        (site, is_below_backward), node, name = self._walk(frame), running_node(), None
        nodes = self._nodes.get(get_ident()) or self._nodes.setdefault(get_ident(), _Nodes(newest_node_number() - 1))
        if node is not None:
            name = node.name().removeprefix("torch::autograd::")
            if not (site and (site.module or torch.is_grad_enabled())):
                site = self._of_node(node, nodes, is_below_backward)
                nodes.has_gradients |= torch.is_grad_enabled()
            elif site.is_a_line and not site.updates:
                name = RECOMPUTED
        elif site and may_add_nodes and args and isinstance(args[0], torch.nn.Parameter) and not site.updates:
            site = site._replace(updates=True)  # by hand
        site = site or ENGINE
        if has_grown := (newest := newest_node_number()) > nodes.newest:
            self._add_nodes(nodes, newest, site, args, frame)
        nodes.expected_at = site if may_add_nodes else None
        return Found(site, name, has_grown)

    def has_a_new_node(self) -> bool:
        nodes = self._nodes.get(get_ident())
        return nodes is None or nodes.newest < newest_node_number()

    def is_watched_here(self) -> bool:
        return self._nodes.get(get_ident()) is self._first or running_node() is not None

    def expect_a_node(self, site: Site) -> None:
        """A call of phi's makes its node once it has run."""
        self._nodes[get_ident()].add_up_to(newest_node_number() + 1, site)

    def _add_nodes(self, nodes: _Nodes, newest: int, site: Site, args: Any, frame: FrameType | None) -> None:
        earlier = nodes.expected_at or site
        if torch.is_grad_enabled():
            followed = [each for each in tensors_in(args) if each.requires_grad]
            for each in followed:
                if not is_wrapper_type(type(each)) and each.is_leaf:  # a subclass's view may be locked now
                    _keep(self._params, id(each), site)
            own = site if followed else earlier
        else:  # as in the forward of an `autograd.Function`
            own = self._walk(_caller_of_a_function(frame))[0] or earlier
        if newest > nodes.newest + 1:
            nodes.add_up_to(newest - 1, earlier)
        nodes.add_up_to(newest, own)

    def _of_node(self, node: Any, own: _Nodes, is_below_backward: bool) -> Site:
        """A node does not tell which thread made it. A GPU's own makes those of checkpoints and of gradients."""
        if (param := getattr(node, "variable", None)) is not None:
            return self._params.get(id(param), self._latest_backward)
        number = number_of(node)
        is_younger = own.has_gradients and own.age_of(number) < self._first.age_of(number)
        self._latest_backward = (own if is_below_backward or is_younger else self._first).site_of(number)
        return self._latest_backward

    def _walk(self, frame: FrameType | None) -> tuple[Site | None, bool]:
        """The site, unless no line of the user's is running; and whether this thread has started a backward pass."""
        line, owner, is_below_backward = None, None if self._owners else NOBODY, False
        while frame is not None and not (line and owner):
            code = frame.f_code
            role = _role_of(code.co_filename)
            if role is _USERS:
                line = line or frame
            elif role is _ENGINE:
                is_below_backward = True
                break
            elif role is _RUNS_GENERATED_CODE:
                line = None
            elif owner is None and (code is _MODULE_CALL or code is _STEP or role is not _LIBRARY):
                owner = role if isinstance(role, Owner) else self._owner_at(frame)
            frame = frame.f_back
        if line is None:
            return _WITHOUT_A_LINE.get(owner), is_below_backward
        key = line.f_code.co_filename, line.f_lineno, owner or NOBODY
        return self._sites.get(key) or _keep(self._sites, key, _site(*key, line.f_code.co_name)), is_below_backward

    def _owner_at(self, frame: FrameType) -> Owner | None:
        owners = self._owners
        assert owners is not None
        if frame.f_code is _STEP:  # with grads it is in a closure
            return None if torch.is_grad_enabled() else owners.of_optimizer(frame.f_locals["args"][0])
        owner = owners.known(frame.f_locals["self"]) or owners.learn(_running_modules(frame))
        return None if owner is ITS_CALLER else owner


def _site(file: str, line: int, owner: Owner, function: str) -> Site:
    updates = owner is PHIS_OPTIMIZER or owner.path.endswith(".step")
    return Site(sys.intern(f"{file}:{line}"), function, owner.path, owner.like, owner.remedy_in(function), updates)


def _keep(table: dict[Any, Site], key: Any, site: Site) -> Site:
    if len(table) >= _MOST_KEPT:
        table.clear()
    table[key] = site
    return site


def _may_be_a_method_of(base: type, frame: FrameType) -> bool:
    """Found without a look at its locals, which would keep them all alive."""
    name = frame.f_code.co_qualname.rpartition(".")[0]
    kind = frame.f_globals.get(name)
    return issubclass(kind, base) if isinstance(kind, type) else "<locals>" in name


def _may_be_a_modules(frame: FrameType) -> bool:
    return frame.f_code.co_varnames[:1] == ("self",) and _may_be_a_method_of(torch.nn.Module, frame)


def _caller_of_a_function(frame: FrameType | None) -> FrameType | None:
    """Of the innermost `autograd.Function`. In later versions of torch its `apply` is in C++, and has no frame."""
    while frame is not None:
        is_forward = frame.f_code.co_name == "forward" and not _may_be_a_modules(frame)
        if is_forward and _may_be_a_method_of(torch.autograd.Function, frame):
            return frame.f_back
        frame = frame.f_back
    return None


def _running_modules(frame: FrameType | None) -> list[torch.nn.Module]:
    """Also those of which a method was called by name."""
    modules = []
    while frame is not None:
        if frame.f_code is _MODULE_CALL or _may_be_a_modules(frame):
            modules.append(frame.f_locals.get("self"))
        frame = frame.f_back
    return [each for each in modules if isinstance(each, torch.nn.Module)]
