"""Read docstrings, but never one that is inherited or that Python made up."""

import ast
import importlib
import inspect
import textwrap
from itertools import pairwise
from types import ModuleType
from typing import Any


def of(value: Any) -> str:
    """Of a class, a function or a property."""
    if inspect.isclass(value) and (value.__doc__ or "").startswith(f"{value.__name__}("):  # as a dataclass gets
        return ""
    return inspect.cleandoc(value.__doc__ or "")


def of_attributes(owner: ModuleType | type) -> dict[str, str]:
    """The string that follows each assignment in a module or a class. Python does not keep those."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(owner)))
    first = tree.body[0]
    found = {}
    for statement, following in pairwise(first.body if isinstance(first, ast.ClassDef) else tree.body):
        match statement, following:
            case (
                ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)),
                ast.Expr(ast.Constant(str(text))),
            ):
                found[name] = inspect.cleandoc(text)
    return found


def of_imported(package: ModuleType, name: str) -> str:
    """Of a constant or a type alias, which does not know the module that it comes from."""
    imports = (each for each in ast.parse(inspect.getsource(package)).body if isinstance(each, ast.ImportFrom))
    module = next(each.module for each in imports if any(alias.name == name for alias in each.names))
    return of_attributes(importlib.import_module(str(module))).get(name, "")
