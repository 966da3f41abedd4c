"""What the command line lets a suite vary, and which peers take part."""

import importlib.util
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Settings:
    device: torch.device
    elements: int
    rounds: int


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
