"""Fine-tune distilgpt2 with `phi.optim.AdamW` and with torch's fused AdamW, and plot both losses and step times.

Both runs have the same weights, batches and dropout. If distilgpt2 cannot be downloaded, they start from random
weights. It needs transformers and matplotlib, which come with phi's `integration` extra.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import torch
import transformers
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from rich.progress import track

import phi

MakeOptimizer = Callable[..., torch.optim.Optimizer]

DEVICE = "gpu" if torch.cuda.is_available() else "cpu"
DISTILGPT2 = "distilbert/distilgpt2"
RATE = 5e-5
OPTIMIZERS: dict[str, MakeOptimizer] = {
    "phi.optim.AdamW": phi.optim.AdamW,
    "torch.optim.AdamW(fused=True)": partial(torch.optim.AdamW, fused=True),
}


class UsageError(Exception):
    """A fault in the arguments, which is shown without a traceback."""


@dataclass
class Start:
    model: transformers.PreTrainedModel
    tokens: list[int]
    description: str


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


def pretrained_start(name: str, text: str, local_only: bool) -> Start:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=local_only)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, local_files_only=local_only, dtype=torch.float32)
    return Start(model, tokenizer(text, verbose=False)["input_ids"], f"{name}, pretrained")


def random_start(text: str) -> Start:
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    return Start(model, list(text.encode()), "distilgpt2's architecture with RANDOM WEIGHTS and byte tokens")


def find_start(name: str, text: str) -> Start:
    # The hub's client, its HTTP library and the readers of each format share no narrower exception.
    try:
        try:
            return pretrained_start(name, text, local_only=True)
        except Exception:
            if Path(name).exists():
                raise
        # A download retries for a long time when there is no network. This gives up at once.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"), timeout=5)
        return pretrained_start(name, text, local_only=False)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if name != DISTILGPT2:  # its architecture is unknown
            raise UsageError(f"--model {name} is no folder with a model, nor one to download: {reason}") from None
        print(f"Could not download {name}, so this is training from scratch, not fine-tuning: {reason}")
        return random_start(text)


def read_text(path: Path | None) -> str:
    try:
        return "".join(topics.values()) if path is None else path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"--text {path} cannot be read as UTF-8 text: {error}") from None


def prepare_output(path: Path) -> None:
    """Before the training, so that no result is lost."""
    if path.suffix.lower() != ".png" or path.is_dir():
        raise UsageError(f"--output {path} must name a .png file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--output {path} cannot be written: {error}") from None


def draw_batches(start: Start, steps: int, batch: int, context: int) -> torch.Tensor:
    if context > (longest := getattr(start.model.config, "max_position_embeddings", context)):
        raise UsageError(f"--context is {context}, but the model takes at most {longest} tokens")
    if context > len(start.tokens):
        raise UsageError(f"--context is {context}, but the text has only {len(start.tokens)} tokens")
    windows = torch.tensor(start.tokens).unfold(0, context, 1)
    return windows[torch.randint(len(windows), (steps, batch), generator=torch.Generator().manual_seed(0))]


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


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
    device = arguments.device
    steps = (30 if device.type == "cpu" else 300) if arguments.steps is None else arguments.steps
    if steps < 2 or arguments.context < 2 or arguments.batch < 1:
        raise UsageError("--steps and --context must be at least 2, and --batch at least 1")
    text = read_text(arguments.text)
    prepare_output(arguments.output)
    start = find_start(arguments.model, text)
    batches = draw_batches(start, steps, arguments.batch, arguments.context).to(device)

    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    title = f"{start.description}, on {hardware}"
    print(f"Model: {title}")
    print(f"{start.model.num_parameters():,} weights, {len(start.tokens):,} tokens of text, {steps} steps")
    runs = train(start.model, batches)
    summarize(runs)
    plot(runs, title, arguments.output)
    print(f"Plot: {arguments.output}")


def device_named(name: str) -> torch.device:
    try:
        device = phi.Place(name).device
    except phi.InvalidArgumentError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if device.type == "cuda" and device.index >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"this machine has no {device}")
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DISTILGPT2, help="a causal language model: its name on the hub, or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE", help="by default, Python's own language reference")
    parser.add_argument("--output", type=Path, metavar="PNG", default=Path("build/finetune_distilgpt2.png"))
    parser.add_argument("--steps", type=int, help="by default, 30 on a CPU and 300 on a GPU")
    parser.add_argument("--batch", type=int, default=4, help="sequences in each step")
    parser.add_argument("--context", type=int, default=64, help="tokens in each sequence")
    parser.add_argument("--device", type=device_named, default=DEVICE, help="cpu, gpu or gpu:N")
    try:
        compare(parser.parse_args())
    except UsageError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
