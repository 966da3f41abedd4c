"""Find where one step ends and the next begins, and time a few of them. So memory stays bounded."""

import threading

import torch

from phi.core.torch_internals import is_capturing
from phi.debug.step.window import Window
from phi.debug.torch_internals import running_node
from phi.debug.watching.sites import Found

# The last of these that is taken is reported: the first steps compile, tune and allocate.
TIMED_STEPS = (2, 8)
MOST_OPS = 100_000
OPS_IN_UNSEEN_WORK = 1000  # a guess, for the room that a profile of it takes


class Steps:
    """A step runs from the end of one update to that of the next, so it has the loading of its batch.

    That an update has ended is known only once autograd starts on a new graph. So a window opens early and closes late.
    """

    def __init__(self) -> None:
        self._thread: int | None = threading.get_ident()
        self._has_backward = self._has_update = self._is_in_backward = False
        self._finished = self._opened_for = 0
        self._start: int | None = None  # among the open window's marks, that of its step
        self.timed: Window | None = None
        self.open: Window | None = None

    @property
    def count(self) -> int:
        return self._finished + self._has_update

    def may_turn(self) -> bool:
        """Whether this op may be the first of a step's backward pass, or of its update."""
        return not self._has_update and (running_node() is None) == self._has_backward

    def advance(self, found: Found, is_outermost: bool, ops: int) -> None:
        """Before an op."""
        is_backward, updates = found.node is not None, found.site.updates
        self._has_backward |= is_backward
        self._has_update |= updates and self._has_backward
        if (window := self.open) is not None:
            window.ops += ops
            window.backward_passes += is_backward and not self._is_in_backward
        self._is_in_backward = is_backward or (self._is_in_backward and not found.has_grown)
        if is_backward or not is_outermost:
            return
        following = self._finished + 2
        is_due = self._has_update and not window and following in TIMED_STEPS and following > self._opened_for
        if is_due and self._may_switch_profiler():
            self.open, self._opened_for = Window(), following
        if self._has_update and found.has_grown and not updates:
            if self._may_switch_profiler():
                self._turn()
        elif window and window.ops > MOST_OPS:
            if self._may_switch_profiler():
                window.is_cut_short = True
                self.finish()
        elif window and not window.profile and torch.cuda.is_initialized() and self._may_switch_profiler():
            self.open, self._start = Window(), self._start and 0  # anew, now that there is a GPU to profile

    def finish(self) -> None:
        """Close the open window. It is kept if it has a whole step, or if there is nothing better."""
        window, start, self.open, self._start = self.open, self._start, None, None
        if window is None:
            return
        window.close()
        if start is not None and (self._has_update or window.is_cut_short):
            end = len(window.marks) if window.is_cut_short else window.end_of_update() + 2
            window.marks, window.step, self.timed = (
                window.marks[start : max(end, start + 2)],
                self._finished + 1,
                window,
            )
        self.timed = self.timed or window

    def abandon(self) -> None:
        """In a forked process, to which the profiler does not belong."""
        self._thread = self.open = None

    def _turn(self) -> None:
        if self._start is not None:
            self.finish()
        self._has_backward = self._has_update = False
        self._finished += 1
        if (window := self.open) is not None:
            self._start, window.ops, window.has_compiled = min(window.end_of_update(), len(window.marks) - 2), 0, False

    def _may_switch_profiler(self) -> bool:
        """It belongs to one thread, and waits for the GPU."""
        return threading.get_ident() == self._thread and not (torch.cuda.is_initialized() and is_capturing())
