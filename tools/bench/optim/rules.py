"""Each optimizer against torch's and a plain copy: the wall time of a step, on grads at new addresses."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

import phi
from phi import functor as fn
from phi.testing.timer.timing import PreparedWork, Work, copy_of, device_clock, race, step_clock
from tools.bench.optim.models import GPT2, QWEN, QWEN_MATRICES, Model, small_tensors
from tools.bench.optim.optimizers import Maker, Params, new_grads, step_of
from tools.bench.results import Race
from tools.bench.settings import Settings

FUSED, FOREACH, PLAIN = "torch `fused=True`", "torch `foreach=True`", "torch"
_GROUPS = 62
_ROWS, _HEIGHT, _WIDTH = 8192, 1_000_000, 128


@phi.optimizer
def QuasiHyperbolic(param: Any, grad: Any, mean: phi.FirstMoment, *, lr: float = 1e-3, beta: float = 0.999) -> Any:
    mean = beta * mean + (1 - beta) * grad
    return {"param": param - lr * fn.multiply_add(0.7, mean, 0.3 * grad), "mean": mean}


def _torchs(name: str, **options: Any) -> dict[str, Maker]:
    forms = {FUSED: {"fused": True}} if name in ("AdamW", "Adam", "SGD", "Adagrad") else {}
    forms |= {FOREACH: {"foreach": True}, PLAIN: {"foreach": False}}
    theirs = {label: step_of(getattr(torch.optim, name), **options, **form) for label, form in forms.items()}
    return theirs | {"phi": step_of(getattr(phi.optim, name), **options)}


def _foreach_lion(params: Params) -> Work:
    means: Any = [torch.zeros_like(param) for param in params]
    weights: Any = [param.detach() for param in params]

    def step() -> None:
        grads: Any = [param.grad for param in params]
        directions = torch._foreach_lerp(means, grads, 0.1)
        torch._foreach_sign_(directions)
        torch._foreach_add_(weights, directions, alpha=-1e-4)
        torch._foreach_lerp_(means, grads, 0.01)

    return step


def _foreach_quasi_hyperbolic(params: Params) -> Work:
    means: Any = [torch.zeros_like(param) for param in params]
    weights: Any = [param.detach() for param in params]

    def step() -> None:
        grads: Any = [param.grad for param in params]
        torch._foreach_lerp_(means, grads, 0.001)
        torch._foreach_add_(weights, means, alpha=-7e-4)
        torch._foreach_add_(weights, grads, alpha=-3e-4)

    return step


# How often a step reads or writes a tensor of each param's size, and the contestants.
RULES: dict[str, tuple[int, dict[str, Maker]]] = {
    "`AdamW`": (7, _torchs("AdamW")),
    "`Adam`": (7, _torchs("Adam")),
    "`RAdam`": (7, _torchs("RAdam")),
    "`SGD`": (3, _torchs("SGD")),
    "`SGD` with momentum": (5, _torchs("SGD", momentum=0.9)),
    "`Adagrad`": (5, _torchs("Adagrad")),
    "`RMSprop`": (5, _torchs("RMSprop")),
    "`Adadelta`": (7, _torchs("Adadelta")),
    "`Adamax`": (7, _torchs("Adamax")),
    "`NAdam`": (7, _torchs("NAdam")),
    "`Lion`": (5, {FOREACH: _foreach_lion, "phi": step_of(phi.optim.Lion)}),
    "a user's rule": (5, {FOREACH: _foreach_quasi_hyperbolic, "phi": step_of(QuasiHyperbolic)}),
    "`Lamb`": (11, {"phi": step_of(phi.optim.Lamb)}),
}
MUON = {PLAIN: step_of(torch.optim.Muon), "phi": step_of(phi.optim.Muon)}
SPARSE = {PLAIN: step_of(torch.optim.SparseAdam), "phi": step_of(phi.optim.SparseAdam)}


def gpu_suite(settings: Settings) -> Iterator[Race]:
    params = QWEN.within(2 * settings.elements).params(settings.device, torch.bfloat16)
    restore, size = new_grads(params), sum(param.nbytes for param in params)
    for name, (passes, makers) in RULES.items():
        # torch 2.11 has no fused Adagrad for a GPU, and its plain forms are the slowest there.
        fastest = FUSED if FUSED in makers and name != "`Adagrad`" else FOREACH
        works = prepared({label: make for label, make in makers.items() if label in (fastest, "phi")}, params, restore)
        timings = race_of_steps(settings, {"plain copy": copy_of(passes * size, settings.device), **works})
        yield Race(title=f"A step of {name} on {QWEN.name}, bfloat16", timings=timings, bytes_moved=passes * size)
    yield _groups(settings, QWEN.name, params, _GROUPS)
    few = small_tensors(1000).within(settings.elements)
    yield _groups(settings, few.name, few.params(settings.device), 1000)
    del params, restore
    yield _muon(settings, QWEN_MATRICES, torch.bfloat16)
    yield _sparse(settings)


def cpu_suite(settings: Settings) -> Iterator[Race]:
    params = GPT2.within(settings.elements).params(settings.device)
    restore = new_grads(params)
    for name, (_, makers) in RULES.items():
        timings = race_of_steps(settings, prepared(makers, params, restore))
        yield Race(title=f"A step of {name} on {GPT2.name}", timings=timings)
    del params, restore
    yield _muon(
        settings, Model("GPT-2's 48 matrices", [shape for shape in GPT2.shapes[2:] if shape[1:]]), torch.float32
    )
    yield _sparse(settings)


def prepared(makers: Mapping[str, Maker], params: Params, restore: Work) -> dict[str, Work]:
    return {label: PreparedWork(make(params), restore=restore) for label, make in makers.items()}


def race_of_steps(settings: Settings, works: Mapping[str, Work], fewer: int = 2, calls: int = 5) -> Any:
    """A copy is timed on the device, so that its rate has no host time in it."""
    on_gpu = settings.device.type == "cuda"
    for_steps = step_clock(settings.device, calls if on_gpu else 1)

    def clock(work: Work) -> float:
        return (for_steps if isinstance(work, PreparedWork) else device_clock(calls))(work)

    return race(works, clock, max(settings.rounds // (fewer if on_gpu else 2 * fewer), 2))


def _groups(settings: Settings, model: str, params: Params, count: int) -> Race:
    """Before each step every group gets a new rate, as from a scheduler."""
    replace_grads = new_grads(params)

    def contestant(kind: Callable[..., torch.optim.Optimizer], count: int) -> Work:
        bounds = [len(params) * at // count for at in range(count + 1)]
        optimizer = kind(
            [{"params": params[bounds[at] : bounds[at + 1]], "lr": 1e-3 / (1 + at)} for at in range(count)]
        )

        def restore() -> None:
            replace_grads()
            for group in optimizer.param_groups:
                group["lr"] *= 0.999

        return PreparedWork(optimizer.step, restore=restore)

    works = {
        FUSED: contestant(partial(torch.optim.AdamW, fused=True), count),
        "one group": contestant(phi.optim.AdamW, 1),
    }
    timings = race_of_steps(settings, works | {"phi": contestant(phi.optim.AdamW, count)})
    return Race(title=f"{count:,} groups, {model}", timings=timings, table="`AdamW` with a rate for each group")


def _muon(settings: Settings, model: Model, dtype: torch.dtype) -> Race:
    is_small = model.within(settings.elements) is not model
    params = (model._replace(shapes=[(8, 16)] * 3) if is_small else model).params(settings.device, dtype)
    timings = race_of_steps(settings, prepared(MUON, params, new_grads(params)), fewer=5)
    return Race(title=f"`Muon`, {model.name}", timings=timings, table="Other steps")


def _sparse(settings: Settings) -> Race:
    height = min(_HEIGHT, settings.elements // 8)
    table = torch.nn.Embedding(height, _WIDTH, sparse=True, device=settings.device)
    upstream = torch.randn(min(_ROWS, height), _WIDTH, device=settings.device)

    def restore() -> None:
        table.zero_grad()
        table(torch.randint(height, upstream.shape[:1], device=settings.device)).backward(upstream)

    restore()
    timings = race_of_steps(settings, prepared(SPARSE, [table.weight], restore), fewer=1)  # type: ignore[list-item]
    return Race(title=f"`SparseAdam`, {_ROWS:,} rows of {_HEIGHT:,} x {_WIDTH}", timings=timings, table="Other steps")
