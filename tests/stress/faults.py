"""Ways to stop phi in the middle of its work."""

import inspect
import itertools
import os
import sys
from contextlib import contextmanager

import phi

_PACKAGE = os.path.dirname(phi.__file__) + os.sep


@contextmanager
def on_entering_phi(react):
    """Calls `react(code)` as this thread starts any function of phi's. There Python also delivers signals."""

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(_PACKAGE):
            react(frame.f_code)

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def functions_entered(work):
    """Each once. Generators are left out, since Python ignores what one raises as it is closed."""
    entered = {}
    with on_entering_phi(entered.setdefault):
        work()
    return [code for code in entered if not code.co_flags & inspect.CO_GENERATOR]


def raising_at(function, error, skip=0):
    """`function` is a code object or a qualified name."""
    matches = itertools.count()

    def react(code):
        if function in (code, code.co_qualname) and next(matches) == skip:
            raise error

    return on_entering_phi(react)
