"""The page of public names, from their signatures and docstrings."""

import inspect
import re
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from types import ModuleType
from typing import Any

import pydantic

import phi
from phi.functor import torch_spelling
from phi.optim.base import MergedOptimizer
from phi.optim.options import OWN_ARGUMENTS, TORCHS_SWITCHES
from phi.registry.define.op import Op
from tools.markdown import block, code, one_line, paragraphs
from tools.reference import docstrings

_PROMISES = Path(__file__).parents[2] / "tests" / "public_api.txt"  # it says which members of a class are public
_MODULES = phi, phi.nn, phi.optim, phi.functor, phi.testing
_SHARED_OPTIONS = OWN_ARGUMENTS | {"maximize": False} | TORCHS_SWITCHES
_MADE_BY_PHI = phi.Kernel, phi.Matrix, phi.OutputTensor, phi.functor.Program, phi.functor.Value
_WIDTH = 116


def page() -> str:
    promised = set(re.findall(r"^[\w.]+", _PROMISES.read_text(encoding="utf-8"), re.MULTILINE))
    contents = ", ".join(f"[`{each.__name__}`](#{each.__name__.replace('.', '')})" for each in _MODULES)
    sections = (section for module in _MODULES for section in _module(module, promised))
    return paragraphs("# Python API", f"Every public name of {contents}.", *sections)


def _module(module: ModuleType, promised: set[str]) -> Iterator[str]:
    yield paragraphs(f"## `{module.__name__}`", docstrings.of(module))
    if module is phi.optim:
        yield _all_optimizers(promised)
    names = set(module.__all__)
    if module is phi.functor:  # its many short functions read better as a list, and `__all__` has no `sum`
        functions = {name: x for name in sorted({*names, "sum"}) if inspect.isfunction(x := getattr(module, name))}
        names -= functions.keys()
        yield _listed("Elementary functions", {_spelled(name, x): docstrings.of(x) for name, x in functions.items()})
        yield paragraphs("### torch's names", f"These names of torch work on values too: {code(torch_spelling.NAMES)}.")
    for name in sorted(names, key=lambda name: (name[0].isupper(), name.lower())):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.isclass(value):
            yield paragraphs(f"### `{path}`", *_class(path, value, promised))
        elif inspect.isfunction(value):
            yield paragraphs(f"### `{path}`", _call(name, _parameters(value)), docstrings.of(value))
        elif isinstance(value, Op):
            math = value.math.function
            yield paragraphs(f"### `{path}`", _call(name, _parameters(math)), docstrings.of(math))
        elif not inspect.ismodule(value):
            yield paragraphs(f"### `{path}`", docstrings.of_imported(module, name))


def _all_optimizers(promised: set[str]) -> str:
    options = (f"{name}={default!r}" for name, default in _SHARED_OPTIONS.items())
    return paragraphs(
        "### Every optimizer",
        "`**shared` stands for these keyword arguments. [Optimizers](optimizers.md) has their rules.",
        _call("Optimizer", ["...", "*", *options]),
        _members("phi.optim.AdamW", MergedOptimizer, promised),
    )


def _class(path: str, kind: Any, promised: set[str]) -> Iterator[str]:
    torchs = next((each for each in kind.__mro__ if each.__module__.startswith("torch.")), None)
    inherited = f"<arguments of torch's {torchs.__name__}>" if torchs else ""
    maker = vars(kind).get("__init__") or vars(kind).get("__new__")
    if issubclass(kind, MergedOptimizer):
        parameters = _parameters(kind.__init__)[1:]
        own = [each for each in parameters if each.partition("=")[0] not in (*_SHARED_OPTIONS, "*")]
        lazy = [each for each in own if each.startswith("lazy_mode=")]
        first = [inherited] if kind._phi_rule.like else [each for each in own if each not in lazy]
        yield _call(kind.__name__, [*first, *["*"] * bool(lazy), *lazy, "**shared"])
    elif maker and not issubclass(kind, (Enum, pydantic.BaseModel, *_MADE_BY_PHI)):
        yield _call(kind.__name__, _parameters(maker)[1:])
    elif torchs:
        yield _call(kind.__name__, [inherited])
    yield docstrings.of(kind)
    if issubclass(kind, Exception):
        yield f"Derives from {code(base.__name__ for base in kind.__bases__)}."
    if issubclass(kind, Enum):
        yield f"Values: {code(member.value for member in kind)}."
    if not torchs:
        yield _members(path, kind, promised)


def _members(path: str, kind: type, promised: set[str]) -> str:
    """Those that the class itself defines, unless its docstring says all that there is to say."""
    names = [name for name in {*vars(kind), *inspect.get_annotations(kind)} if not name.startswith("_")]
    described = docstrings.of_attributes(kind)
    entries = {}
    for name in sorted(name for name in names if f"{path}.{name}" in promised):
        member = vars(kind).get(name)
        if inspect.isfunction(member):
            entries[_spelled(name, member, skip=1)] = docstrings.of(member)
        elif not isinstance(member, Enum):
            entries[name] = docstrings.of(member) if isinstance(member, property) else described.get(name, "")
    told = docstrings.of(kind)
    others = {name: text for name, text in entries.items() if text or f"`{name}`" not in told}
    return _listed("Members" if others == entries else "Other members", others)


def _listed(label: str, entries: dict[str, str]) -> str:
    """The names that have no docstring share a line, after the label."""
    lines = [f"- `{name}`: {one_line(text)}" for name, text in entries.items() if text]
    bare = code(name for name, text in entries.items() if not text)
    return paragraphs(bare and f"{label}: {bare}.", "\n".join(lines))


def _spelled(name: str, function: Any, skip: int = 0) -> str:
    return f"{name}({', '.join(_parameters(function)[skip:])})"


def _parameters(function: Any) -> list[str]:
    """Without annotations, which each version of Python and torch prints in its own way."""
    spelled: list[str] = []
    kind: Any = None
    for each in inspect.signature(function).parameters.values():
        spelled += ["/"] * (kind is each.POSITIONAL_ONLY and each.kind is not kind)
        spelled += ["*"] * (each.kind is each.KEYWORD_ONLY and kind not in (each.KEYWORD_ONLY, each.VAR_POSITIONAL))
        spelled.append(str(each.replace(annotation=each.empty, default=_plain(each.default))))
        kind = each.kind
    return spelled + ["/"] * (kind is inspect.Parameter.POSITIONAL_ONLY)


def _plain(default: object) -> object:
    if type(default) is tuple:
        return tuple(map(_plain, default))
    return default.value if isinstance(default, Enum) else default


def _call(name: str, parameters: Iterable[str]) -> str:
    lines = [f"{name}("]
    for each in parameters:
        if len(lines[-1]) + len(each) > _WIDTH:
            lines[-1:] = lines[-1].rstrip(), "    "
        lines[-1] += f"{each}, "
    return block("\n".join(lines).removesuffix(", ") + ")")
