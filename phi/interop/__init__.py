"""What makes any op a citizen of torch. The registry reaches it through `registry/hooks.py`, which this fills."""

from typing import Any

from phi.interop.autograd import Bridge
from phi.interop.diverting import divert
from phi.registry import hooks


def _in_compiled_code(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from phi.interop.dynamo import call  # which needs Dynamo, and so is imported while that traces this line

    return call(op, args, kwargs)


hooks.bridge, hooks.divert, hooks.in_compiled_code = Bridge, divert, _in_compiled_code
