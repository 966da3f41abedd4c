"""What torch's profiler alone says of a step: the bytes of its copies, and where its time goes."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from phi.debug.torch_copies import TorchCopy
from phi.debug.watching.ops import Part
from phi.testing.timer.timing import Work
from tools.bench.training.measures import covered

# The profiler shows the part that these copy, and a trace the whole that they write.
_FILL_AND_COPY = {"slice_backward", "select_backward", "constant_pad_nd", "repeat"}
_KERNELS = {
    Part.COPIES: "copy_kernel|CatArray|Memcpy|nchwToNhwc|nhwcToNchw",
    Part.ATTENTION: "flash|fmha|sdpa|cudnn::fusion",
    Part.PRODUCTS: "nvjet|gemm|gemv|cutlass|cublas|splitK|xmma|convolve|grad_alg|wgrad|dgrad|nhwcAddPadding",
}
_OPS = {
    Part.COPIES: "aten::(copy_|cat|clone|_to_copy|slice_backward|constant_pad_nd)$",
    Part.ATTENTION: "aten::_scaled_dot_product",
    Part.PRODUCTS: "aten::(mm|addmm|bmm|convolution|convolution_backward)$",
}


def copied_and_reported(step: Work, records: Iterable[TorchCopy]) -> tuple[int, int]:
    """The bytes that the step's copy, cast and cat ops write; and those of them that have a record of their own."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        step()
    unclaimed = Counter(each.op if each.op in _FILL_AND_COPY else each.nbytes for each in records)
    copied = reported = 0
    for key, nbytes in _copies_in(profiler.profiler.kineto_results.experimental_event_tree()):
        unclaimed[key] -= 1
        copied, reported = copied + nbytes, reported + nbytes * (unclaimed[key] >= 0)
    return copied, reported


def _copies_in(events: Iterable[Any]) -> Iterator[tuple[str | int, int]]:
    for event in events:
        name = event.name.removeprefix("aten::")
        if name in ("copy_", "cat"):
            first = event.extra_fields.inputs[0]
            nbytes = sum(torch.Size(x.sizes).numel() * x.dtype.itemsize for x in (first if name == "cat" else [first]))
            yield nbytes, nbytes
        elif name in _FILL_AND_COPY:
            yield name, sum(nbytes for _, nbytes in _copies_in(event.children))
        else:
            yield from _copies_in(event.children)


def split_of(step: Work, device: torch.device) -> dict[Part, float]:
    """Microseconds, of one step that starts on an idle device."""
    return _on_a_gpu(step) if device.type == "cuda" else _on_a_cpu(step)


def _on_a_gpu(step: Work) -> dict[Part, float]:
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
    events = profiler.profiler.kineto_results.events()
    kernels = [(x.start_ns() / 1e3, x.end_ns() / 1e3, x.name()) for x in events if x.device_type().name == "CUDA"]
    parts = {
        part: covered(each[:2] for each in kernels if _part_of(each[2], _KERNELS) is part)
        for part in (Part.PRODUCTS, Part.ATTENTION, Part.COPIES)
    }
    busy, span = covered(each[:2] for each in kernels), max(each[1] for each in kernels) - min(kernels)[0]
    return parts | {Part.OTHER: busy - sum(parts.values()), Part.IDLE: span - busy}


def _on_a_cpu(step: Work) -> dict[Part, float]:
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        step()
    parts = dict.fromkeys((Part.PRODUCTS, Part.ATTENTION, Part.COPIES, Part.OTHER), 0.0)

    def add(event: Any, outer: Part | None) -> None:
        own = _part_of(event.name, _OPS) if event.name.startswith(("aten::", "phi::")) else None
        part = own if own is Part.COPIES or outer in (None, Part.OTHER) else outer
        if part := part or outer:
            parts[part] += (event.duration_time_ns - sum(each.duration_time_ns for each in event.children)) / 1e3
        for each in event.children:
            add(each, part)

    roots = profiler.profiler.kineto_results.experimental_event_tree()
    for root in roots:
        add(root, None)
    span = (max(each.end_time_ns for each in roots) - min(each.start_time_ns for each in roots)) / 1e3
    return parts | {Part.BETWEEN: span - sum(parts.values())}


def _part_of(name: str, patterns: dict[Part, str]) -> Part:
    return next((part for part, pattern in patterns.items() if re.search(pattern, name)), Part.OTHER)
