import os

import pytest

from tests.support import python


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_for_locks_that_are_taken_in_any_order():
    script = """
import os, signal, threading, time
from phi.core.support.locks import fork_safe_lock
signal.alarm(60)
locks = fork_safe_lock(), fork_safe_lock()
for outer, inner in (locks, locks[::-1]):
    inside, done = threading.Event(), []
    def nest():
        with outer:
            inside.set()
            time.sleep(0.1)
            with inner:
                done.append(True)
    threading.Thread(target=nest).start()
    inside.wait()
    if not (child := os.fork()):
        os._exit(not (done and all(lock.acquire(blocking=False) for lock in locks)))
    print(os.waitpid(child, 0)[1])
"""
    assert python("-c", script).stdout.split() == ["0", "0"]
