"""Train one language model with and without phi, and compare the time of a step, its peak memory and the losses.

The model is built as transformers builds Qwen3, with random weights. The text is Python's own language reference.
"""

import argparse
import copy
import gc
import itertools
import os
import re
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from torch import Tensor, nn
from torch.nn import functional

import phi

RATE, MAX_NORM = 1e-4, 1.0


class Run:
    """A copy of the model in eager torch, with `clip_grad_norm_` and torch's fused AdamW."""

    name = "torch"
    warm_up = 2  # steps that are not timed. The first compiles the kernels, and makes the optimizer's state
    report: object = None

    def __init__(self, initial: Any, device: torch.device) -> None:
        self.model = copy.deepcopy(initial).to(device, torch.bfloat16 if device.type == "cuda" else None).train()
        self.optimizer = self.prepare()
        self.losses: list[float] = []
        self.milliseconds: list[float] = []

    def prepare(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.model.parameters(), lr=RATE, fused=True)

    def clip(self) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)

    def step(self, tokens: Tensor) -> Tensor:
        loss: Tensor = self.model(input_ids=tokens, labels=tokens)["loss"]
        loss.backward()
        self.clip()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def train_on(self, tokens: Tensor) -> None:
        start = time.perf_counter()
        self.losses.append(self.step(tokens).item())  # which waits for the GPU
        self.milliseconds.append(1000 * (time.perf_counter() - start))

    @property
    def median_milliseconds(self) -> float:
        return statistics.median(self.milliseconds[self.warm_up :])


class Patched(Run):
    """The same with phi's two lines."""

    name = "phi"

    def prepare(self) -> torch.optim.Optimizer:
        self.report = phi.patch(self.model)
        return phi.optim.AdamW(self.model.parameters(), lr=RATE, max_grad_norm=MAX_NORM)

    def clip(self) -> None:
        """The optimizer does."""


def train(kinds: list[type[Run]], initial: nn.Module, batches: Tensor) -> list[Run]:
    """The runs take turns, so that other work on the machine slows all alike."""
    runs = [kind(initial, batches.device) for kind in kinds]
    title = f"Training with {' and '.join(run.name for run in runs)}"
    for tokens in track(batches, title, auto_refresh=False):  # no thread to disturb the clock
        seed = int(tokens.sum())
        for run in runs:
            torch.manual_seed(seed)  # for a model with dropout
            run.train_on(tokens)
    for run in runs:
        del run.model, run.optimizer
    return runs


def peak_bytes(kind: type[Run], initial: nn.Module, batches: Tensor) -> int:
    """The most that a new run takes from torch's allocator in its first steps, with its weights and its state."""

    def work() -> None:
        run = kind(initial, batches.device)
        for tokens in batches[: kind.warm_up]:
            run.train_on(tokens)

    return extra_bytes(work, batches.device)


def extra_bytes(work: Callable[[], None], device: torch.device) -> int:
    """The most that the work takes from torch's allocator, beyond what is there before it."""
    gc.collect()  # or what earlier work has left would be freed during this one
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs that it starts and stops
    gc.disable()  # the profiler warns if it sees the end of a tensor from another thread, where `patch` tries layers
    try:
        with torch.autograd.profiler.profile(profile_memory=True) as profiler:
            work()
    finally:
        gc.enable()
    events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in events)))


class Sizes(NamedTuple):
    vocabulary: int
    width: int
    layers: int
    heads: int  # of the queries. The keys and the values have half as many
    head_width: int
    batch: int
    context: int
    steps: int


# On a GPU these are Qwen3-0.6B's, with 12 of its 28 layers, so that eager torch fits in 16 GiB.
SIZES = {"cuda": Sizes(151_936, 1024, 12, 16, 128, 2, 2048, 30), "cpu": Sizes(16_384, 128, 2, 4, 64, 4, 256, 10)}


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]

    return rotated(q), rotated(k)


