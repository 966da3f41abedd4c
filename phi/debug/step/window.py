"""What the host was doing at each moment of a stretch of a trace.

A dispatch mode marks on the host's clock when each op starts and ends. torch's profiler records only the GPU's kernels
and their launches. The moment of a launch then tells whose kernel it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter_ns as now
from typing import Any

import torch

from phi.core.meta import TensorMeta
from phi.core.strides import distinct_elements
from phi.debug.step.gpu_profile import GpuProfile
from phi.debug.watching import moves
from phi.debug.watching.ops import VIEW_OR_COPY, Part, Traits, tensors_in
from phi.debug.watching.record import TorchCopy
from phi.debug.watching.sites import Site
from phi.registry.observe.event import Event
from phi.registry.plan.route import Copy, Transform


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
    def __init__(self) -> None:
        self.profile = GpuProfile() if torch.cuda.is_initialized() else None
        self.ops = self.backward_passes = 0
        self.uses_the_gpu = self.has_compiled = self.is_cut_short = False
        self.step: int | None = None  # that it is of; without one it runs from the trace's start
        # In turns a nanosecond, and the work that the host does from then on; None for the trace's own.
        self.marks: list[Any] = [now(), None]

    def close(self) -> None:
        self.marks += now(), None
        if self.profile is not None:
            self.profile.stop()

    def end_of_update(self) -> int:
        """The place among the marks at which the latest work of an optimizer has ended; 0 if there was none."""
        works = ((at, self.marks[at]) for at in range(len(self.marks) - 1, 0, -2))
        return next((at + 1 for at, work in works if work and work.part and work.site.updates), 0)

    def measure(self, work: Work, op: Traits, args: Any, result: Any, outer: Work | None) -> None:
        """After an op that is a work of its own."""
        if self.profile and not self.uses_the_gpu:
            self.uses_the_gpu = any(each.is_cuda for each in tensors_in((result, *args[:1])))
        if op.name in VIEW_OR_COPY and outer is None:
            work.part = None  # unless it turns out to have copied
        elif op.streams and work.name == op.name:
            work.traffic = op.traffic(args, result)
        if outer is not None and outer.name.startswith("phi::") and op.traffic(args, result) > outer.traffic / 10:
            outer.traffic = 0  # its ops move the bytes

    def measure_call(self, work: Work, event: Event, copies: Sequence[Copy] | None) -> None:
        """Before a call of phi's makes its copies, or else runs its kernel."""
        self.marks += max(event.laps[1], self.marks[-2]), None  # a trace takes a call the long way
        route = event.plan.route
        self.uses_the_gpu = self.uses_the_gpu or any(each.place.device.type == "cuda" for each in route.metas)
        if copies is not None:
            work.copies = tuple((event, each.transform) for each in copies)
        else:
            written = (at for at in route.written.values() if at not in route.aliases)
            work.traffic = sum(_stored(route.metas[at]) for at in (*route.read.values(), *written))


def _stored(meta: TensorMeta) -> int:
    return distinct_elements(meta.dims, meta.strides) * meta.dtype.itemsize
