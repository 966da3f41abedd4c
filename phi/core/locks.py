"""Locks that stay usable in a forked child."""

import os
import threading


def fork_safe_lock() -> threading.RLock:
    """A fork waits for it, so that the child finds it free and what it guards whole. It is never collected."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
