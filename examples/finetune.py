"""The demo's comparison on a real model: fine-tune it with and without phi, and plot loss, time and memory.

All runs have the same weights and batches. On a GPU they are in bfloat16, and a third has its whole step in one CUDA
graph. If SmolLM2 cannot be downloaded, they start from random weights. It needs phi's `integration` extra.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import huggingface_hub
import torch
import transformers
from demo import MAX_NORM, RATE, Patched, Run, add_device_option, draw_batches, peak_bytes, train
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import phi

SMOLLM2, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"
_SIZES: dict[str, Any] = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49_152}
_HEADS: dict[str, Any] = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
_GPT2_SIZES: dict[str, Any] = {"n_layer": 6}
EAGER_STEPS = 3  # they compile phi's kernels and make the optimizer's state, so they come before a capture


class Captured(Patched):
    """Forward, backward, clipping and AdamW as one launch. Each batch is copied to where the graph reads its tokens."""

    name = "phi in a CUDA graph"
    warm_up = EAGER_STEPS + 1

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


class UsageError(Exception):
    """A fault in the arguments, which is shown without a traceback."""


@dataclass
class Start:
    model: transformers.PreTrainedModel
    tokens: list[int]
    description: str


def pretrained_start(name: str, text: str, local_only: bool) -> Start:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=local_only)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, local_files_only=local_only, dtype=torch.float32)
    return Start(model, tokenizer(text, verbose=False)["input_ids"], f"{name}, pretrained")


def random_start(name: str, config: transformers.PretrainedConfig, text: str) -> Start:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    description = f"{name.rpartition('/')[2]}'s architecture with RANDOM WEIGHTS and byte tokens"
    return Start(model, list(text.encode()), description)


def find_start(name: str, text: str, fallback: transformers.PretrainedConfig | None) -> Start:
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
        if fallback is None:  # its architecture is unknown
            raise UsageError(f"--model {name} is no folder with a model, nor one to download: {reason}") from None
        print(f"Could not download {name}, so this is training from scratch, not fine-tuning: {reason}")
        return random_start(name, fallback, text)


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


def plot(runs: list[Run], peaks_gib: list[float], title: str, path: Path) -> None:
    figure = Figure(figsize=(14, 4.5), layout="constrained")
    figure.suptitle(title)
    losses, times, memory = figure.subplots(1, 3)
    for run, peak, style in zip(runs, peaks_gib, ("-", "--", ":"), strict=False):  # dashed, since the losses coincide
        steps = range(1, len(run.losses) + 1)
        losses.plot(steps, run.losses, style, label=run.name)
        times.plot(steps[run.warm_up :], run.milliseconds[run.warm_up :], style, marker=".", label=run.name)
        memory.bar_label(memory.bar(run.name, peak), fmt="%.2f")
    losses.set(title="Training loss", xlabel="step", ylabel="cross-entropy")
    times.set(title="Time of a whole step, once warm", xlabel="step", ylabel="ms", ylim=(0, None))
    memory.set(title="Peak memory of a step", ylabel="GiB")
    for axes in (losses, times):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    figure.savefig(path, dpi=120, metadata={"Title": title})


def set_up(arguments: argparse.Namespace) -> tuple[Start, torch.Tensor]:
    """The model, and each step's tokens."""
    steps, context = (30, 256) if arguments.device.type == "cpu" else (300, 1024)
    steps = steps if arguments.steps is None else arguments.steps
    context = context if arguments.context is None else arguments.context
    if steps <= Captured.warm_up or context < 2 or arguments.batch < 1:
        raise UsageError(f"--steps must be at least {Captured.warm_up + 1}, --context 2, and --batch 1")
    text = read_text(arguments.text)
    prepare_output(arguments.output)
    known = {SMOLLM2: transformers.LlamaConfig(**_SIZES, **_HEADS), DISTILGPT2: transformers.GPT2Config(**_GPT2_SIZES)}
    start = find_start(arguments.model, text, known.get(arguments.model))
    start.model.config.use_cache = False
    if context > (longest := getattr(start.model.config, "max_position_embeddings", context)):
        raise UsageError(f"--context is {context}, but the model takes at most {longest} tokens")
    if context > len(start.tokens):
        raise UsageError(f"--context is {context}, but the text has only {len(start.tokens)} tokens")
    return start, draw_batches(start.tokens, steps, arguments.batch, context).to(arguments.device)


def compare(arguments: argparse.Namespace) -> None:
    start, batches = set_up(arguments)
    title = f"{start.description}, on {torch.cuda.get_device_name() if batches.is_cuda else 'the CPU'}"
    print(f"Model: {title}")
    print(f"{start.model.num_parameters():,} weights, {len(start.tokens):,} tokens of text, {len(batches)} steps")
    kinds: list[type[Run]] = [Run, Patched, Captured] if batches.is_cuda else [Run, Patched]
    runs = train(kinds, start.model, batches)
    peaks_gib = [peak_bytes(kind, start.model, batches) / 2**30 for kind in kinds]
    print(runs[1].report)
    for run, peak in zip(runs, peaks_gib, strict=True):
        print(f"{run.name}: loss {run.losses[0]:.4f} at the start, {run.losses[-1]:.4f} at the end; ", end="")
        print(f"median step {run.median_milliseconds:.1f} ms; peak {peak:.2f} GiB")
    plot(runs, peaks_gib, title, arguments.output)
    print(f"Plot: {arguments.output}")


def main(**defaults: object) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2, help="a causal language model: its name on the hub, or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE", help="by default, Python's own language reference")
    parser.add_argument("--output", type=Path, metavar="PNG", default=Path("build/finetune.png"))
    parser.add_argument("--steps", type=int, help="by default, 30 on a CPU and 300 on a GPU")
    parser.add_argument("--batch", type=int, default=4, help="sequences in each step")
    parser.add_argument("--context", type=int, help="tokens in each; by default, 256 on a CPU and 1024 on a GPU")
    add_device_option(parser)
    parser.set_defaults(**defaults)
    try:
        compare(parser.parse_args())
    except UsageError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
