"""A failing case as code to paste. Names and values go in as literals, so none of a user's text becomes code."""

import enum
import re
from typing import Any

import torch

from phi.testing.calls.samples import Arguments, Sample, map_tensors, tensors_in, with_own_seeds
from phi.testing.checker.comparison import Difference
from phi.testing.checker.references import FunctionReference
from phi.testing.checker.trial import Trial, Verdict

_MOST_LITERALS = 64


def snippet(trial: Trial, inplace: bool, arguments: Arguments, verdict: Verdict) -> str:
    """It needs nothing but the kernel, so a user's reference is replaced by the value that it gave."""
    op, device = trial.kernel.op + "_" * inplace, "" if trial.place.device.type == "cpu" else '"cuda"'
    lines = [f'    "{name}": {_source(value, device)},' for name, value in arguments.items() if value is not None]
    difference = verdict.difference
    has_own_reference = isinstance(trial.reference, FunctionReference)
    options = ", reference=False" if difference or has_own_reference else ""
    if trial.rtol is not None and not options:
        options = f", rtol={trial.rtol!r}"
    call = f'check_call("{op}", {_source(trial.kernel.name, "")}, arguments{options})'
    comment = f'# phi.run("{op}", **arguments), on this kernel and under guard:'
    ending = (f"outputs = {call}", _assertion(difference)) if difference else (call,)
    body = "\n".join(("arguments = {", *lines, "}", comment, *ending))
    imports = ["from math import inf, nan"] * bool(re.search(r"\b(inf|nan)\b", body)) + ["import torch"] * (
        "torch." in body
    )
    return "\n".join((*imports, "from phi.testing import Sample, check_call", "", body))


def with_stand_ins(arguments: Arguments) -> Arguments | None:
    """With a `Sample` of the same range for each tensor that is too long to print. None if there is none."""

    def is_long(tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor.numel() > _MOST_LITERALS

    def stand_in(_: str, tensor: Any) -> Any:
        if not is_long(tensor):
            return tensor
        low, high = (float(each) for each in tensor.detach().real.double().nan_to_num(0, 0, 0).aminmax())
        return Sample(tensor.shape, tensor.dtype, low, high, tensor.stride(), int(tensor.storage_offset()))

    return with_own_seeds(map_tensors(stand_in, arguments)) if any(map(is_long, tensors_in(arguments))) else None


def _assertion(difference: Difference) -> str:
    output, expected = f'outputs["{difference.output}"]', difference.expected
    if difference.at is None:
        return f"assert {output}.shape == {expected}"
    element = f"{output}{list(difference.at) if difference.at else ''}.item()"
    if expected != expected:
        return f"assert {element} != {element}  # NaN"
    if not difference.allowed or abs(expected) == float("inf"):
        return f"assert {element} == {expected!r}"
    return f"assert abs({element} - {expected!r}) <= {difference.allowed:.3g}"


def _source(value: Any, device: str) -> str:
    if isinstance(value, Sample):
        return f"{value!r}.tensor({device})"
    if isinstance(value, torch.Tensor):
        return _view(value, device)
    if isinstance(value, list):
        return f"[{', '.join(_source(each, device) for each in value)}]"
    value = value.value if isinstance(value, enum.Enum) else value
    return f'"{value}"' if isinstance(value, str) and value.isidentifier() else repr(value)


def _view(tensor: torch.Tensor, device: str) -> str:
    if tensor.is_contiguous() and not tensor.storage_offset():
        return _literal(tensor, device)
    storage = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    view = f"{tuple(tensor.shape)}, {tensor.stride()}, {tensor.storage_offset()}"
    return f"{_literal(storage, device)}.as_strided({view})"


def _literal(tensor: torch.Tensor, device: str) -> str:
    options = f"dtype={tensor.dtype}" + f", device={device}" * bool(device)
    if not tensor.numel():
        return f"torch.empty({tuple(tensor.shape)}, {options})"
    return f"torch.tensor({tensor.tolist()}, {options})"
