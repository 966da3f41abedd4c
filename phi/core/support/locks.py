"""Locks that stay usable in a forked child."""

import os
import threading
from itertools import takewhile

_locks: list[threading.RLock] = []
_held_for_fork: list[threading.RLock] = []


def fork_safe_lock() -> threading.RLock:
    """A fork waits for it, so that the child finds it free and what it guards whole. It is never collected."""
    lock = threading.RLock()
    _locks.append(lock)
    return lock


def _hold_all() -> None:
    """Never waits for one while it holds another, since other threads may take them in any order."""
    while True:
        locks = list(_locks)
        taken = list(takewhile(lambda lock: lock.acquire(blocking=False), locks))
        if taken == locks:
            _held_for_fork.extend(taken)
            return
        for lock in taken:
            lock.release()
        with locks[len(taken)]:
            pass


def _release_all() -> None:
    held = list(_held_for_fork)
    _held_for_fork.clear()  # before another thread's fork can get them
    for lock in held:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_release_all)
