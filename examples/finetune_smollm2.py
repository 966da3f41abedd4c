"""Fine-tune SmolLM2-135M as it is and with `phi.patch`, and plot the loss, the time of a step, and its memory.

All runs have the same weights and batches. On a GPU they are in bfloat16, and a third has its whole step in one CUDA
graph. If SmolLM2 cannot be downloaded, they start from random weights. It needs phi's `integration` extra.
"""

import argparse
import copy
import itertools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from finetuning import clock, run_command, set_up
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from rich.progress import track
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import phi

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
_SIZES: dict[str, Any] = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49_152}
_HEADS: dict[str, Any] = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
RATE, MAX_NORM = 1e-4, 1.0
EAGER_STEPS = 3  # they compile phi's kernels and make the optimizer's state, so they come before a capture


class Run:
    """A copy of the model as it is, with torch's fused AdamW."""

    name = "eager"

    def __init__(self, initial: Any, device: torch.device) -> None:
        self.model = copy.deepcopy(initial).to(device, torch.bfloat16 if device.type == "cuda" else None).train()
        self.optimizer = self.prepare()
        self.losses: list[float] = []
        self.milliseconds: list[float] = []
        self.peak_gib = 0.0

    def prepare(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.model.parameters(), lr=RATE, fused=True)

    def clip(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = self.model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        self.clip()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def train_on(self, tokens: torch.Tensor) -> None:
        """The second step is watched for its memory."""

        def step() -> None:
            self.losses.append(self.step(tokens).item())

        start = clock(tokens.device)
        if len(self.losses) == 1:
            state = [each for of_param in self.optimizer.state.values() for each in of_param.values()]
            held = sum(each.nbytes for each in (*self.model.parameters(), *state))
            self.peak_gib = (held + extra_bytes(step, tokens.device)) / 2**30
        else:
            step()
        self.milliseconds.append(1000 * (clock(tokens.device) - start))


class Patched(Run):
    name = "phi"

    def prepare(self) -> torch.optim.Optimizer:
        print(phi.patch(self.model))
        return phi.optim.AdamW(self.model.parameters(), lr=RATE, max_grad_norm=MAX_NORM)

    def clip(self) -> None:
        """The optimizer does."""


class Captured(Patched):
    """Forward, backward, clipping and AdamW as one launch. Each batch is copied to where the graph reads its tokens."""

    name = "phi in a CUDA graph"

    def prepare(self) -> torch.optim.Optimizer:
        phi.patch(self.model)
        # During a capture transformers builds a mask for "sdpa", which slows attention. For another name it builds
        # none, which is right for batches without padding.
        transformers.AttentionInterface.register("causal_sdpa", sdpa_attention_forward)
        self.model.set_attn_implementation("causal_sdpa")
        self.graph = torch.cuda.CUDAGraph()
        return phi.optim.AdamW(self.model.parameters(), lr=RATE, max_grad_norm=MAX_NORM, capturable=True)

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        if len(self.losses) < EAGER_STEPS:
            return super().step(tokens)
        if len(self.losses) == EAGER_STEPS:
            self.tokens = tokens.clone()
            with torch.cuda.graph(self.graph):
                self.loss = super().step(self.tokens)
        self.tokens.copy_(tokens)
        self.graph.replay()
        return self.loss


def extra_bytes(work: Callable[[], None], device: torch.device) -> int:
    """The most that torch holds during the work, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        work()
    events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in events)))


def plot(runs: list[Run], title: str, path: Path) -> None:
    figure = Figure(figsize=(14, 4.5), layout="constrained")
    figure.suptitle(title)
    losses, times, memory = figure.subplots(1, 3)
    for run, style in zip(runs, ("-", "--", ":"), strict=False):  # dashed, since the losses coincide
        steps = range(1, len(run.losses) + 1)
        losses.plot(steps, run.losses, style, label=run.name)
        times.plot(steps[EAGER_STEPS + 1 :], run.milliseconds[EAGER_STEPS + 1 :], style, marker=".", label=run.name)
        memory.bar_label(memory.bar(run.name, run.peak_gib), fmt="%.2f")
    losses.set(title="Training loss", xlabel="step", ylabel="cross-entropy")
    times.set(title="Time of a whole step, once warm", xlabel="step", ylabel="ms", ylim=(0, None))
    memory.set(title="Peak memory of a step", ylabel="GiB")
    for axes in (losses, times):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    figure.savefig(path, dpi=120, metadata={"Title": title})


def compare(arguments: argparse.Namespace) -> None:
    model, batches, title = set_up(arguments, SMOLLM2, transformers.LlamaConfig(**_SIZES, **_HEADS))
    runs = [kind(model, batches.device) for kind in (Run, Patched, *[Captured] * batches.is_cuda)]
    with torch.cuda.device(batches.device if batches.is_cuda else -1):
        for tokens in track(batches, "Training", auto_refresh=False):  # no thread to disturb the clock
            for run in runs:  # in turns, so that other work on the machine slows all alike
                run.train_on(tokens)
    for run in runs:
        print(f"{run.name}: loss {run.losses[0]:.4f} at the start, {run.losses[-1]:.4f} at the end; ", end="")
        print(f"median step {statistics.median(run.milliseconds):.1f} ms; peak {run.peak_gib:.2f} GiB")
    plot(runs, title, arguments.output)
    print(f"Plot: {arguments.output}")


def main() -> None:
    run_command(compare, __doc__, SMOLLM2, Path("build/finetune_smollm2.png"), contexts=(256, 1024))


if __name__ == "__main__":
    main()
