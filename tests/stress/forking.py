"""A program for `test_forks.py`. A child that hangs is ended by its alarm."""

import os
import signal
import threading

import torch

import phi
from tests.optim_support import assert_same
from tests.stress.faults import on_entering_phi
from tests.stress.workloads import arithmetic, assert_equal, new_optimizer, steps, sums, values

# Under the table's lock, the flags', LLVM's and the recorder's; in lazy attributes; and in a replay.
STOPS = ("_insert", "_publish", "kernel_module", "Recorder._publish", "Call.metas", "wiring_of", "Repeat.run")


def everything(factor):
    with phi.flags(disabled_kernels=f"none_{factor}"), phi.trace():

        @phi.elementwise
        def stretched(x, *, by: int):
            return x * by

        x = values("cpu", 8)
        assert torch.equal(stretched(x, by=factor), x * factor)
        assert phi.run("multiply", x.requires_grad_(), x).grad_fn
        return [tensor for workload in (arithmetic, sums, steps) for tensor in workload("cpu", 8, 0)]


def status_of_child(work):
    if not (child := os.fork()):
        signal.alarm(30)
        try:
            work()
        except BaseException:
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def fork_while_another_thread_is_in(function, factor, expected):
    arrived, forked = threading.Event(), threading.Event()

    def linger(code):
        if code.co_qualname == function and not arrived.is_set():
            arrived.set()
            forked.wait(0.1)  # a fork waits for a lock's holder

    def work():
        with on_entering_phi(linger):
            everything(factor)

    (thread := threading.Thread(target=work)).start()
    assert arrived.wait(30), function
    status = status_of_child(lambda: assert_equal(everything(-factor), expected))
    forked.set()
    thread.join()
    return status


class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, seed):
        return sums("cpu", 1 << 14, seed)


def main():
    expected = everything(1)
    for factor, function in enumerate(STOPS, 2):
        print(function, fork_while_another_thread_is_in(function, factor, expected))

    wanted = list(map(Batches().__getitem__, range(2)))  # large enough to start torch's threads
    loader = torch.utils.data.DataLoader(Batches(), None, num_workers=2, multiprocessing_context="fork", timeout=30)
    for found, tensors in zip(loader, wanted, strict=True):
        assert_equal(found, tensors)

    shared, twin = new_optimizer("cpu"), new_optimizer("cpu")
    shared.step()
    for param, state in shared.state.items():
        for tensor in (param, *state.values()):
            tensor.share_memory_()
    shared.step()
    print("shared memory", status_of_child(shared.step))
    for _ in range(3):
        twin.step()
    assert_same(shared, twin)


if __name__ == "__main__":
    main()
