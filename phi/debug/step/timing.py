"""Add up a step's time: by part, by line, by copy, and by the waits for the GPU."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import itemgetter

import torch

from phi.core.support.grouping import grouped
from phi.debug.step.limit import bytes_per_second
from phi.debug.step.report import Line, Step, Sync, Timing, Unseen, module_name
from phi.debug.step.steps import MOST_OPS, Steps
from phi.debug.step.untraced import Busy, HostClock, Stall, replay
from phi.debug.step.window import Window, Work
from phi.debug.tally import CopyKey, key_of
from phi.debug.text import counted
from phi.debug.watching.ops import Part
from phi.debug.watching.record import TorchCopy
from phi.debug.watching.sites import ENGINE, Site

MOST_LINES = 200
_NEGLIGIBLE = 0.001  # of a step
_SHORT_KERNEL, _FAR_FROM_THE_LIMIT = 5, 0.5  # microseconds, and a share
_COPY_KERNEL = re.compile(r"copy_kernel|CatArray|^Memcpy|nchwToNhwc|nhwcToNchw|tensorTransform")
_PARTS_BY_KERNEL = {  # for one that no op has launched
    Part.OTHER: re.compile(r"^triton_(poi|per|red)"),
    Part.ATTENTION: re.compile(r"flash|fmha|sdpa|attention|attn"),
    Part.PRODUCTS: re.compile(r"gemm|gemv|nvjet|cutlass|xmma|cublas|matmul|convolve|^triton_tem"),
}


def timing_of(steps: Steps) -> Timing:
    if (window := steps.timed) is None:
        return Timing(steps.count, None, {}, [])
    clock, (kernels, waits) = HostClock(window), window.profile.read() if window.profile else ([], [])
    if kernels:
        total, busy, stalls = replay(clock, kernels, waits, repeats=window.step is not None)
        device, rest = torch.device("cuda", torch.cuda.current_device()), Part.IDLE
    elif window.uses_the_gpu:
        why = (window.profile and window.profile.obstacle) or "torch's profiler recorded no kernel"
        return Timing(steps.count, None, {}, [Unseen(what=f"the GPU's times, since {why}", caller=None, count=1)])
    else:
        total, busy, stalls = clock.total, [Busy(work, "", time) for work, time in clock.spans() if work.part], []
        device, rest = torch.device("cpu"), Part.BETWEEN
    if not busy:
        return Timing(steps.count, None, {}, [])

    spent, hidden = _by_work(busy)
    parts = dict.fromkeys((Part.PRODUCTS, Part.ATTENTION, Part.OTHER, Part.COPIES), 0.0)
    for work, time in (*spent.items(), *hidden.items()):
        parts[work.part or Part.OTHER] += time
    parts[rest] = max(total / 1e3 - sum(parts.values()), 0)
    whole = sum(parts.values())
    bound = {work: time for work, time in spent.items() if work.part in (Part.OTHER, Part.COPIES)}
    fused = {work.site for work in bound if work.site.updates and work.name.startswith("_fused_")}
    for work in bound:  # such an optimizer makes one pass already
        work.site = work.site._replace(remedy="") if work.site in fused else work.site
    remedies = _summed((_remedy(work), time) for work, time in bound.items() if _remedy(work))
    heavy = {work.site.line for work in spent if work not in bound}
    limit = bytes_per_second(device) if any(work.traffic for work in bound) else None
    step = Step(
        covers=_covers(window, steps.count),
        device=torch.cuda.get_device_name(device) if kernels else "the CPU",
        microseconds=whole,
        parts={str(part): time for part, time in parts.items()},
        syncs=sorted(_syncs(stalls), key=lambda each: -each.idle - each.waited / 1e6),
        remedies={remedy: time for remedy, time in remedies.items() if time > whole * _NEGLIGIBLE},
        lines=sorted(_lines(bound, whole, limit, heavy), key=lambda each: -each.microseconds)[:MOST_LINES],
        memory_limit=limit,
    )
    unseen = [each for each in _within_kernels(hidden) if (each.microseconds or 0) > whole * _NEGLIGIBLE]
    return Timing(steps.count, step, _copies(clock, spent), unseen)


def _covers(window: Window, steps: int) -> str:
    what = f"step {window.step} of {steps:,}" if window.step else "the traced block"
    if not window.step and window.backward_passes > 1:
        what += f", with {counted(window.backward_passes, 'backward pass', 'backward passes')}"
    what += ", which includes compiling" * window.has_compiled
    return f"about the first {MOST_OPS:,} ops of {what}" if window.is_cut_short else what


def _summed(times: Iterable[tuple[str, float]]) -> dict[str, float]:
    """The longest first."""
    sums = {name: sum(time for _, time in alike) for name, alike in grouped(times, itemgetter(0)).items()}
    return dict(sorted(sums.items(), key=lambda item: -item[1]))


def _by_work(busy: Iterable[Busy]) -> tuple[dict[Work, float], dict[Work, float]]:
    """The microseconds of each; and apart from those, of the kernels that copy where no op was seen to."""
    spent, hidden = defaultdict[Work, float](float), defaultdict[Work, float](float)
    for work, kernel, nanoseconds in busy:
        work, table = work or Work(ENGINE), spent
        if work.part is not Part.COPIES and _COPY_KERNEL.search(kernel):
            work, table = Work(work.site, work.name, Part.COPIES), hidden
        elif work.part is None:
            part = next((part for part, pattern in _PARTS_BY_KERNEL.items() if pattern.search(kernel)), Part.OTHER)
            site = Site(work.site.line, work.site.function, work.site.module, work.site.like)
            work = Work(site, re.sub(r"^void |[<(].*", "", kernel.replace("(anonymous namespace)::", "")), part)
        table[work] += nanoseconds / 1e3
    return spent, hidden


def _remedy(work: Work) -> str:
    if work.copies and isinstance(copy := work.copies[0], TorchCopy):
        return copy.remedy
    return "" if work.name.startswith("phi::") else work.site.remedy


def _lines(spent: dict[Work, float], whole: float, limit: float | None, heavy: set[str]) -> Iterator[Line]:
    """The `heavy` lines have a product or attention too, and so cannot be one function of phi's."""
    for (line, like), works in grouped(spent, lambda work: (work.site.line, work.site.like)).items():
        time, ops = sum(spent[work] for work in works), _summed((work.name, spent[work]) for work in works)
        known = [work for work in works if work.traffic]
        traffic, its_time = sum(work.traffic for work in known), sum(spent[work] for work in known)
        of_limit = traffic / its_time * 1e6 / limit if limit and its_time > time / 2 else None
        costliest = max(works, key=spent.__getitem__)
        passes = sum(each > time / 10 for each in ops.values()) * (line not in heavy)
        yield Line(
            caller=line,
            module=module_name(like, {work.site.module for work in works}),
            function=costliest.site.function,
            ops=list(ops),
            count=len(works),
            microseconds=time,
            share=time / whole,
            share_of_limit=of_limit,
            advice=_remedy(costliest) or _advice(costliest, passes, its_time / max(len(known), 1), of_limit),
        )