class Attention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head_width, inner = sizes.head_width, sizes.heads * sizes.head_width
        self.q, self.k, self.v = (nn.Linear(sizes.width, each, bias=False) for each in (inner, inner // 2, inner // 2))
        self.q_norm, self.k_norm = RMSNorm(sizes.head_width), RMSNorm(sizes.head_width)
        self.out = nn.Linear(inner, sizes.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        dims = (*x.shape[:-1], -1, self.head_width)
        q = self.q_norm(self.q(x).view(dims)).transpose(1, 2)
        k = self.k_norm(self.k(x).view(dims)).transpose(1, 2)
        v = self.v(x).view(dims).transpose(1, 2)
        q, k = rotate(q, k, cos, sin)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, 3 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor) -> Any:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(sizes.width), Attention(sizes)
        self.mlp_norm, self.mlp = RMSNorm(sizes.width), MLP(sizes.width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.mlp(self.mlp_norm(x))


class Model(nn.Module):
    """Plain torch: nothing in it knows of phi."""

    cos: Tensor
    sin: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        self.blocks = nn.ModuleList(Block(sizes) for _ in range(sizes.layers))
        self.norm, self.head = RMSNorm(sizes.width), nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        self.head.weight = nn.init.normal_(self.embedding.weight, std=0.02)
        speeds = 1e6 ** -(torch.arange(0, sizes.head_width, 2) / sizes.head_width)
        angles = torch.outer(torch.arange(sizes.context), speeds).repeat(1, 1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def get_output_embeddings(self) -> nn.Linear:
        """As in transformers. `phi.patch` finds the head by it."""
        return self.head

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        following = functional.pad(labels[:, 1:], (0, 1), value=-100)
        return {"loss": functional.cross_entropy(self.head(self.norm(x)).float().flatten(0, 1), following.flatten())}


def draw_batches(tokens: list[int], steps: int, batch: int, context: int) -> Tensor:
    windows = torch.tensor(tokens).unfold(0, context, 1)
    return windows[torch.randint(len(windows), (steps, batch), generator=torch.Generator().manual_seed(0))]


def show(plain: Run, patched: Run, peaks: list[int]) -> None:
    print(patched.report)
    table = Table("", *(Column(name, justify="right") for name in (plain.name, patched.name, "phi / torch")))

    def add(title: str, form: str, theirs: float, ours: float, digits: int = 2) -> None:
        table.add_row(title, form.format(theirs), form.format(ours), f"{ours / theirs:.{digits}f}")

    add("time of a step", "{:.1f} ms", plain.median_milliseconds, patched.median_milliseconds)
    add("peak memory", "{:.0f} MiB", peaks[0] / 2**20, peaks[1] / 2**20)
    add("first loss", "{:.4f}", plain.losses[0], patched.losses[0], 4)
    add("last loss", "{:.4f}", plain.losses[-1], patched.losses[-1], 4)
    Console().print(table)
    gaps = torch.tensor(patched.losses, dtype=torch.float64) / torch.tensor(plain.losses, dtype=torch.float64) - 1
    print(f"Largest relative difference between the losses, at any step: {gaps.abs().max():.1e}")
    print(f"The time is the median of {len(plain.losses) - Run.warm_up} steps, after {Run.warm_up} to warm up.")
    print(f"phi's first step, which compiles its kernels, took {patched.milliseconds[0] / 1000:.1f} s.")


def compare(sizes: Sizes, device: torch.device) -> None:
    torch.manual_seed(0)
    model, ids = Model(sizes), dict[str, int]()
    words = re.findall(r"\w+|\S", "".join(topics.values()))
    tokens = [ids.setdefault(word, len(ids)) % sizes.vocabulary for word in words]
    batches = draw_batches(tokens, sizes.steps, sizes.batch, sizes.context).to(device)

    where = f"bfloat16 on {torch.cuda.get_device_name(device)}" if batches.is_cuda else "float32 on the CPU"
    print(f"{sum(each.numel() for each in model.parameters()):,} weights in {where}")
    print(f"{sizes.layers} layers of width {sizes.width}, a vocabulary of {sizes.vocabulary:,}, ", end="")
    print(f"and {sizes.batch} x {sizes.context} tokens in each step")
    if batches.is_cuda:  # which may have no room for both
        plain, patched = *train([Run], model, batches), *train([Patched], model, batches)
    else:
        plain, patched = train([Run, Patched], model, batches)
    show(plain, patched, [peak_bytes(kind, model, batches) for kind in (Run, Patched)])


def add_device_option(parser: argparse.ArgumentParser) -> None:
    def device_named(name: str) -> torch.device:
        try:
            device = phi.Place(name).device
        except phi.InvalidArgumentError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        if device.type == "cuda":
            if device.index >= torch.cuda.device_count():
                raise argparse.ArgumentTypeError(f"this machine has no {device}")
            torch.cuda.set_device(device)
        return device

    default = "gpu" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=device_named, default=default, help="cpu, gpu or gpu:N")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_device_option(parser)
    for name in ("vocabulary", "layers", "batch", "context", "steps"):
        defaults = (getattr(SIZES[kind], name) for kind in ("cuda", "cpu"))
        parser.add_argument(f"--{name}", type=int, help="default: {}, or {} on a CPU".format(*defaults))
    options = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    device = options.pop("device")
    sizes = SIZES[device.type]._replace(**options)
    if min(sizes) < 1 or sizes.vocabulary < 2 or not 2 <= sizes.context <= 32_768 or sizes.steps <= Run.warm_up:
        parser.error(f"it needs a layer, a batch, 2 words, a --context of 2 to 32768, and over {Run.warm_up} --steps")
    try:
        compare(sizes, device)
    except torch.OutOfMemoryError:
        parser.exit(1, f"{device} has too little free memory. Try a smaller --batch, --context or --layers.\n")


if __name__ == "__main__":
    main()
