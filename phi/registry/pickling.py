"""Pickle an op or a kernel as its place in the registry, since its function is often a closure."""

import copyreg
import importlib
import sys
from contextlib import suppress
from typing import Any, NoReturn, cast

from phi.core.errors import NotFoundError
from phi.core.layout import Layout
from phi.core.place import Backend
from phi.registry.define.kernel import Kernel, as_dtypes
from phi.registry.define.op import Op
from phi.registry.define.table import find_definition, list_kernels, registered


class _AbsentKernel(Kernel):
    """Describes a kernel that another process had, so that a plan from there can still be read."""

    op = name = source = ""

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotFoundError(f"the kernel {self.name} of {self.op} was unpickled, and is not registered here")


def _identity(kernel: Kernel) -> tuple[Any, ...]:
    key = str(kernel.backend), str(kernel.layout), tuple(map(str, kernel.dtypes))
    return kernel.op, kernel.name, *key, kernel.priority


def restore(source: str, *identity: Any) -> Kernel:
    """Users' pickles name this function, so its module, name and parameters must stay."""
    for kernel in list_kernels():
        if kernel.name == identity[1] and _identity(kernel) == identity:
            return kernel
    op, name, backend, layout, dtypes, priority = identity
    absent = object.__new__(_AbsentKernel)
    absent.op, absent.name, absent.source, absent.priority = op, name, source, priority
    absent.backend, absent.layout, absent.dtypes = Backend(backend), Layout(layout), as_dtypes(dtypes)
    return absent


def restore_after(modules: tuple[str, ...], *identity: Any) -> Kernel:
    """Likewise. A new process may not have imported the modules that register it."""
    _import(modules)
    return restore(*identity)


def restore_op(name: str, modules: tuple[str, ...]) -> Op:
    """Likewise."""
    _import(modules)
    try:
        return find_definition(name).op
    except NotFoundError:
        raise NotFoundError(
            f"the op {name} was unpickled, but is not defined in this process; define it first, or at the top level of "
            f"a module that can be imported (it came from {', '.join(modules)})"
        ) from None


def _import(modules: tuple[str, ...]) -> None:
    for name in modules:
        if name not in sys.modules:
            with suppress(ModuleNotFoundError):  # this process may define it elsewhere
                importlib.import_module(name)


def _modules_of(op: Op) -> tuple[str, ...]:
    """Those that define it, its gradient ops and their kernels."""
    table, chain_of_ops = registered(), [op]
    while following := [each for each in table if each.name == chain_of_ops[-1].grad and each not in chain_of_ops]:
        chain_of_ops += following
    entries: list[Any] = [*chain_of_ops, *(kernel for each in chain_of_ops for kernel in table.get(each, ()))]
    modules = (getattr(entry.function, "__module__", None) for entry in entries)
    return tuple(dict.fromkeys(name for name in modules if name and name.partition(".")[0] != "phi"))


copyreg.pickle(Op, lambda op: (restore_op, (op.called_as, _modules_of(op))))
copyreg.pickle(Kernel, lambda kernel: (restore_after, (_modules_of(kernel.schema), kernel.source, *_identity(kernel))))
copyreg.pickle(cast(Any, _AbsentKernel), lambda kernel: (restore, (kernel.source, *_identity(kernel))))
