"""A failing case as code to paste. Names and values go in as literals, so none of a user's text becomes code."""

import enum
from typing import Any

import torch

from phi.core.place import Place
from phi.registry.kernel import Kernel
from phi.testing.guarded import Outputs
from phi.testing.samples import Arguments, Sample

MOST_LITERALS = 256


def snippet(kernel: Kernel, inplace: bool, arguments: Arguments, place: Place, options: dict[str, str]) -> str:
    """`options` are the source of more arguments for `check_call`."""
    op, device = kernel.op + "_" * inplace, "" if place.device.type == "cpu" else '"cuda"'
    lines = [f'    "{name}": {_source(value, device)},' for name, value in arguments.items() if value is not None]
    more = "".join(f", {name}={source}" for name, source in options.items())
    call = f'check_call("{op}", {kernel.name!r}, arguments{more})'
    body = "\n".join(
        ("arguments = {", *lines, "}", f'# phi.run("{op}", **arguments), on this kernel and under guard:', call)
    )
    imports = ["from math import inf, nan"] * ("inf" in body or "nan" in body) + ["import torch"] * ("torch." in body)
    return "\n".join((*imports, "from phi.testing import Sample, check_call", "", body))


def reference_source(name: str, expected: Outputs) -> str:
    """Its results, so that the code needs nothing else; or its name, if they are too many."""
    if sum(each.numel() for each in expected.values()) > MOST_LITERALS:
        return name if name.isidentifier() else "reference"
    results = ", ".join(f"{label!r}: {_literal(tensor, '')}" for label, tensor in expected.items())
    return f"lambda **_: {{{results}}}"


def _source(value: Any, device: str) -> str:
    if isinstance(value, Sample):
        return f"{value!r}.tensor({device})"
    if isinstance(value, torch.Tensor):
        return _view(value, device)
    if isinstance(value, list):
        return f"[{', '.join(_source(each, device) for each in value)}]"
    return repr(value.value if isinstance(value, enum.Enum) else value)


def _view(tensor: torch.Tensor, device: str) -> str:
    if tensor.is_contiguous() and not tensor.storage_offset():
        return _literal(tensor, device)
    storage = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    return (
        f"{_literal(storage, device)}.as_strided({tuple(tensor.shape)}, {tensor.stride()}, {tensor.storage_offset()})"
    )


def _literal(tensor: torch.Tensor, device: str) -> str:
    options = f"dtype={tensor.dtype}" + f", device={device}" * bool(device)
    if not tensor.numel():
        return f"torch.empty({tuple(tensor.shape)}, {options})"
    return f"torch.tensor({tensor.tolist()}, {options})"