def _advice(costliest: Work, passes: int, typical_time: float, of_limit: float | None) -> str:
    if costliest.copies and isinstance(copy := costliest.copies[0], TorchCopy):
        return copy.advice
    if of_limit is None:
        return ""
    if typical_time * of_limit < _SHORT_KERNEL and of_limit < _FAR_FROM_THE_LIMIT:
        return "its tensors are too small to reach the limit"
    if costliest.name.startswith("phi::") or costliest.site.updates or not passes:
        return ""
    if passes > 2:
        return "write it as one @phi.elementwise or @phi.rowwise function, which passes over memory once each way"
    if of_limit < _FAR_FROM_THE_LIMIT:
        return "look for a strided, broadcast or mixed operand; or write it with @phi.elementwise or @phi.rowwise"
    return "join it with its neighbours in one @phi.elementwise or @phi.rowwise function, so that less is moved"


def _syncs(stalls: list[Stall]) -> Iterator[Sync]:
    placed = [each._replace(work=each.work or Work(ENGINE)) for each in stalls]
    by_line = grouped(placed, lambda each: each.work and (each.work.site.line, each.work.site.like, each.work.name))
    for alike in by_line.values():
        works = list({each.work: None for each in alike if each.work})
        site, name = works[0].site, works[0].name
        yield Sync(
            caller=site.line,
            module=module_name(site.like, {work.site.module for work in works}),
            op="item" if name == "_local_scalar_dense" else name or "a wait after this line",
            count=len(works),
            waited=sum(each.waited for each in alike) / 1e3,
            idle=sum(each.idle for each in alike) / 1e3,
        )


def _copies(clock: HostClock, spent: dict[Work, float]) -> dict[CopyKey, tuple[float, int]]:
    """Those that one kernel makes share its time by their bytes."""
    rows: dict[CopyKey, tuple[float, int]] = {}
    for work in {work: None for work, _ in clock.spans() if work.copies}:
        sizes = [(each if isinstance(each, TorchCopy) else each[1]).nbytes for each in work.copies]
        for key, nbytes in zip(map(key_of, work.copies), sizes, strict=True):
            time, earlier = rows.get(key, (0, 0))
            rows[key] = time + spent.get(work, 0) * nbytes / (sum(sizes) or 1), earlier + nbytes
    return rows


def _within_kernels(hidden: dict[Work, float]) -> Iterator[Unseen]:
    for name, works in grouped(hidden, lambda work: work.name.removesuffix("_backward")).items():
        is_convolution = "convolution" in name
        yield Unseen(
            what=f"the bytes of the kernels that copy {f'within {name}' if name else 'outside any op'}",
            caller=max(works, key=hidden.__getitem__).site.line,
            count=len(works),
            microseconds=sum(hidden[work] for work in works),
            advice="give the model and its images memory_format=torch.channels_last" if is_convolution else None,
        )
