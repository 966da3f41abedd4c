"""Load a user's file or module, and find what a command's OP names."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer

from phi.cli.output import others_print_to_stderr
from phi.core.errors import InvalidArgumentError, NotFoundError
from phi.registry.kernel import Kernel
from phi.registry.source import is_library_code
from phi.registry.table import list_kernels

Imports = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="FILE", help="First load this file or module, which registers kernels."),
]

_files: dict[Path, ModuleType] = {}


def load(name: str) -> ModuleType:
    try:
        with others_print_to_stderr():
            if name.endswith(".py") or os.sep in name:
                return _load_file(Path(name).expanduser().resolve())
            if os.getcwd() not in sys.path:
                sys.path.append(os.getcwd())
            return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if not is_library_code(each.filename) and "importlib" not in each.filename]
        where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise InvalidArgumentError(f"cannot load {name}: {type(error).__name__}{where}: {error}") from None


def load_all(names: Sequence[str] | None) -> None:
    for name in names or ():
        load(name)


def _load_file(path: Path) -> ModuleType:
    if path not in _files:
        taken = path.stem in sys.modules or not path.stem.isidentifier()
        spec = importlib.util.spec_from_file_location(f"_phi_file{len(_files)}" if taken else path.stem, path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise FileNotFoundError("there is no such Python file")
        sys.path.append(str(path.parent))
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        _files[path] = module
    return _files[path]


def kernels_named(name: str | None) -> list[Kernel]:
    """All of them; those of an op; those with this name; or those that a file registers."""
    if name is None:
        return list_kernels()
    if name.endswith(".py"):
        path = str(Path(name).expanduser().resolve())
        before = set(list_kernels())
        load(name)
        found = [each for each in list_kernels() if each not in before or each.source.rpartition(":")[0] == path]
        if not found:
            raise NotFoundError(f"{name} registers no kernels when it is imported")
        return found
    try:
        return list_kernels(name)
    except NotFoundError:
        if found := [kernel for kernel in list_kernels() if kernel.name == name]:
            return found
        raise
