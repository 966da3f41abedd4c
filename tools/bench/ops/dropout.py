"""dropout(gelu(x + bias)) against eager and compiled torch.

The forward copy moves as many bytes as `x`, the result and the mask. Compiled torch's forward pass alone needs no
gradient, and so stores no mask.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

import phi
from phi.testing.timer.timing import Work, copy_of, device_clock, host_clock, race
from tools.bench.cpu_races import cpu_race, thread_counts, under_each_set
from tools.bench.ops.strided import COMPILED, EAGER
from tools.bench.results import Fact, Race
from tools.bench.settings import Settings

RATE = 0.1
WIDTH = 4096
OTHER_WIDTHS = 768, 1000, 4097, 11008
SMALL = 32, 256

Chain = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def torch_chain(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.dropout(functional.gelu(x + bias), RATE)


def phi_chain(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return phi.nn.fused_dropout_act_bias(x, bias, p=RATE)


class Tensors:
    def __init__(self, elements: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        rows = max(elements // width, 1)
        new = partial(torch.randn, dtype=dtype, device=device)
        self.x, self.bias, self.dout = new(rows, width), new(width), new(rows, width)
        self.leaves = self.x.detach().requires_grad_(), self.bias.detach().requires_grad_()
        self.label = f"{rows} x {width} {str(dtype).removeprefix('torch.')}"

    def forward(self, chain: Chain) -> Work:
        return partial(chain, self.x, self.bias)

    def forward_with_mask(self) -> Work:
        return partial(phi.run, "fused_dropout_act_bias", self.x, self.bias, dropout_prob=RATE)

    def both_ways(self, chain: Chain) -> Work:
        return lambda: torch.autograd.grad(chain(*self.leaves), self.leaves, self.dout)

    def eager_and_phi(self) -> dict[str, tuple[Work, Work]]:
        return {
            "forward, storing the mask": (self.forward(torch_chain), self.forward_with_mask()),
            "forward and backward": (self.both_ways(torch_chain), self.both_ways(phi_chain)),
        }


def gpu_suite(settings: Settings) -> Iterator[Race | Fact]:
    new = partial(Tensors, settings.elements // 2, device=settings.device)
    timed = partial(race, clock=device_clock(), rounds=settings.rounds)
    dtypes = torch.bfloat16, torch.float32
    torch.compiler.reset()
    compiled = torch.compile(torch_chain, dynamic=False)
    for tensors in map(partial(new, WIDTH), dtypes):
        moved = 2 * tensors.x.nbytes + tensors.x.numel()
        contestants = {
            "plain copy": copy_of(moved, settings.device),
            "phi, storing the mask": tensors.forward_with_mask(),
            EAGER: tensors.forward(torch_chain),
            COMPILED: tensors.forward(compiled),
        }
        yield Race(title=f"Dropout, forward, {tensors.label}", timings=timed(contestants), bytes_moved=moved)

    ours = torch.compile(phi_chain, dynamic=False, fullgraph=True)
    for tensors in map(partial(new, WIDTH), dtypes):
        chains: dict[str, Chain] = {
            EAGER: torch_chain,
            COMPILED: compiled,
            "phi.nn": phi_chain,
            "phi.nn compiled": ours,
        }
        timings = timed({name: tensors.both_ways(chain) for name, chain in chains.items()})
        yield Race(title=tensors.label, timings=timings, table="Dropout, forward and backward")

    for tensors in (new(width, dtype) for dtype in dtypes for width in OTHER_WIDTHS):
        for way, works in tensors.eager_and_phi().items():
            timings = timed(dict(zip((EAGER, "phi"), works, strict=True)))
            yield Race(title=f"{tensors.label}, {way}", timings=timings, table="Dropout at other widths")

    small = Tensors(SMALL[0] * SMALL[1], SMALL[1], torch.bfloat16, settings.device)
    contestants = {EAGER: small.both_ways(torch_chain), "phi.nn": small.both_ways(phi_chain)}
    title = f"Host time of dropout, forward and backward, {small.label}"
    yield Race(title=title, timings=race(contestants, host_clock(20), settings.rounds))
    yield _saved_for_backward(new(WIDTH, torch.bfloat16))


def cpu_suite(settings: Settings) -> Iterator[Race]:
    tensors = Tensors(settings.elements // 4, WIDTH, torch.float32, settings.device)
    for way, (theirs, ours) in tensors.eager_and_phi().items():
        for threads in thread_counts():
            timings = cpu_race({EAGER: theirs, **under_each_set(ours)}, tensors.x.numel(), settings.rounds, 20)
            yield Race(title=f"{way}, {threads}", timings=timings, table=f"Dropout, {tensors.label}")


def _saved_for_backward(tensors: Tensors) -> Fact:
    def saved_by(chain: Chain) -> str:
        sizes: list[int] = []

        def note(tensor: torch.Tensor) -> torch.Tensor:
            sizes.append(tensor.nbytes)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            chain(*tensors.leaves)
        return " + ".join(f"{size:,}" for size in sizes)

    value = f"phi.nn {saved_by(phi_chain)}; {EAGER} {saved_by(torch_chain)}"
    return Fact(name=f"Bytes that dropout saves for backward, {tensors.label}", value=value)
