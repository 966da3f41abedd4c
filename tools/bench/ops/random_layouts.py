"""Seeded pairs of views, of the kinds that slicing, permuting and broadcasting make."""

import math
import random
from typing import NamedTuple

import torch

COUNT = 40


class Layouts(NamedTuple):
    op: str
    x: torch.Tensor
    y: torch.Tensor

    def __str__(self) -> str:
        dtype = str(self.x.dtype).removeprefix("torch.")
        return f"{self.op}, {dtype}, {tuple(self.x.shape)}, strides {self.x.stride()} and {self.y.stride()}"


def random_layouts(seed: int, at_least: int, device: torch.device) -> Layouts:
    """Rank 2 to 5. In half of them the sizes are multiples of 8, and in a quarter `y` is broadcast along one."""
    rng = random.Random(seed)
    weights = [rng.uniform(0.2, 1) for _ in range(rng.randint(2, 5))]
    multiple = rng.choice((1, 8))
    dims = [multiple * math.ceil(at_least ** (weight / sum(weights)) / multiple) for weight in weights]
    y_dims = list(dims)
    if rng.random() < 0.25:
        y_dims[rng.randrange(len(dims))] = 1
    dtype = rng.choice((torch.bfloat16, torch.float32))
    x, y = (_view(rng, each, dtype, device).expand(dims) for each in (dims, y_dims))
    return Layouts(rng.choice(("add", "subtract", "multiply")), x, y)


def _view(rng: random.Random, dims: list[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """In any order. A quarter have a step of 2 in one dimension, and a quarter start 1 to 8 elements into one."""
    steps, starts = [1] * len(dims), [0] * len(dims)
    if rng.random() < 0.25:
        steps[rng.randrange(len(dims))] = 2
    if rng.random() < 0.25:
        starts[rng.randrange(len(dims))] = rng.randint(1, 8)
    whole = [start + size * step for start, size, step in zip(starts, dims, steps, strict=True)]
    order = rng.sample(range(len(dims)), len(dims))
    tensor = torch.empty_permuted(whole, order, dtype=dtype, device=device).normal_()
    return tensor[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
