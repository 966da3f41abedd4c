"""Train a small Llama on real text with each form of state and three seeds, and plot the losses against float32's."""

import argparse
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean
from typing import Any, NamedTuple

import torch
import transformers
from pydantic import BaseModel

import phi

DOCS = Path(__file__).parents[1] / "docs"
BASELINE, SEEDS = "torch's float32 AdamW", 3
_WARM_UP, _HELD_OUT, _PASSAGE = 0.05, 10, 4096  # one passage in ten is never trained on


class Way(NamedTuple):
    dtype: torch.dtype
    options: dict[str, Any] | None  # of phi's AdamW
    in_backward: bool = False


WAYS = {
    BASELINE: Way(torch.float32, None),
    "8-bit moments": Way(torch.float32, {"moment_dtype": torch.int8}),
    "compact master": Way(torch.bfloat16, {"master_weights": "compact"}),
    "offload": Way(torch.float32, {"offload": True}),
    "in_backward": Way(torch.float32, {}, True),
    "all four": Way(torch.bfloat16, {"moment_dtype": torch.int8, "master_weights": "compact", "offload": True}, True),
}


class Size(NamedTuple):
    steps: int = 1000
    batch: int = 16
    context: int = 128
    width: int = 256
    layers: int = 4
    rate: float = 1e-3
    checks: int = 20


class Runs(BaseModel):
    machine: str
    steps: int
    losses: dict[str, list[list[float]]]  # on the held-out text: for each way and seed, at equal distances

    def finals(self, way: str) -> list[float]:
        return [losses[-1] for losses in self.losses[way]]

    def is_within_the_spread(self, way: str) -> bool:
        return min(self.finals(BASELINE)) <= mean(self.finals(way)) <= max(self.finals(BASELINE))


def train(way: Way, seed: int, size: Size, device: str) -> list[float]:
    """The seed picks the first weights and the batches."""
    passages = torch.tensor(list("".join(topics.values()).encode()), device=device).unfold(0, _PASSAGE, _PASSAGE)
    is_held_out = torch.arange(len(passages), device=device) % _HELD_OUT == 0
    windows = passages[~is_held_out].flatten().unfold(0, size.context, 1)
    held_out = passages[is_held_out].reshape(-1, size.context)
    torch.manual_seed(seed)
    sizes = {"hidden_size": size.width, "intermediate_size": 3 * size.width, "num_hidden_layers": size.layers}
    config = transformers.AutoConfig.for_model("llama", vocab_size=256, num_attention_heads=4, use_cache=False, **sizes)
    model: Any = transformers.LlamaForCausalLM(config)  # type: ignore[arg-type]
    for param in model.to(device).parameters():  # the rotation's table stays float32
        param.data = param.data.to(way.dtype)
    kind: Any = torch.optim.AdamW if way.options is None else partial(phi.optim.AdamW, **way.options)
    optimizer = kind(model.parameters(), lr=size.rate, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _share_of_the_rate((step + 1) / size.steps))
    losses = []
    for step, starts in enumerate(torch.randint(len(windows), (size.steps, size.batch)).to(device), 1):
        loss = model(input_ids=(ids := windows[starts]), labels=ids).loss
        if way.in_backward:
            with optimizer.in_backward():
                loss.backward()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
        if step % (size.steps // size.checks) == 0:
            with torch.no_grad():
                losses.append(round(model(input_ids=held_out, labels=held_out).loss.item(), 5))
    return losses


def _share_of_the_rate(progress: float) -> float:
    return min(progress / _WARM_UP, 0.55 + 0.45 * math.cos(math.pi * progress))


def measure(size: Size, device: str, jobs: int) -> Runs:
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        runs = {
            name: [pool.submit(train, way, seed, size, device) for seed in range(SEEDS)] for name, way in WAYS.items()
        }
        losses = {name: [run.result() for run in of_way] for name, of_way in runs.items()}
    machine = torch.cuda.get_device_name() if device == "cuda" else "a CPU"
    return Runs(machine=f"{machine}, torch {torch.__version__}", steps=size.steps, losses=losses)


def table(runs: Runs) -> str:
    rows = ["| | final loss of each seed | mean | within float32's seeds |", "|---|---|---|---|"]
    for way in runs.losses:
        verdict = "" if way == BASELINE else "yes" if runs.is_within_the_spread(way) else "**no**"
        rows.append(
            f"| {way} | {', '.join(f'{x:.4f}' for x in runs.finals(way))} | {mean(runs.finals(way)):.4f} | {verdict} |"
        )
    return "\n".join(rows)


def plot(runs: Runs, path: Path) -> None:
    from matplotlib.figure import Figure  # which the workers do without

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    curves, finals = figure.subplots(1, 2)
    checks = len(runs.losses[BASELINE][0])
    steps = [runs.steps * (at + 1) // checks for at in range(checks)]
    finals.axvspan(min(runs.finals(BASELINE)), max(runs.finals(BASELINE)), color="0.9")
    for way, of_seeds in runs.losses.items():
        (line,) = curves.plot(steps, list(map(mean, zip(*of_seeds, strict=True))), label=way, linewidth=1)
        finals.plot(runs.finals(way), [way] * SEEDS, ".", color=line.get_color())
        finals.plot(mean(runs.finals(way)), way, "|", color=line.get_color(), markersize=16)
    curves.set(xlabel="step", ylabel="held-out loss, mean of the seeds")
    curves.legend()
    finals.set(xlabel="final loss: each seed, and the mean")
    finals.invert_yaxis()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.convergence", description=__doc__)
    parser.add_argument("--json", type=Path, default=DOCS / "convergence.json", help="the plot goes beside it")
    parser.add_argument("--jobs", type=int, default=2, help="processes; default: %(default)s")
    parser.add_argument("--replot", action="store_true", help="measure nothing, and plot what that file has")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if not arguments.replot:
        runs = measure(Size(), "cuda" if torch.cuda.is_available() else "cpu", arguments.jobs)
        arguments.json.write_text(runs.model_dump_json() + "\n", encoding="utf-8")
    print(table(runs := Runs.model_validate_json(arguments.json.read_bytes())))
    plot(runs, arguments.json.with_suffix(".png"))


if __name__ == "__main__":
    main()
