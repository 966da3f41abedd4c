"""Keep the former name of a module, since users' pickles name classes and functions by their modules."""

import importlib
import sys
from collections.abc import Mapping


def keep_names(moves: Mapping[str, str]) -> None:
    """From each former name to today's, both without "phi."."""
    for former, current in moves.items():
        sys.modules[f"phi.{former}"] = importlib.import_module(f"phi.{current}")
