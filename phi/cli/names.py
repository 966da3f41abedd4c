"""Find the kernels and the functions that a command's words name."""

import pkgutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Annotated, Any

import typer

from phi.cli.loading import kernels_from, load
from phi.core.errors import InvalidArgumentError, NotFoundError
from phi.registry.define.kernel import Kernel
from phi.registry.define.op import Op
from phi.registry.define.table import list_kernels

Reference = Annotated[
    str | None,
    typer.Option(metavar="FUNCTION", help="The same math in torch, such as torch.tanh. Default: OP_reference."),
]


def kernels_named(name: str | None) -> list[Kernel]:
    """All of them; those of an op; those whose name or op matches; or those that a file registers."""
    if name is None:
        return list_kernels()
    if name.endswith(".py"):
        if not (found := kernels_from(name)):
            raise NotFoundError(f"{name} registers no kernels when it is imported")
        return found
    try:
        return list_kernels(name)
    except NotFoundError:
        if found := [kernel for kernel in list_kernels() if _matches(kernel, name)]:
            return found
        raise


def _matches(kernel: Kernel, pattern: str) -> bool:
    return kernel.name == pattern or fnmatchcase(kernel.name, pattern) or fnmatchcase(kernel.op, pattern)


def op_named(name: str) -> str:
    """`name` itself, unless it is a file: then its one op, gradient ops aside."""
    if not name.endswith(".py"):
        return name
    ops = {kernel.op: kernel.schema for kernel in kernels_named(name)}
    gradients = {op.grad for op in ops.values()}
    if len(forward := [each for each in ops if each not in gradients]) != 1:
        raise NotFoundError(f"{name} has kernels of {', '.join(ops)}; name one of these, and add --import {name}")
    return forward[0]


def files_among(imports: Sequence[str] | None, *names: str) -> list[str]:
    return [*(imports or ()), *(name for name in names if name.endswith(".py"))]


def function_for(op: str, role: str, given: str | None, files: Sequence[str]) -> Callable[..., Any] | None:
    """The one that the option --ROLE names; or else OP_ROLE, if one of the files has it and it is no kernel."""
    if given is None:
        found = _first_in(files, f"{op}_{role}")
        is_kernel = isinstance(found, Kernel | Op) or any(each.function is found for each in list_kernels(op))
        return None if is_kernel else found
    module, _, name = given.replace("::", ":").rpartition(":")
    if (found := _first_in([module] if module else files, name)) is not None:
        return found
    with suppress(ImportError, AttributeError, ValueError):
        if callable(dotted := pkgutil.resolve_name(given)):
            return dotted  # type: ignore[no-any-return]
    raise InvalidArgumentError(f"--{role} {given} names no function; write it as FILE.py:FUNCTION, or as torch.tanh")


def _first_in(files: Sequence[str], name: str) -> Callable[..., Any] | None:
    return next(filter(callable, (getattr(load(file), name, None) for file in files)), None)
