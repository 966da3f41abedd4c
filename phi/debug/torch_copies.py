"""See torch's ops from below autograd, where `contiguous` and `reshape` are a clone, and autocast is a cast."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter_ns as now
from typing import Any

import torch

from phi.core.errors import InvalidArgumentError
from phi.core.support.locks import fork_safe_lock
from phi.core.torch_internals import count_dispatch_modes, graph_break, is_wrapper_type
from phi.debug.step.steps import OPS_IN_UNSEEN_WORK, Steps
from phi.debug.step.window import Work
from phi.debug.torch_internals import backend_keys, dispatch_mode_type
from phi.debug.watching import casts, moves, unseen
from phi.debug.watching.ops import Part, Traits, is_plain, tensors_in, traits_of
from phi.debug.watching.owners import Owners
from phi.debug.watching.record import TorchCopy
from phi.debug.watching.sites import RECOMPUTED, Found, Sites
from phi.interop.torch_internals import has_foreign_mode, is_stand_in
from phi.registry.define.source import caller
from phi.registry.observe.event import Event
from phi.registry.observe.recorder import this_thread

__all__ = ["TorchCopy", "TorchCopyWatch"]


_COPIES = Part.COPIES

_lock = fork_safe_lock()


class _Running(threading.local):
    """The kernel that this thread's ops are made by."""

    work: Work | None = None
    owns_them = False  # as one of torch's does; those of a kernel of phi's are work of their own


