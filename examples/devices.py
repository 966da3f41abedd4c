"""The `--device` of the examples. The demo has its own, since it also runs as a single file."""

import argparse

import torch

import phi

DEVICE = "gpu" if torch.cuda.is_available() else "cpu"


def device_named(name: str) -> torch.device:
    try:
        device = phi.Place(name).device
    except phi.InvalidArgumentError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if device.type == "cuda" and device.index >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"this machine has no {device}")
    return device
