"""Pickle a kernel as its place in the registry, since its function is often a closure."""

import copyreg
from typing import Any, NoReturn

from phi.core.errors import NotFoundError
from phi.core.layout import Layout
from phi.core.place import Backend
from phi.registry.define.kernel import Kernel, as_dtypes
from phi.registry.define.table import list_kernels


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


for _kind in (Kernel, _AbsentKernel):
    copyreg.pickle(_kind, lambda kernel: (restore, (kernel.source, *_identity(kernel))))
