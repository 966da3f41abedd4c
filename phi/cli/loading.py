"""Load a user's file or module."""

import importlib
import importlib.util
import os
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer

from phi.cli.output import others_print_to_stderr
from phi.core.errors import InvalidArgumentError
from phi.debug.text import short_path
from phi.registry.define.kernel import Kernel
from phi.registry.define.op import Op
from phi.registry.define.plugins import plugin_kernels
from phi.registry.define.source import file_of, is_built_in, is_library_code
from phi.registry.define.table import kernels_since, list_kernels, registered

Imports = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="FILE", help="First load this file or module, which registers kernels."),
]

_NOT_THE_USERS = "<frozen", sysconfig.get_path("stdlib") + os.sep
_files: dict[Path, ModuleType] = {}
_added: dict[ModuleType, set[Kernel]] = {}  # while each was loaded


def load(name: str) -> ModuleType:
    path = Path(name).expanduser().resolve() if name.endswith(".py") or os.sep in name else None
    if path is not None and not (path.is_file() and path.suffix == ".py"):
        raise InvalidArgumentError(f"cannot load {name}: there is no such Python file")
    ours, sys.argv = sys.argv, [name]  # it may parse its arguments as it is imported
    before = registered()
    try:
        with others_print_to_stderr():
            module = _load_module(name) if path is None else _load_file(path)
    except (Exception, SystemExit) as error:
        raise InvalidArgumentError(f"cannot load {name}: {_described(error)}") from None
    finally:
        sys.argv = ours
    _added.setdefault(module, set(kernels_since(before)).difference(plugin_kernels))
    return module


def kernels_from(name: str) -> list[Kernel]:
    """Those that a file defines or imports, whatever was loaded before it."""
    module = load(name)
    held = [module, *vars(module).values()]
    modules = [each for each in held if isinstance(each, ModuleType)]
    added = set().union(*(_added.get(each, ()) for each in modules))
    files = {vars(each).get("__file__") for each in modules}
    files |= {file_of(each.source) for each in held if isinstance(each, Kernel | Op)}
    return [x for x in list_kernels() if x in added or (file_of(x.source) in files and not is_built_in(x.source))]


def _described(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not (is_library_code(each.filename) or each.filename.startswith(_NOT_THE_USERS))]
    where = f" at {short_path(own[-1].filename)}:{own[-1].lineno}" if own else ""
    if isinstance(error, SystemExit):
        return f'it exits{where}; put what only a script should do under `if __name__ == "__main__":`'
    return f"{type(error).__name__}{where}: {error}"


def load_all(names: Sequence[str] | None) -> None:
    for name in names or ():
        load(name)


def _load_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def _load_file(path: Path) -> ModuleType:
    imported = sys.modules.get(path.stem)
    if imported is not None and Path(vars(imported).get("__file__") or "").resolve() == path:
        return imported  # another file has, and a second run would register its kernels twice
    if path not in _files:
        taken = path.stem in sys.modules or not path.stem.isidentifier()
        spec = importlib.util.spec_from_file_location(f"_phi_file{len(_files)}" if taken else path.stem, path)
        assert spec is not None
        assert spec.loader is not None
        sys.path.append(str(path.parent))
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        _files[path] = module
    return _files[path]
