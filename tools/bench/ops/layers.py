"""A transformer's layers, forward and backward, against torch's own ops, `torch.compile` and Liger."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import phi
from phi import functor as fn
from phi import nn
from phi.testing.timer.timing import Work, copy_of, cpu_clock, device_clock, host_clock, race
from tools.bench.ops.strided import COMPILED, EAGER
from tools.bench.results import Fact, Race
from tools.bench.settings import Settings, is_installed

LIGER, USERS = "Liger", "a user's op"
EPS, RATE, VOCABULARY = 1e-6, 0.1, 128_256
OTHER_WIDTHS = 768, 2560, 3584, 5120, 16384
SMALL = 32, 1024
Tensor = torch.Tensor
Function = Callable[..., Any]


class Layer(NamedTuple):
    title: str
    inputs: Sequence[Tensor]  # each gets a gradient
    passes: int  # how many times the bytes of `sized` it must move
    sized: Sequence[Tensor]
    ours: Function
    theirs: Function
    liger: Function | None = None
    users: Function | None = None


def gemma_norm(x: fn.Value, weight: fn.Value) -> fn.Value:
    return x * fn.rsqrt(fn.mean(x * x) + EPS) * (1 + weight)


def _liger(name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(importlib.import_module("liger_kernel.transformers.functional"), f"liger_{name}")(*args, **kwargs)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]


class Layers:
    """Each with so many elements in a tensor of hidden states."""

    def __init__(self, elements: int, dtype: torch.dtype, device: torch.device) -> None:
        self._elements, self._device = elements, device
        self._new = partial(torch.randn, dtype=dtype, device=device, requires_grad=True)

    def _rows(self, name: str, width: int, elements: int = 0) -> tuple[str, Tensor]:
        x = self._new(max((elements or self._elements) // width, 1), width)
        return f"{name}, {len(x):,} x {width:,}", x

    def rms_norm(self, width: int) -> Layer:
        title, x = self._rows("RMS norm", width)
        ours, theirs = (lambda x, w, ops=ops: ops.rms_norm(x, (width,), w, EPS) for ops in (nn, functional))
        return Layer(title, (x, self._new(width)), 5, [x], ours, theirs, lambda x, w: _liger("rms_norm", x, w, EPS))

    def layer_norm(self, width: int) -> Layer:
        title, x = self._rows("layer norm", width)
        ours, theirs = (lambda x, w, b, ops=ops: ops.layer_norm(x, (width,), w, b, EPS) for ops in (nn, functional))
        inputs = x, self._new(width), self._new(width)
        return Layer(title, inputs, 5, [x], ours, theirs, lambda x, w, b: _liger("layer_norm", x, w, b, EPS))

    def add_rms_norm(self, width: int) -> Layer:
        def theirs(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
            return functional.rms_norm(total := x + residual, (width,), weight, EPS), total

        title, x = self._rows("`add_rms_norm`", width)
        inputs, liger = (x, self._new(x.shape), self._new(width)), partial(_liger, "fused_add_rms_norm", eps=EPS)
        return Layer(title, inputs, 8, [x], partial(nn.add_rms_norm, eps=EPS), theirs, liger)

    def dropout_add_layer_norm(self, width: int) -> Layer:
        def theirs(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
            total = functional.dropout(x, RATE) + residual
            return functional.layer_norm(total, (width,), weight, bias), total

        title, x = self._rows("`dropout_add_layer_norm`", width)
        inputs = x, self._new(x.shape), self._new(width), self._new(width)
        return Layer(title, inputs, 9, [x], partial(nn.dropout_add_layer_norm, p=RATE), theirs)

    def softmax(self, width: int) -> Layer:
        title, x = self._rows("softmax", width)
        ours, theirs = (partial(ops.softmax, dim=-1) for ops in (nn, functional))
        return Layer(title, [x], 5, [x], ours, theirs, partial(_liger, "softmax"))

    def gate(self, name: str, ours: Function, activation: Function, liger: str | None) -> Layer:
        title, gate = self._rows(name, 4096)
        inputs, peer = (gate, self._new(gate.shape)), partial(_liger, liger) if liger else None
        return Layer(title, inputs, 8, [gate], ours, lambda gate, up: activation(gate) * up, peer)

    def rope(self) -> Layer:
        tokens = max(self._elements // (8 * 32 * 128), 1)
        heads = [self._new(8, tokens, count, 128).detach().transpose(1, 2).requires_grad_() for count in (32, 8)]
        angles = self._new(1, tokens, 64).detach().repeat(1, 1, 2)
        cos, sin = angles.cos(), angles.sin()
        return Layer(
            f"RoPE, 8 x {tokens:,} tokens, 32 + 8 heads of 128",
            heads,
            4,
            heads,
            lambda q, k: nn.rope(q, k, cos, sin),
            lambda q, k: (_rotated(q, cos, sin), _rotated(k, cos, sin)),
            lambda q, k: _liger("rope", q, k, cos, sin),
        )

    def cross_entropy(self, rows: int, classes: int = VOCABULARY) -> Layer:
        title, x = self._rows("cross-entropy", classes, rows * classes)
        labels = torch.randint(classes, x.shape[:1], device=self._device)
        ours, theirs = (partial(ops.cross_entropy, target=labels) for ops in (nn, functional))
        return Layer(title, [x], 3, [x], ours, theirs, lambda x: _liger("cross_entropy", x, labels))


def _both_ways(function: Function, layer: Layer) -> Work:
    """On tensors of its own, since Liger overwrites some inputs and gradients."""
    inputs = [each.detach().clone().requires_grad_() for each in layer.inputs]
    results = function(*inputs)
    upstream = [torch.randn_like(each) for each in (results if isinstance(results, tuple) else (results,))]
    return lambda: torch.autograd.grad(function(*inputs), inputs, upstream)


def has_liger() -> bool:
    return is_installed("liger_kernel")


def gpu_layers(settings: Settings) -> Iterator[Layer]:
    layers = Layers(settings.elements // 2, torch.bfloat16, settings.device)
    yield from (layers.rms_norm(width) for width in (128, 1024))
    yield layers.rms_norm(4096)._replace(users=phi.rowwise(grad=True)(gemma_norm))
    yield from (each(4096) for each in (layers.layer_norm, layers.add_rms_norm, layers.dropout_add_layer_norm))
    yield layers.softmax(4096)
    yield layers.rope()
    yield layers.gate("SwiGLU", nn.swiglu, functional.silu, "swiglu")
    yield layers.gate("GeGLU", nn.geglu, functional.gelu, None)
    tanh = {"approximate": "tanh"}
    yield layers.gate("GeGLU with tanh", partial(nn.geglu, **tanh), partial(functional.gelu, **tanh), "geglu")  # type: ignore[arg-type]
    yield layers.cross_entropy(max(settings.elements >> 14, 1))
    yield from (each(width) for width in OTHER_WIDTHS for each in (layers.rms_norm, layers.layer_norm))


def gpu_suite(settings: Settings) -> Iterator[Race | Fact]:
    for layer in gpu_layers(settings):
        torch.compiler.reset()
        ways = {"phi": layer.ours, USERS: layer.users, EAGER: layer.theirs}
        ways |= {COMPILED: torch.compile(layer.theirs, dynamic=False), LIGER: layer.liger if has_liger() else None}
        moved = layer.passes * sum(each.nbytes for each in layer.sized)
        contestants = {"plain copy": copy_of(moved, settings.device)}
        contestants |= {name: _both_ways(way, layer) for name, way in ways.items() if way}
        timings = race(contestants, device_clock(), settings.rounds)
        yield Race(title=f"Layers: {layer.title}", timings=timings, bytes_moved=moved)

    small = Layers(SMALL[0] * SMALL[1], torch.bfloat16, settings.device).rms_norm(SMALL[1])
    ways = {EAGER: small.theirs, "phi": small.ours, LIGER: small.liger if has_liger() else None}
    contestants = {name: _both_ways(way, small) for name, way in ways.items() if way}
    title = f"Host time of a small {small.title}, forward and backward"
    yield Race(title=title, timings=race(contestants, host_clock(20), 5 * settings.rounds))
    yield _compiles(settings.device)


def _compiles(device: torch.device) -> Fact:
    weight = torch.ones(2048, dtype=torch.bfloat16, device=device, requires_grad=True)
    with phi.trace() as trace:
        for rows in (1, 2, 3, *(int(1.2**power) + 3 for power in range(10, 57))):
            nn.rms_norm(weight.detach().repeat(rows, 1).requires_grad_(), 2048, weight).sum().backward()
    counts = {op: sum(len(x.compiles) for x in trace.events if x.op == op) for op in ("rms_norm", "rms_norm_grad")}
    value = ", ".join(f"{count} for `{op}`" for op, count in counts.items())
    return Fact(name="Compiles for 50 row counts, from 1 to 27,000", value=value)


def cpu_suite(settings: Settings) -> Iterator[Race]:
    sizes = (settings.elements // 2, "Layers, forward and backward"), (settings.elements // 32, "Layers at a mid size")
    for elements, table in sizes:
        for dtype in (torch.float32, torch.bfloat16):
            layers = Layers(elements, dtype, settings.device)
            loss = layers.cross_entropy(max(elements // 32_000, 1), min(32_000, elements))
            for layer in (layers.rms_norm(1024), layers.layer_norm(1024), loss, layers.softmax(1024)):
                contestants = {EAGER: _both_ways(layer.theirs, layer), "phi": _both_ways(layer.ours, layer)}
                timings = race(contestants, cpu_clock(max(min((1 << 22) // elements, 4), 1)), settings.rounds)
                title = f"{layer.title}, {str(dtype).removeprefix('torch.')}"
                yield Race(title=title, timings=timings, table=table)
