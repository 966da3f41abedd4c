"""Swap `phi.nn.FusedDropoutActBias` into a transformer's MLPs, and print step time and peak memory before and after."""

import argparse
import copy
import itertools
import statistics
import time
from collections.abc import Callable

import torch
from demo import add_device_option, extra_bytes
from torch import nn

import phi

RATE, HEAD_WIDTH = 0.1, 64
SIZES = {"cuda": {"batch": 16, "context": 1024, "width": 1024}, "cpu": {"batch": 4, "context": 128, "width": 256}}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, width // HEAD_WIDTH, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(RATE), nn.Linear(4 * width, width))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(hidden)
        hidden = hidden + self.attention(normed, normed, normed, need_weights=False)[0]
        result: torch.Tensor = hidden + self.mlp(self.mlp_norm(hidden))
        return result


def fused(mlp: nn.Sequential) -> nn.Sequential:
    """One module takes the place of the first layer's bias, the activation and the dropout."""
    up, _, _, down = mlp
    assert isinstance(up, nn.Linear)
    middle = phi.nn.FusedDropoutActBias(up.out_features, "gelu", RATE)
    middle.bias = up.bias
    up.register_parameter("bias", None)
    return nn.Sequential(up, middle, down)


def training_step(model: nn.Module, batch: torch.Tensor) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16) if batch.is_cuda else torch.enable_grad():
            loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the GPU

    return step


def compare(device: torch.device, layers: int, steps: int, batch: int, context: int, width: int) -> None:
    torch.manual_seed(0)
    before = nn.Sequential(*(Block(width) for _ in range(layers))).to(device)
    after = copy.deepcopy(before)
    for block in after:
        assert isinstance(block, Block)
        block.mlp = fused(block.mlp)

    data = torch.randn(batch, context, width, device=device)
    with torch.no_grad():
        difference = (before.eval()(data) - after.eval()(data)).abs().max()
    print(f"{layers} layers of width {width}, {batch} x {context} tokens, on {device}")
    print(f"Largest difference in the output, without dropout: {difference:.1e}")

    models = {"torch": training_step(before.train(), data), "phi": training_step(after.train(), data)}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _, (name, step) in itertools.product(range(steps + 1), models.items()):  # in turns; the first is a warm-up
        start = time.perf_counter()
        step()
        seconds[name].append(time.perf_counter() - start)
    for name, step in models.items():
        milliseconds, peak = 1e3 * statistics.median(seconds[name][1:]), extra_bytes(step, device) / 2**20
        print(f"{name:>5}: {milliseconds:8.2f} ms a step, {peak:8.1f} MiB at the peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_device_option(parser)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=20)
    for name in SIZES["cpu"]:
        parser.add_argument(
            f"--{name}", type=int, help=f"default: {SIZES['cuda'][name]}, or {SIZES['cpu'][name]} on a CPU"
        )
    options = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    device = options.pop("device")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    options = SIZES[device.type] | options
    if min(options.values()) < 1 or options["width"] % HEAD_WIDTH:
        parser.error(f"every size must be positive, and --width a multiple of {HEAD_WIDTH}")
    compare(device, **options)


if __name__ == "__main__":
    main()
