"""`phi.optim` against `torch.optim`: the wall time of a step, on grads that are new tensors at new addresses."""

import gc
import random
from collections.abc import Callable, Iterator, Mapping

import torch

import phi
from phi.testing.timer.timing import PreparedWork, Work, copy_of, device_clock, race, step_clock
from tools.bench.optim.models import ADAPTERS, GPT2, RESNET, RESNET_NHWC, Model, small_tensors
from tools.bench.results import Fact, Race
from tools.bench.settings import Settings

MAX_NORM = 1.0
UNRECTIFIED_STEPS = 5
GROUP_SIZE = 6
Params = list[torch.nn.Parameter]
Maker = Callable[[Params], Work]


def step_of(optimizer: Callable[..., torch.optim.Optimizer], **options: object) -> Maker:
    return lambda params: optimizer(params, **options).step


def _clipped_fused(params: Params) -> Work:
    step = torch.optim.AdamW(params, fused=True).step
    return lambda: (torch.nn.utils.clip_grad_norm_(params, MAX_NORM), step())


ADAMW = {
    "torch `fused=True`": step_of(torch.optim.AdamW, fused=True),
    "torch's default": step_of(torch.optim.AdamW),
    "phi": step_of(phi.optim.AdamW),
}


def _by_layer(optimizer: Callable[..., torch.optim.Optimizer], **options: object) -> Maker:
    def make(params: Params) -> Work:
        starts = range(0, len(params), GROUP_SIZE)
        return optimizer(
            [{"params": params[at : at + GROUP_SIZE], "lr": 1e-3 / (1 + at)} for at in starts], **options
        ).step

    return make


GROUPED = {"torch `fused=True`": _by_layer(torch.optim.AdamW, fused=True), "phi": _by_layer(phi.optim.AdamW)}
CLIPPED = {"torch `clip_grad_norm_` + fused": _clipped_fused, "phi": step_of(phi.optim.AdamW, max_grad_norm=MAX_NORM)}
RADAM = {"torch `foreach=True`": step_of(torch.optim.RAdam, foreach=True), "phi": step_of(phi.optim.RAdam)}
TABLES = {"A step of `AdamW`": ADAMW, "A step of `AdamW` with clipping": CLIPPED, "A step of `RAdam`": RADAM}
# The dtype, the bytes that an element moves, and the options.
PRECISIONS: dict[str, tuple[torch.dtype, int, dict[str, object]]] = {
    "float32": (torch.float32, 28, {}),
    "float32 with clipping": (torch.float32, 32, {"max_grad_norm": MAX_NORM}),
    "bfloat16 with master weights": (torch.bfloat16, 30, {"master_weights": True}),
    "bfloat16 with stochastic rounding": (torch.bfloat16, 14, {"stochastic_rounding": True}),
}


def gpu_suite(settings: Settings) -> Iterator[Race | Fact]:
    for table, contestants in TABLES.items():
        for model in (GPT2, RESNET, RESNET_NHWC, ADAPTERS):
            yield _wall_time(settings, table, model, contestants)
    for model in (GPT2, RESNET):
        yield _wall_time(settings, f"A step of `AdamW` with a group for each {GROUP_SIZE} tensors", model, GROUPED)
    few, many = (_wall_time(settings, "A step of many tensors", small_tensors(n), ADAMW) for n in (1000, 10_000))
    yield from (few, many)
    yield _wall_time(settings, "A step that lacks another tenth of the grads each time", ADAPTERS, ADAMW, missing=0.1)
    for precision in PRECISIONS:
        yield _bandwidth(settings, precision)
    growth = many.timings[-1].median / few.timings[-1].median
    yield Fact(name="`AdamW`'s time on 10,000 tensors, against 1,000", value=f"{growth:.1f}x")
    for model in (GPT2, ADAPTERS):
        yield _extra_memory(settings, model)


def cpu_suite(settings: Settings) -> Iterator[Race]:
    for table, contestants in TABLES.items():
        for model in (GPT2, RESNET):
            yield _wall_time(settings, table, model, contestants)


def new_grads(params: Params, missing: float = 0) -> Work:
    """The last ones are still alive when the next are made, so no address is the same as a step ago."""
    values = [torch.randn_like(param) for param in params]

    def replace() -> None:
        for param, grad in zip(params, [value.clone() for value in values], strict=True):
            param.grad = None if missing and random.random() < missing else grad

    for param, value in zip(params, values, strict=True):
        param.grad = value
    return replace


def _wall_time(settings: Settings, table: str, model: Model, makers: Mapping[str, Maker], missing: float = 0) -> Race:
    device, on_gpu = settings.device, settings.device.type == "cuda"
    params = model.within(settings.elements).params(device)
    restore = new_grads(params, missing)
    contestants = {name: PreparedWork(make(params), restore=restore) for name, make in makers.items()}
    for work in contestants.values():
        for _ in range(UNRECTIFIED_STEPS if makers is RADAM else 0):
            work()
    few = len(params) > 1000 or not on_gpu
    timings = race(contestants, step_clock(device, 1 if few else 5), max(settings.rounds // (3 if few else 1), 2))
    return Race(title=model.name, timings=timings, table=table)


def _bandwidth(settings: Settings, precision: str) -> Race:
    dtype, element_bytes, options = PRECISIONS[precision]
    model = GPT2.within(settings.elements)
    params, moved = model.params(settings.device, dtype), model.numel * element_bytes
    new_grads(params)
    contestants = {"plain copy": copy_of(moved, settings.device), "phi": step_of(phi.optim.AdamW, **options)(params)}
    timings = race(contestants, device_clock(), settings.rounds)
    return Race(title=f"GPU time of `AdamW` on GPT-2, {precision}", timings=timings, bytes_moved=moved)


def _extra_memory(settings: Settings, model: Model) -> Fact:
    params = model.within(settings.elements).params(settings.device)
    new_grads(params)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]  # the allocator's rounding is not phi's
    optimizer = phi.optim.AdamW(params, max_grad_norm=MAX_NORM)
    for _ in range(3):
        optimizer.step()
    state = 2 * sum(param.nbytes for param in params)
    extra = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - state
    name = f"Peak GPU memory of `AdamW` with clipping beyond its moments, {model.name}"
    return Fact(name=name, value=f"{extra:,} bytes ({extra / state:.2%})")
