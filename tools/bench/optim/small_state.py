"""`AdamW` with small and offloaded state: its bytes, and its step against copies and other libraries."""

import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

import phi
from phi.testing.timer.timing import Work, copy_of
from tools.bench.optim.models import QWEN
from tools.bench.optim.optimizers import Maker, Params, new_grads, step_of
from tools.bench.optim.rules import FUSED, prepared, race_of_steps
from tools.bench.results import Race
from tools.bench.settings import Settings, is_installed

EIGHT_BITS: dict[str, Any] = {"moment_dtype": torch.int8}
COMPACT: dict[str, Any] = {**EIGHT_BITS, "master_weights": "compact"}
# With flashoptim's `master_weight_bits`.
_FORMS = {"8-bit moments": (EIGHT_BITS, None), "8-bit moments and the compact master": (COMPACT, 24)}
_OFFLOADED = {"8-bit moments and the compact master": COMPACT, "float32 moments and master": {"master_weights": True}}
_PARAM_AND_GRAD = 3  # a param is read and written, and its grad is read


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    return sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())


def gpu_suite(settings: Settings) -> Iterator[Race]:
    params = QWEN.within(2 * settings.elements).params(settings.device, torch.bfloat16)
    restore, sizes = new_grads(params), []
    for name, (options, master_bits) in _FORMS.items():
        makers: dict[str, Maker] = {"`AdamW` in bfloat16": step_of(phi.optim.AdamW)}
        if is_installed("flashoptim"):
            theirs = importlib.import_module("flashoptim").FlashAdamW
            makers["flashoptim"] = step_of(theirs, master_weight_bits=master_bits)
        size, makers["phi"] = _stepped(params, options)
        moved = 2 * size + _PARAM_AND_GRAD * sum(param.nbytes for param in params)
        works = {"plain copy": copy_of(moved, settings.device), **prepared(makers, params, restore)}
        works["phi's kernels alone"] = makers["phi"](params)
        yield Race(title=f"Small state: {name}, {QWEN.name}", timings=race_of_steps(settings, works), bytes_moved=moved)
        figures = {"phi": size / sum(param.numel() for param in params)}
        sizes.append(Race.of(name, "State for each parameter", figures, "bytes"))
    yield from sizes
    for name, options in _OFFLOADED.items():
        size, ours = _stepped(params, options | {"offload": True})
        makers = {"on the CPU, with copies of grads and params": _on_the_host(options), "phi": ours}
        works = {"plain copies, both ways at once": _both_ways(size), **prepared(makers, params, restore)}
        timings = race_of_steps(settings, works, fewer=10, calls=1)
        yield Race(title=f"Offloaded state: {name}, {QWEN.name}", timings=timings, bytes_moved=2 * size)


def cpu_suite(settings: Settings) -> Iterator[Race]:
    model, works = QWEN.within(8 * settings.elements), dict[str, Work]()
    contestants: Mapping[torch.dtype, Mapping[str, Maker]] = {
        torch.float32: {f"{FUSED}, float32": step_of(torch.optim.AdamW, fused=True)},
        torch.bfloat16: {f"phi, {name}": step_of(phi.optim.AdamW, **form[0]) for name, form in _FORMS.items()},
    }
    for dtype, makers in contestants.items():
        params = model.params(settings.device, dtype)
        works |= prepared(makers, params, new_grads(params))
    yield Race(title=model.name, table="`AdamW` with small state", timings=race_of_steps(settings, works), unit="ms")


def _stepped(params: Params, options: Mapping[str, Any]) -> tuple[int, Maker]:
    """The bytes of its state, and its step."""
    (optimizer := phi.optim.AdamW(params, **options)).step()
    return state_bytes(optimizer), lambda _: optimizer.step


def _on_the_host(options: Mapping[str, Any]) -> Maker:
    """The other way to offload."""

    def make(params: Params) -> Work:
        copies = [param.detach().cpu().pin_memory() for param in params]
        for copy in copies:
            copy.grad = torch.empty_like(copy, pin_memory=True)
        optimizer = phi.optim.AdamW(copies, **options)

        @torch.no_grad()
        def step() -> None:
            torch._foreach_copy_([x.grad for x in copies], [x.grad for x in params], True)  # type: ignore[misc]
            torch.cuda.synchronize()
            optimizer.step()
            torch._foreach_copy_(list(params), copies, True)

        return step

    return make


def _both_ways(size: int) -> Work:
    """So many bytes to the GPU and as many back, by its copy engines."""
    on_host = [torch.randint(256, (size // 8,), dtype=torch.uint8).pin_memory() for _ in range(2)]
    on_gpu, streams = [each.cuda() for each in on_host], [torch.cuda.Stream() for _ in range(2)]

    def work() -> None:
        for stream, target, source in zip(streams, (on_gpu[0], on_host[1]), (on_host[0], on_gpu[1]), strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(8):
                    target.copy_(source, non_blocking=True)
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)

    return work