class TorchCopyWatch(dispatch_mode_type()):  # type: ignore[misc]
    """With `steps` it reports all copies, and marks there what the host does. Without, only changes of order."""

    supports_higher_order_operators = True

    leaves_phi_alone = True  # so that a trace changes no call

    def __init__(
        self, report: Callable[[TorchCopy], None], overlook: Callable[[str, str], None], steps: Steps | None
    ) -> None:
        super().__init__()
        self._report, self._overlook, self._steps = report, overlook, steps
        self._sites, self._running = Sites(Owners() if steps else None), _Running()
        self._clones: dict[int, TorchCopy] = {}  # by their tensor's id, until the next op shows what they were for
        self._zeros: int | None = None  # their address, if the latest copy was of that kind
        with self:
            torch.empty(0)  # a mode's first op imports Dynamo, which is not to be timed

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would give up on each compiled function that it meets, and for good."""
        return True

    @graph_break
    def _dispatch(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        entered, steps, op, kwargs = now(), self._steps, traits_of(function), kwargs or {}
        window = steps and steps.open
        if self._clones:
            self.flush(reshaped=id(args[0]) if op.name == "_unsafe_view" else None)
        if types and any(map(is_wrapper_type, types)):  # a subclass makes ops of its own, which come here
            self._find(args, op.writes)
            is_traced = any(map(is_stand_in, tensors_in(args))) or not op.is_of_the_dispatcher
            return function(*args, **kwargs) if is_traced else NotImplemented
        looks_inside = not op.is_view and op.may_copy_inside(args, kwargs, steps is not None)
        if op.is_view or not (window or looks_inside or op.name in moves.FINDERS):  # as most: only a node matters
            if self._sites.has_a_new_node() or (steps and steps.may_turn()):
                self._find(args, op.writes)
            result = function(*args, **kwargs) if op.is_view else op.run(args, kwargs)
            if steps and window and window is steps.open:
                window.marks += entered, None, now(), window.marks[-1]
            return result
        if window:
            window.marks += entered, None
        return self._run(op, args, kwargs, _keys_to_a_kernel(args) if looks_inside else None)

    def _run(self, op: Traits, args: Any, kwargs: dict[str, Any], keys: Any) -> Any:
        """With `keys`, the op's kernel runs under this mode too."""
        (site, node, _), outer, is_owned = self._find(args, op.writes), self._running.work, self._running.owns_them
        work = after = outer or Work(site)
        finder = None if keys is not None or after.part is _COPIES else moves.FINDERS.get(op.name)
        if is_owned:
            work = Work(site, after.name, after.part) if finder else after
        elif not op.is_free:
            work = Work(site, op.name, op.part)
        try:
            if keys is None:
                start = self._mark(work)
                result = op.run(args, kwargs)
            else:
                with self, self._within(work, owns_them=is_owned or not op.is_free):
                    start = self._mark(work)
                    result = op.run(args, kwargs, keys)
            end = self._mark(None)
            if work is not after and self._steps and (window := self._steps.open):
                window.measure(work, op, args, result, outer)
            if finder is not None:
                for move in finder(op.name, args, kwargs, result, node):
                    self._take(move, Work(site) if work is after else work, node, start, end)
            return result
        finally:
            self._mark(after)

    def follow(self, event: Event, part: str, run: Callable[..., None], *arguments: Any) -> None:
        """Do a part of a call of phi's, whose kernels are no ops."""
        assert self._steps is not None
        if not self._sites.is_watched_here():
            return run(*arguments)
        outer, is_copy = self._running.work, part == "copy"
        event.site = site = self._find((), True).site
        event.caller = site.line
        work = Work(site, f"phi::{event.op}", Part.COPIES if is_copy else Part.OTHER)
        if window := self._steps.open:
            window.measure_call(work, event, arguments[0] if is_copy else None)
        try:
            with self._within(work, owns_them=is_copy):
                self._mark(work)
                run(*arguments)
        finally:
            self._mark(outer or Work(site))
        if window and event.compiles:
            window.has_compiled = True
        if not is_copy and torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(arguments[:1])):
            self._sites.expect_a_node(site)
        return None

    def notice(self, what: str) -> str:
        """Work that is no op is about to start. Returns its line."""
        if self._steps is None or not self._sites.is_watched_here():
            return caller()[0]
        self._mark(None)
        site = self._find((), True, 1 if what == unseen.WAIT else OPS_IN_UNSEEN_WORK).site
        self._mark(Work(site, what))
        if what == unseen.COMPILING and self._steps.open:
            self._steps.open.has_compiled = True
        return site.line

    def flush(self, reshaped: int | None = None) -> None:
        with _lock:
            clones, self._clones = self._clones, {}
        for identity, copy in clones.items():
            if identity == reshaped:
                object.__setattr__(copy, "op", "reshape")  # no user has seen it yet
            self._report(copy)

    def _find(self, args: Any, may_add_nodes: bool, ops: int = 1) -> Found:
        found = self._sites.of_an_op(args, sys._getframe(1), may_add_nodes)
        if self._steps is not None:
            self._steps.advance(found, self._running.work is None, ops)
        return found

    def _mark(self, work: Work | None) -> int:
        moment = now()
        if self._steps is not None and (window := self._steps.open) is not None:
            window.marks += moment, work
        return moment

    @contextmanager
    def _within(self, work: Work, owns_them: bool) -> Iterator[None]:
        running = self._running
        before = running.work, running.owns_them
        running.work, running.owns_them = work, owns_them
        try:
            yield
        finally:
            running.work, running.owns_them = before

    def _take(self, move: moves.Move, work: Work, node: str | None, start: int, end: int) -> None:
        sees_all, site = self._steps is not None, work.site
        try:
            found = moves.described(move)
        except (RuntimeError, InvalidArgumentError):
            found = None
            if sees_all:
                self._overlook(unseen.UNDESCRIBED, site.line)
        within = self._running.work if self._running.owns_them else None
        if found is None or (within and moves.is_arithmetic(found, within.part)):
            return
        op, kind, source, target = found
        # Under any mode torch scatters a gradient into a copy of its zeros, and otherwise into those themselves.
        zeros, self._zeros = self._zeros, move.target.data_ptr() if kind == moves.ZEROS else None
        if within and zeros and zeros == move.source.data_ptr():
            return
        forward = site.line if node and site.is_a_line else None
        when = node, this_thread.name, start, end, forward
        if sees_all:
            if kind == moves.CAST and node in (None, RECOMPUTED) and not within and casts.is_autocasts(move, site.line):
                op = "autocast"
            details = kind, site, within.name if within else None, casts.is_of_a_param(move.source, node)
            copy = TorchCopy(op, site.line, source, target, *when, *details)
            work.add_copy(copy)
        elif move.sets_order and kind in (moves.LAYOUT, moves.EXPAND):
            copy = TorchCopy(op, caller()[0], source, target, *when)
        else:
            return
        with _lock:
            self._clones[id(move.target)] = copy


# In the class torch would wrap it for Dynamo, at a cost to each op.
TorchCopyWatch.__torch_dispatch__ = TorchCopyWatch._dispatch


def _keys_to_a_kernel(args: Any) -> Any:
    """None if the op must take its usual way, as for the sake of another mode."""
    tensors = tensors_in(args)
    if not all(map(is_plain, tensors)) or (count_dispatch_modes() and has_foreign_mode()):
        return None
    return backend_keys(tensors)
