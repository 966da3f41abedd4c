"""Train a small character-level transformer through `phi.run("adamw_")`, and compare each step with torch's.

The text is Python's own language reference, which ships with the interpreter.
"""

import argparse
import statistics
from collections.abc import Iterable, Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from rich.progress import Progress
from torch import nn

import phi

DEVICE = "gpu" if torch.cuda.is_available() else "cpu"
CONTEXT, BATCH, HEADS, LAYERS = 64, 16, 4, 2
RATE, DECAY, BETA1, BETA2 = 3e-3, 0.01, 0.9, 0.999


class Transformer(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.token = nn.Embedding(vocabulary, width)
        self.position = nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, HEADS, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        future = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=tokens.device)
        hidden = self.token(tokens) + self.position.weight
        for layer in self.layers:
            hidden = layer(hidden, future, is_causal=True)
        logits: torch.Tensor = self.head(hidden)
        return logits


def adamw_arguments(param: torch.Tensor) -> dict[str, Any]:
    """Everything that `adamw_` takes for one param, but its grad. The powers start at the betas."""
    return {
        "param": param,
        "learning_rate": RATE,
        "moment1": torch.zeros_like(param),
        "moment2": torch.zeros_like(param),
        "beta1_pow": torch.tensor([BETA1], dtype=torch.float64, device=param.device),
        "beta2_pow": torch.tensor([BETA2], dtype=torch.float64, device=param.device),
        "beta1": BETA1,
        "beta2": BETA2,
        "coeff": DECAY,
    }


class TorchTwin:
    """A copy of the params that `torch.optim.AdamW` steps with the same grads."""

    def __init__(self, params: Iterable[torch.Tensor]) -> None:
        self.pairs = [(param, param.detach().clone()) for param in params]
        self.optimizer = torch.optim.AdamW([twin for _, twin in self.pairs], RATE, (BETA1, BETA2), weight_decay=DECAY)

    def step(self) -> float:
        """Take the step that phi has just taken, and return the largest difference in any weight."""
        for param, twin in self.pairs:
            twin.grad = param.grad
        self.optimizer.step()
        return float(torch.stack([(param.detach() - twin).abs().max() for param, twin in self.pairs]).max())


def batches(text: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    windows = text.unfold(0, CONTEXT + 1, 1)
    while True:
        batch = windows[torch.randint(len(windows), (BATCH,))]
        yield batch[:, :-1], batch[:, 1:]


def train(steps: int, width: int, device: torch.device) -> None:
    torch.manual_seed(0)
    raw = torch.tensor(list("".join(topics.values()).encode()))
    alphabet, text = raw.unique(return_inverse=True)
    model = Transformer(len(alphabet), width).to(device)
    states = [adamw_arguments(param) for param in model.parameters()]
    twin = TorchTwin(model.parameters())

    plan = phi.explain("adamw_", grad=torch.zeros_like(states[0]["param"]), **states[0])
    assert plan.kernel is not None
    print(f"Model: {sum(p.numel() for p in model.parameters()):,} weights, on {len(text):,} bytes of Python's manual")
    print(f"Kernel: {plan.kernel.name}, for the key {plan.key}, with {len(plan.transforms)} copies")

    losses, differences = [], []
    with Progress() as progress:
        task = progress.add_task("Training", total=steps)
        for step, (tokens, targets) in zip(range(1, steps + 1), batches(text.to(device)), strict=False):
            model.zero_grad()
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
            loss.backward()
            for state in states:
                phi.run("adamw_", grad=state["param"].grad, **state)

            differences.append(twin.step())
            losses.append(loss.item())
            if step in (1, steps) or step % max(steps // 10, 1) == 0:
                print(f"step {step:>4}  loss {losses[-1]:.3f}")
            progress.advance(task)

    print(f"Loss: {losses[0]:.3f} at the start, {statistics.mean(losses[-10:]):.3f} over the last steps")
    print(
        f"Largest difference from torch.optim.AdamW, in any weight at any step: {torch.tensor(differences).max():.1e}"
    )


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
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--width", type=int, default=96, help=f"of the model; a multiple of {HEADS}")
    parser.add_argument("--device", type=device_named, default=DEVICE, help="cpu, gpu or gpu:N")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.width < 1 or arguments.width % HEADS:
        parser.error(f"--steps must be positive, and --width a positive multiple of {HEADS}")
    train(arguments.steps, arguments.width, arguments.device)


if __name__ == "__main__":
    main()
