"""What the registry calls in the layers above it. Each is set once, by the module that is named, as phi is imported."""

from collections.abc import Callable
from typing import Any

dispatch: Callable[..., Any]
"""`registry/run.py`: for an op that is called directly."""

call_kernel: Callable[..., None]
"""`registry/execute/direct_call.py`: for a prepared kernel that is called directly."""

bridge: Callable[..., Any]
"""`interop`: from a form, a call, its plan and which tensors require grad, what joins such calls to autograd."""

divert: Callable[..., Any]
"""`interop`: from a form and its values, the result of a call that torch must see or that no loop can read; or MISS."""

in_compiled_code: Callable[..., Any]
"""`interop`: what Dynamo traces in place of a call."""

MISS = object()
