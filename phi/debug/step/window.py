"""What the host was doing at each moment of one step. Only a few steps are timed, so memory stays bounded."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter_ns as now
from typing import Any

import torch

from phi.core.meta import TensorMeta
from phi.core.torch_internals import is_capturing, running_node
from phi.debug.step.gpu_profile import GpuProfile
from phi.debug.watching import moves
from phi.debug.watching.ops import VIEW_OR_COPY, Part, Traits, tensors_in
from phi.debug.watching.record import TorchCopy
from phi.debug.watching.sites import Found, Site
from phi.registry.observe.event import Event
from phi.registry.plan.route import Copy, Transform

# The last of these that is taken is reported: the first steps compile, tune and allocate.
TIMED_STEPS = (1, 2, 8)
MOST_OPS = 100_000
OPS_IN_UNSEEN_WORK = 1000  # a guess, for the room that a profile of it takes


@dataclass(slots=True, eq=False)
class Work:
    """An op, a part of a call of phi's, or with no `part` the time that follows one."""

    site: Site
    name: str = ""
    part: Part | None = None
    traffic: int = 0  # the bytes that it must read and write, if those are known
    copies: tuple[TorchCopy | tuple[Event, Transform], ...] = ()

    def add_copy(self, copy: TorchCopy) -> None:
        self.name, self.part, self.copies = copy.op, Part.COPIES, (*self.copies, copy)
        read = copy.nbytes if copy.kind == moves.CAT else 0 if copy.source is copy.target else _stored(copy.source)
        self.traffic = 0 if copy.kind == moves.TRANSFER else self.traffic + read + copy.nbytes


class Window:
    def __init__(self, number: int) -> None:
        self.number, self.ops = number, 0
        self.profile = GpuProfile() if torch.cuda.is_initialized() else None
        self.uses_the_gpu = self.is_cut_short = False
        # In turns a nanosecond, and the work that the host does from then on; None for the trace's own.
        self.marks: list[Any] = [now(), None]

    def close(self) -> None:
        self.marks += now(), None
        if self.profile is not None:
            self.profile.stop()


class Steps:
    """A step ends where autograd starts on a new graph, after a backward pass and an optimizer's work."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._has_backward = self._has_update = False
        self._finished = 0
        self.timed: Window | None = None
        self.open: Window | None = None

    @property
    def count(self) -> int:
        return self._finished + self._has_update

    def start(self) -> None:
        self.open = Window(self._finished + 1)

    def may_turn(self) -> bool:
        """Whether this op may be the first of a step's backward pass, or of its update."""
        return not self._has_update and (running_node() is None) == self._has_backward

    def advance(self, found: Found, is_outermost: bool, ops: int) -> None:
        """Before an op."""
        site, is_backward = found.site, found.node is not None
        self._has_backward |= is_backward
        self._has_update |= site.updates and self._has_backward
        if (window := self.open) is not None:
            window.ops += ops
        if is_backward or not is_outermost:
            return
        if found.has_grown and self._has_update and not site.updates and self._may_switch_profiler():
            self._has_backward = self._has_update = False
            self._finished += 1
            self._close()
            if self._finished + 1 in TIMED_STEPS:
                self.start()
        elif window and window.ops > MOST_OPS and self._may_switch_profiler():
            window.is_cut_short = True
            self._close()
        elif window and not window.profile and torch.cuda.is_initialized() and self._may_switch_profiler():
            self.start()  # anew, now that there is a GPU to profile

    def finish(self) -> None:
        window, earlier = self.open, self.timed
        self._close()
        if window is not None and window.number > 1:  # what follows the last step is no part of it
            ends = [at for at, work in enumerate(window.marks[1::2]) if work and work.part and work.site.updates]
            self.timed = window if ends else earlier
            del window.marks[2 * max(ends, default=0) + 4 :]

    def measure(self, work: Work, op: Traits, args: Any, result: Any, outer: Work | None) -> None:
        """After an op that is a work of its own."""
        if (window := self.open) is None:
            return
        if window.profile and not window.uses_the_gpu:
            window.uses_the_gpu = any(each.is_cuda for each in tensors_in((result, *args[:1])))
        if op.name in VIEW_OR_COPY and outer is None:
            work.part = None  # unless it turns out to have copied
        elif op.streams and work.name == op.name:
            work.traffic = op.traffic(args, result)
        if outer is not None and outer.name.startswith("phi::") and op.traffic(args, result) > outer.traffic / 10:
            outer.traffic = 0  # its ops move the bytes

    def work_of(self, event: Event, site: Site, copies: Sequence[Copy] | None) -> Work:
        """Of a call of phi's: its copies, or else its kernel."""
        work = Work(site, f"phi::{event.op}", Part.OTHER if copies is None else Part.COPIES)
        if (window := self.open) is not None:
            route = event.plan.route
            window.uses_the_gpu = window.uses_the_gpu or any(each.place.device.type == "cuda" for each in route.metas)
            if copies is not None:
                work.copies = tuple((event, each.transform) for each in copies)
            else:
                written = (at for at in route.written.values() if at not in route.aliases)
                work.traffic = sum(_stored(route.metas[at]) for at in (*route.read.values(), *written))
        return work

    def discount_since(self, moment: int) -> None:
        """The time from then, or from the last op if that is later, is the trace's own."""
        if (window := self.open) is not None:
            window.marks += max(moment, window.marks[-2]), None

    def _close(self) -> None:
        window, self.open = self.open, None
        if window is not None:
            window.close()
            self.timed = window

    def _may_switch_profiler(self) -> bool:
        """It belongs to one thread, and waits for the GPU."""
        return threading.get_ident() == self._thread and not (torch.cuda.is_initialized() and is_capturing())


def _stored(meta: TensorMeta) -> int:
    return math.prod(size for size, stride in zip(meta.dims, meta.strides, strict=True) if stride) * meta.dtype.itemsize
