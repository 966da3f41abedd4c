"""A failing case as code to paste. Names and values go in as literals, so none of a user's text becomes code."""

import enum
import pkgutil
import re
from contextlib import suppress
from typing import Any

import torch

from phi.testing.calls.caller import autograd_class
from phi.testing.calls.samples import Arguments, Sample, map_tensors, tensors_in, with_own_seeds
from phi.testing.checker.cases.case import Case
from phi.testing.checker.gradients.names import WANTED
from phi.testing.checker.guarded import Fault, Kind
from phi.testing.checker.references import KernelReference
from phi.testing.checker.trial import Trial
from phi.testing.checker.values.comparison import Difference

_MOST_LITERALS = 64
_SAME = "all(torch.allclose(first[name], other[name], 0, 0, equal_nan=True) for name in first)"


def snippet(trial: Trial, case: Case, arguments: Arguments, fault: Fault, difference: Difference | None) -> str:
    """It needs nothing but what was checked, so a user's reference is replaced by the value that it gave."""
    target, kernel = trial.subject.as_code(case.inplace)
    device = "" if trial.subject.place.device.type == "cpu" else '"cuda"'
    given = {name: value for name, value in arguments.items() if value is not None or kernel is None}
    lines = [f"    {_text(name)}: {_source(value, device)}," for name, value in given.items()]
    options = "" if isinstance(trial.reference, KernelReference | None) and not difference else ", reference=False"
    if trial.rtol is not None and not options:
        options = f", rtol={trial.rtol!r}"
    imports, named, comment = _target(target, kernel, WANTED in arguments)
    call = f"check_call({named}, {_source(kernel, '')}, arguments{options})"
    ending: tuple[str, ...] = (call,)
    if fault.kind is Kind.WRONG and difference:
        ending = f"outputs = {call}", _assertion(difference)
    elif fault.expected:
        name, dtype = _text(fault.expected[0]), fault.expected[1]
        ending = (
            f"outputs = {call}",
            f"assert outputs[{name}].dtype == {dtype}" if dtype else f"assert {name} in outputs",
        )
    elif fault.kind is Kind.UNREPEATABLE:
        loop = "for seed in range(5):", "    torch.manual_seed(seed)", f"    runs.append({call})"
        ending = "runs = []", *loop, "first = runs[0]", f"assert all({_SAME} for other in runs)"
    elif fault.kind is Kind.NARROWED:
        wide = f"arguments[{_text(case.subject)}]"
        rounding = f"{wide} = {wide}.to({case.dtype.torch_dtype}).float()"
        ending = f"first = {call}", rounding, f"other = {call}", f"assert not {_SAME}"
    body = "\n".join(("arguments = {", *lines, "}", comment, *ending))
    imports += ["from math import inf, nan"] * bool(re.search(r"\b(inf|nan)\b", body))
    imports += ["import torch"] * ("torch." in body)
    return "\n".join((*imports, "from phi.testing import Sample, check_call", "", body))


def _target(target: Any, kernel: str | None, is_backward: bool) -> tuple[list[str], str, str]:
    """The imports that it needs, its name in code, and a comment."""
    if isinstance(target, str):
        call = f"the backward pass of {target}" if is_backward else f'phi.run("{target}", **arguments)'
        return [], _text(target), f"# {call}, {'on this kernel and ' * bool(kernel)}under guard:"
    target = autograd_class(target) or target
    path = f"{getattr(target, '__module__', '')}:{getattr(target, '__qualname__', '')}"
    with suppress(ImportError, AttributeError, ValueError):
        if pkgutil.resolve_name(path) is target:
            return ["from pkgutil import resolve_name"], f"resolve_name({_text(path)})", "# under guard:"
    return [], "function", "# `function` is the one that was checked:"


def _text(text: str) -> str:
    return f'"{text}"' if re.fullmatch(r"[\w .:\[\]]*", text) else repr(text)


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
    output, expected = f"outputs[{_text(difference.output)}]", difference.expected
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
    return _text(value) if isinstance(value, str) else repr(value)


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
