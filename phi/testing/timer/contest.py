"""One race on one call: the op's kernels, a plain copy, and torch's peers."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count

import torch

from phi.core.errors import NotFoundError
from phi.core.meta import TensorMeta
from phi.core.place import Backend
from phi.registry.define.kernel import Kernel
from phi.testing.calls.pinned import Pinned
from phi.testing.calls.targets import kernels_named_by, places_for
from phi.testing.checker.references import FunctionReference, NoAnswer, first_line
from phi.testing.timer.backward import Backward
from phi.testing.timer.bench_data import Copies
from phi.testing.timer.bench_report import Benchmark, KernelTiming, by_reason
from phi.testing.timer.compiled import compiled, in_torch_ops
from phi.testing.timer.timing import Clock, Work, copy_of, cpu_clock, device_clock, race
from phi.testing.timer.traffic import bytes_moved

COPY = "plain copy"
_SAMPLE_SECONDS, _MOST_CALLS = 2e-3, 20

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Contest:
    asked: Kernel | None
    pinned: dict[Kernel, Pinned]
    data: Copies
    backward: Backward | None
    reference: FunctionReference | None
    compiles: bool

    def run(self, rounds: int, progress: Progress | None) -> Benchmark:
        self.data.restore()
        works, problems = self._kernels()
        first = self._first_of(works, problems)
        plan, names = first.plan, [kernel.name for kernel in works]
        assert plan.place is not None
        device, moved, gradient = plan.place.device, bytes_moved(plan, first.call.op.meta_only), None
        if self.backward is not None:
            assert plan.kernel is not None
            gradient = self.backward.plan_in(works[plan.kernel])
            moved += self.backward.bytes_moved(first, gradient)
        labels = {
            each: f"{each.name} ({each.layout}, {each.priority:g})" if names.count(each.name) > 1 else each.name
            for each in works
        }
        backends = (plan.key.backend, Backend.ALL_BACKEND)
        not_timed = {kernel.name: why for kernel, why in problems.items() if kernel.backend in backends}
        not_timed |= {kernel.name: "there is no GPU here" for kernel in self.pinned if not places_for(kernel)}

        contestants = {COPY: copy_of(moved, device)} | {labels[kernel]: work for kernel, work in works.items()}
        subject = self.reference.name if self.reference else f"{first.form.name} in torch ops"
        eager_label, compiled_label, not_compiled = f"{subject}()", f"torch.compile({subject})", None
        if self.reference and (why := self._enter_peer(contestants, eager_label, partial(self._peer_call, first))):
            not_timed[eager_label] = why
        elif self.compiles:
            not_compiled = self._enter_peer(contestants, compiled_label, lambda: compiled(self._peer_call(first)))

        clock = self._clock(device, rounds * len(contestants), progress)
        timings = {timing.name: timing for timing in race(contestants, clock, rounds)}
        rows = [
            KernelTiming(
                **timings[label].model_dump(),
                share_of_copy=timings[COPY].median / timings[label].median,
                copied_bytes=sum(copy.nbytes for copy in self.pinned[kernel].plan.transforms),
            )
            for kernel, label in labels.items()
        ]
        return Benchmark(
            op=first.form.name,
            kernel=labels.get(plan.kernel) if self.asked and plan.kernel else None,
            key=str(plan.key),
            inputs={name: _brief(meta) for name, meta in plan.inputs.items()},
            bytes_moved=moved,
            copy_limit=timings[COPY],
            timings=sorted(rows, key=lambda each: each.median),
            not_timed=not_timed,
            reference=timings.get(eager_label),
            emulated=plan.key.backend is Backend.GPU and device.type == "cpu",
            compiled=timings.get(compiled_label),
            not_compiled=not_compiled,
            gradients=self.backward.inputs if self.backward else [],
            gradient_kernel=gradient.kernel.name if gradient and gradient.kernel else None,
        )

    def _kernels(self) -> tuple[dict[Kernel, Work], dict[Kernel, str]]:
        """The work of each one that takes the call, and why each other does not."""
        tried = {
            kernel: each.objection
            or _tried(partial(self.backward.after_kernel, kernel) if self.backward else each.whole_call)
            for kernel, each in self.pinned.items()
        }
        works = {kernel: work for kernel, work in tried.items() if not isinstance(work, str)}
        return works, {kernel: why for kernel, why in tried.items() if isinstance(why, str)}

    def _first_of(self, works: dict[Kernel, Work], problems: dict[Kernel, str]) -> Pinned:
        """Of those that were asked about."""
        mine = [each for each in (kernels_named_by(self.asked) if self.asked else self.pinned) if each in self.pinned]
        if works.keys().isdisjoint(mine):
            reasons = "".join(f"\n  {line}" for line in by_reason({each.name: problems[each] for each in mine}))
            subject = "the kernel does not take" if self.asked else "no kernel takes"
            raise NotFoundError(f"bench: {subject} the call:{reasons}")
        return self.pinned[next(kernel for kernel in mine if kernel in works)]

    def _peer_call(self, first: Pinned) -> Work:
        arguments = (self.backward or self.data).arguments
        return self.reference.bound_to(arguments) if self.reference else in_torch_ops(first.form.name, arguments)

    def _enter_peer(self, contestants: dict[str, Work], label: str, forward: Callable[[], Work]) -> str | None:
        """Why it cannot take part, if so."""
        work = _tried(lambda: self.backward.after(forward()) if self.backward else forward())
        if isinstance(work, str):
            return work
        contestants[label] = work
        return None

    def _clock(self, device: torch.device, samples: int, progress: Progress | None) -> Clock:
        taken = count(1)

        def clock(work: Work) -> float:
            self.data.restore()  # so that an in-place op does not drift into infinities or denormals
            if progress is not None:
                progress(next(taken), samples)
            if device.type == "cuda":
                with torch.cuda.device(device):
                    return device_clock()(work)
            start = time.perf_counter()
            work()
            return cpu_clock(min(math.ceil(_SAMPLE_SECONDS / (time.perf_counter() - start)), _MOST_CALLS))(work)

        return clock


def _tried(prepare: Callable[[], Work]) -> Work | str:
    """The work, once it has run; or why it cannot."""
    try:
        (work := prepare())()
    except NoAnswer as reason:
        return str(reason)
    except Exception as error:
        return f"it raised {first_line(error)}"
    return work


def _brief(meta: TensorMeta | list[TensorMeta]) -> str:
    if isinstance(meta, list):
        return f"[{len(meta)} tensors]"
    return f"{meta.dims}" + f" with strides {meta.strides}" * (not meta.is_contiguous)
