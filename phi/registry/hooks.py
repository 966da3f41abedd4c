"""What the registry calls in the layers above it. Each is set once, by the module that is named, as phi is imported."""

from collections.abc import Callable
from typing import Any

run: Callable[..., Any]
"""`registry/run.py`: `phi.run`, for an op that is called directly."""

call_kernel: Callable[..., None]
"""`registry/execute/direct_call.py`: for a prepared kernel that is called directly."""
