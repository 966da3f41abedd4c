"""A forked process, such as a worker of a `DataLoader`, would inherit a mode and be slowed by it for nothing."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from phi.core.torch_internals import count_dispatch_modes
from phi.interop.torch_internals import has_foreign_mode

_entered: list[tuple[int, ExitStack, Callable[[], None] | None]] = []


@contextmanager
def in_this_process_only(mode: Any, in_a_child: Callable[[], None] | None) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(mode)
        _entered.append(entry := (threading.get_ident(), stack, in_a_child))
        try:
            yield
        finally:
            _entered.remove(entry)


def _leave_modes() -> None:
    for thread, stack, in_a_child in reversed(_entered):
        if in_a_child is not None:
            in_a_child()
        if thread == threading.get_ident() and count_dispatch_modes() and not has_foreign_mode():
            stack.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_modes)
