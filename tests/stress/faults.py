"""Ways to stop phi in the middle of its work."""

import gc
import inspect
import itertools
import os
import random
import sys
import threading
import traceback
from collections import Counter
from contextlib import contextmanager

import torch

import phi

_PACKAGE = os.path.dirname(phi.__file__) + os.sep
_ALLOCATING = {
    *["empty", "empty_like", "empty_strided", "new_empty", "full", "ones", "randn", "pad", "to", "float", "clone", "mm"]
}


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


class Stop:
    """A block in which one `error` is raised, as a site is reached for the nth time. Without a site it counts them."""

    def __init__(self, error, site=None, nth=0):
        self._error, self._site, self._nth = error, site, nth
        self.reached, self.has_raised = Counter(), False

    def __repr__(self):
        code, _, line, event = self._site or (None,) * 4
        return f"{self._error.__name__} at {code and code.co_filename}:{line}, {event} {self._nth}"

    def __enter__(self):
        if self._error is not KeyboardInterrupt:  # signals come to the main thread only
            threading.setprofile(self._watch)
        self._had_grad = torch.is_grad_enabled()
        sys.setprofile(self._watch)
        return self

    def __exit__(self, kind, error, _):
        sys.setprofile(None)
        threading.setprofile(None)
        torch.set_grad_enabled(self._had_grad)  # as in any program, `no_grad` may be kept from its exit
        self.has_raised = kind is self._error
        return self.has_raised

    def _watch(self, frame, event, function):
        if self._error is KeyboardInterrupt:
            is_site = _may_get_a_signal(frame, event)
        else:
            is_site = event == "c_call" and function.__name__ in _ALLOCATING and not _is_under_triton(frame)
        if is_site:
            at = frame if _is_phis(frame) or event != "call" else frame.f_back
            self.reached[site := (at.f_code, at.f_lasti, at.f_lineno, event)] += 1
            if site == self._site and self.reached[site] == self._nth:
                raise self._error


def stops(error, most):
    """The first block runs to its end. Each other one stops at a site that it reached, for the first or last time."""
    yield (counting := Stop(error))
    places = [(site, nth) for site, count in counting.reached.items() for nth in sorted({1, count})]
    rng = random.Random(0)
    for site, nth in places if os.environ.get("STOP_EVERYWHERE") else rng.sample(places, min(most, len(places))):
        yield Stop(error, site, nth)


def _is_phis(frame):
    return frame is not None and frame.f_code.co_filename.startswith(_PACKAGE)


def _is_under_triton(frame):
    """Its interpreter stands for a kernel, which allocates nothing."""
    return any(each.f_globals.get("__name__", "").startswith("triton.") for each, _ in traceback.walk_stack(frame))


def _may_get_a_signal(frame, event):
    """Python looks for one as a function starts, and when one that is written in C has returned."""
    if event == "call":
        code = frame.f_code  # Python ignores what a finalizer raises
        is_final = code.co_flags & inspect.CO_GENERATOR or "weakref" in code.co_filename or code.co_name == "__del__"
        return (_is_phis(frame) or _is_phis(frame.f_back)) and not is_final
    return event == "c_return" and _is_phis(frame)


@contextmanager
def gpu_memory_for(nbytes):
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
