"""An op inside torch: under autograd, on changing sizes, and in a compiled model."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.functional import silu

import phi
from phi import functor as fn
from phi.testing.timer.timing import Clock, Work, cpu_clock, host_clock, race
from tools.bench.results import Race
from tools.bench.settings import Settings

CHAIN, SHAPES, WIDTH = 50, 5000, 8
_CALLS = 100  # in a sample
_MLPS = (8192, 4096, 14336, False), (8192, 1024, 3072, False), (8192, 1024, 3072, True), (512, 576, 1536, False)
Binary = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class BareMultiply(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(context: Any, dout: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, y = context.saved_tensors
        return dout * y, dout * x


def product(x: fn.Value, y: fn.Value) -> fn.Value:
    return x * y


def gated(gate: fn.Value, up: fn.Value) -> fn.Value:
    return gate * fn.sigmoid(gate) * up


def _clock(device: torch.device, calls: int) -> Clock:
    return host_clock(calls) if device.type == "cuda" else cpu_clock(calls)


def _chain(settings: Settings) -> Race:
    x, y = (torch.ones(1024, device=settings.device, requires_grad=True) for _ in range(2))
    dout, clock = torch.ones_like(x), _clock(settings.device, 2)

    def chain(multiply: Binary) -> object:
        value = x
        for _ in range(CHAIN):
            value = multiply(value, y)
        return torch.autograd.grad(value, (x, y), dout)

    ways: dict[str, Binary] = {
        "a bare `autograd.Function`": BareMultiply.apply,
        "torch's own op": torch.mul,
        "phi, `multiply`": partial(phi.run, "multiply"),
        "phi, a user's op called directly": phi.elementwise(grad=True)(product),
    }
    chains: dict[str, Work] = {name: partial(chain, way) for name, way in ways.items()}
    timings = race(chains, lambda work: clock(work) / CHAIN, 5 * settings.rounds)
    return Race(title=f"Host time of each op in a chain of {CHAIN}, forward and backward", timings=timings)


def _changing_sizes(settings: Settings) -> Iterator[Race]:
    """Each sample's tensors are views that are made before it starts."""
    rounds, clock = settings.rounds, _clock(settings.device, 1)
    unseen = itertools.count(SHAPES + 2)
    on_gpu = settings.device.type == "cuda"
    buffer = torch.ones(SHAPES + 2 + _CALLS * (2 * rounds + 6), WIDTH if on_gpu else 1, device=settings.device)
    row = buffer[0].clone()
    cycle = itertools.cycle(range(2, SHAPES + 2))
    for rows in itertools.islice(cycle, SHAPES):
        phi.run("add", buffer[:rows], row)

    def measure(rows: Any) -> float:
        samples = iter([[buffer[: rows()] for _ in range(_CALLS)] for _ in range(1 if on_gpu else 2)])

        def calls() -> None:
            for x in next(samples):
                phi.run("add", x, row)

        return clock(calls) / _CALLS

    for title, name, counts, typical in (
        (f"Host time of `add` on {SHAPES:,} shapes in turn", "phi, each in turn", cycle, SHAPES // 2),
        ("Host time of `add` on a new row count", "phi, not seen before", unseen, SHAPES + 1),
    ):
        contestants: dict[str, Work] = {"warm": itertools.repeat(typical).__next__, name: counts.__next__}
        yield Race(title=title, timings=race(contestants, measure, rounds))


def _mlp(settings: Settings, tokens: int, width: int, hidden: int, one_projection: bool) -> Race:
    def new(*dims: int) -> torch.Tensor:
        return torch.randn(dims, device=settings.device, dtype=torch.bfloat16).div(dims[-1] ** 0.5).requires_grad_()

    x, dout = new(tokens, width), new(tokens, width)
    weights = [new(2 * hidden, width)] if one_projection else [new(hidden, width), new(hidden, width)]
    down = new(width, hidden)

    def model(activation: Binary, x: torch.Tensor) -> torch.Tensor:
        projections = [x @ weight.T for weight in weights]
        return activation(*(projections[0].chunk(2, -1) if one_projection else projections)) @ down.T

    ours = phi.elementwise(grad=True)(gated)
    torch.compiler.reset()
    models = {
        "torch.compile": lambda x: model(lambda gate, up: silu(gate) * up, x),
        "phi, compiled": lambda x: model(ours, x),
    }
    compiled = {name: torch.compile(each, fullgraph=True, dynamic=False) for name, each in models.items()}

    def step(model: Callable[[torch.Tensor], torch.Tensor]) -> object:
        return torch.autograd.grad(model(x), (x, *weights, down), dout)

    def clock(work: Work) -> float:
        """Until the GPU is done, so the host counts where it is the limit."""

        def steps() -> None:
            for _ in range(10):
                work()
            torch.cuda.synchronize()

        return host_clock(1)(steps) / 10

    title = f"{tokens:,} tokens, {width:,} to {hidden:,}" + ", one projection" * one_projection
    rounds = settings.rounds * (2 if width > 1024 else 10)  # where the host is the limit, samples vary by a third
    timings = race({name: partial(step, each) for name, each in compiled.items()}, clock, rounds)
    return Race(title=title, timings=timings, table="A compiled MLP with a user's SwiGLU, forward and backward")


def cpu_suite(settings: Settings) -> Iterator[Race]:
    yield _chain(settings)
    yield from _changing_sizes(settings)


def gpu_suite(settings: Settings) -> Iterator[Race]:
    yield from cpu_suite(settings)
    for shape in _MLPS:
        yield _mlp(settings, *shape)
