"""What the fine-tuning examples share: their command line, their text, and a model that need not be downloadable."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import torch
import transformers
from devices import DEVICE, device_named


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


def set_up(
    arguments: argparse.Namespace, usual_model: str, its_config: transformers.PretrainedConfig
) -> tuple[transformers.PreTrainedModel, torch.Tensor, str]:
    """The model, each step's tokens, and a title."""
    device = arguments.device
    steps = (30 if device.type == "cpu" else 300) if arguments.steps is None else arguments.steps
    if steps < 2 or arguments.context < 2 or arguments.batch < 1:
        raise UsageError("--steps and --context must be at least 2, and --batch at least 1")
    text = read_text(arguments.text)
    prepare_output(arguments.output)
    start = find_start(arguments.model, text, its_config if arguments.model == usual_model else None)
    batches = draw_batches(start, steps, arguments.batch, arguments.context).to(device)

    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    title = f"{start.description}, on {hardware}"
    print(f"Model: {title}")
    print(f"{start.model.num_parameters():,} weights, {len(start.tokens):,} tokens of text, {steps} steps")
    return start.model, batches, title


def run_command(
    compare: Callable[[argparse.Namespace], None], description: str, model: str, output: Path, contexts: tuple[int, int]
) -> None:
    """The `contexts` are the default on a CPU and on a GPU."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=model, help="a causal language model: its name on the hub, or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE", help="by default, Python's own language reference")
    parser.add_argument("--output", type=Path, metavar="PNG", default=output)
    parser.add_argument("--steps", type=int, help="by default, 30 on a CPU and 300 on a GPU")
    parser.add_argument("--batch", type=int, default=4, help="sequences in each step")
    parser.add_argument("--context", type=int, help="tokens in each; default: {}, or {} on a GPU".format(*contexts))
    parser.add_argument("--device", type=device_named, default=DEVICE, help="cpu, gpu or gpu:N")
    arguments = parser.parse_args()
    if arguments.context is None:
        arguments.context = contexts[arguments.device.type != "cpu"]
    try:
        compare(arguments)
    except UsageError as error:
        parser.error(str(error))
