"""Fine-tune distilgpt2 with `phi.optim.AdamW` and with torch's fused AdamW, and plot both losses and step times.

Both runs have the same weights, batches and dropout. If distilgpt2 cannot be downloaded, they start from random
weights. It needs transformers and matplotlib, which come with phi's `integration` extra.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from finetuning import clock, run_command, set_up
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from rich.progress import track

import phi

MakeOptimizer = Callable[..., torch.optim.Optimizer]

DISTILGPT2 = "distilbert/distilgpt2"
RATE = 5e-5
OPTIMIZERS: dict[str, MakeOptimizer] = {
    "phi.optim.AdamW": phi.optim.AdamW,
    "torch.optim.AdamW(fused=True)": partial(torch.optim.AdamW, fused=True),
}


class Run:
    """A copy of the model, with its own optimizer."""

    def __init__(self, initial: torch.nn.Module, make_optimizer: MakeOptimizer, device: torch.device) -> None:
        self.model = copy.deepcopy(initial).to(device).train()
        self.optimizer = make_optimizer(self.model.parameters(), lr=RATE)
        self.losses: list[float] = []
        self.step_milliseconds: list[float] = []

    def train_on(self, tokens: torch.Tensor, dropout_seed: int) -> None:
        torch.manual_seed(dropout_seed)
        logits = self.model(tokens, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        before = clock(tokens.device)
        self.optimizer.step()
        self.step_milliseconds.append(1000 * (clock(tokens.device) - before))
        self.optimizer.zero_grad()
        self.losses.append(loss.item())


def train(initial: torch.nn.Module, batches: torch.Tensor) -> dict[str, Run]:
    """The runs take turns, so that other work on the machine slows both alike."""
    runs = {name: Run(initial, make_optimizer, batches.device) for name, make_optimizer in OPTIMIZERS.items()}
    for step, tokens in enumerate(track(batches, "Training", auto_refresh=False)):  # no thread to disturb the clock
        for run in runs.values():
            run.train_on(tokens, dropout_seed=step)
    return runs


def summarize(runs: dict[str, Run]) -> None:
    for name, run in runs.items():
        median = statistics.median(run.step_milliseconds[1:])  # the first step compiles, and allocates the state
        print(f"{name}: loss {run.losses[0]:.4f} at the start, {run.losses[-1]:.4f} at the end; ", end="")
        print(f"median step {median:.2f} ms")
    ours, theirs = (torch.tensor(run.losses) for run in runs.values())
    print(f"Largest difference between the losses, at any step: {(ours - theirs).abs().max():.1e}")


def plot(runs: dict[str, Run], title: str, path: Path) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    figure.suptitle(title)
    losses, times = figure.subplots(1, 2)
    for (name, run), style in zip(runs.items(), ("-", "--"), strict=True):  # dashed, since the losses coincide
        steps = range(1, len(run.losses) + 1)
        losses.plot(steps, run.losses, style, label=name)
        times.plot(steps[1:], run.step_milliseconds[1:], style, marker=".", label=name)
    losses.set(title="Training loss", xlabel="step", ylabel="cross-entropy")
    times.set(title="Time of optimizer.step(), after the first", xlabel="step", ylabel="ms", ylim=(0, None))
    for axes in (losses, times):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    figure.savefig(path, dpi=120, metadata={"Title": figure.get_suptitle()})


def compare(arguments: argparse.Namespace) -> None:
    model, batches, title = set_up(arguments, DISTILGPT2, transformers.GPT2Config(n_layer=6))
    runs = train(model, batches)
    summarize(runs)
    plot(runs, title, arguments.output)
    print(f"Plot: {arguments.output}")


def main() -> None:
    run_command(compare, __doc__, DISTILGPT2, Path("build/finetune_distilgpt2.png"), contexts=(64, 64))


if __name__ == "__main__":
    main()
