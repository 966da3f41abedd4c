"""Threads, the GIL and forks."""

import sys
import threading
from unittest import mock

import pytest
import torch

import phi
from phi.kernels.cpu import generated
from phi.kernels.cpu.generated import LARGE_FROM, THREADED_FROM
from phi.kernels.cpu.jit.team import CHUNK, HELP_FROM
from phi.kernels.cpu.threads import openmp
from phi.registry.plan.cache import cache
from tests.adam_support import PRECISIONS, adam_arguments, assert_state, cloned, expected_step
from tests.radam_support import SCALARS, radam_arguments
from tests.support import fresh_python, python, same_bits, threads

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /proc and torch's libgomp")


@pytest.mark.parametrize("numel", [THREADED_FROM, 2 * CHUNK + 1, 3 * HELP_FROM + 77])
@pytest.mark.parametrize("kind", ["float32", "bfloat16_own_moments", "radam"])
def test_the_result_does_not_depend_on_the_thread_count(isa, kind, numel):
    if kind == "radam":
        op, start = "radam_", radam_arguments((numel,), "cpu", shaped=SCALARS)
    else:
        op, start = "adamw_", adam_arguments((numel,), "cpu", **PRECISIONS[kind])
    results = []
    for count in (1, 2, 3, 20):
        with threads(count):
            results.append([each for each in phi.run(op, **cloned(start)) if each is not None])
    assert all(same_bits(*pair) for result in results for pair in zip(result, results[0], strict=True))


@pytest.mark.parametrize("numel", [LARGE_FROM, LARGE_FROM + 1023, LARGE_FROM + 1024, LARGE_FROM + 4099])
@pytest.mark.parametrize("kind", ["float64", "bfloat16_own_moments"])
def test_the_order_of_the_steps_does_not_matter(isa, kind, numel):
    start, results = adam_arguments((numel,), "cpu", **PRECISIONS[kind]), []
    for interleave, count in ((False, 1), (True, 1), (True, 3)):
        with mock.patch.object(generated, "confuses_addresses", return_value=interleave) as asked, threads(count):
            cache.invalidate()
            results.append(phi.run("adamw_", **cloned(start))[:3])
        asked.assert_called_once()
    cache.invalidate()
    assert all(same_bits(*pair) for result in results for pair in zip(result, results[0], strict=True))


def test_threads_that_help_each_other_step_each_element_once():
    with threads(4):
        arguments = adam_arguments((4 * HELP_FROM + 5,), "cpu")
        for _ in range(5):
            expected = expected_step(arguments)
            phi.run("adamw_", **arguments)
            assert_state(arguments, expected)


@pytest.mark.slow
@on_linux
def test_runs_on_torchs_own_threads_and_keeps_them():
    """NumPy makes the arrays, so that phi's first call is what starts the pool."""
    script = """
import os, numpy as np, phi, torch
def step(numel):
    arrays = {name: np.ones(numel, "float32") for name in ("param", "grad", "moment1", "moment2")}
    phi.run("adamw_", **arrays, learning_rate=0.1, beta1_pow=np.array(0.9), beta2_pow=np.array(0.9))
def tasks():
    return set(os.listdir("/proc/self/task"))
torch.set_num_threads(24)
step(10)
before = tasks()
step(1 << 20)
pool = tasks()
for numel in (1 << 14, 1 << 20):
    torch.ones(1 << 20).sum()
    step(numel)
print(len(pool - before), tasks() == pool)
"""
    assert openmp() is not None
    assert fresh_python("-c", script).stdout.split() == ["23", "True"]


@pytest.mark.slow
@on_linux
def test_a_smaller_team_than_asked_for_does_all_the_work():
    script = """
import phi
from tests.adam_support import *
torch.set_num_threads(8)
for numel in (20_000, 2_200_000):
    arguments = adam_arguments((numel,), "cpu")
    expected = expected_step(arguments)
    phi.run("adamw_", **arguments)
    assert_state(arguments, expected)
print(torch.get_num_threads())
"""
    assert python("-c", script, OMP_THREAD_LIMIT="3").stdout.strip() == "8"


def test_another_thread_can_watch_a_step_go_by():
    """With the GIL held it could not see the first element done while the last is not."""
    arguments = adam_arguments((1 << 22,), "cpu", beta1=0.0)
    arguments["grad"].fill_(1)
    moment, done, seen = arguments["moment1"].numpy(), threading.Event(), threading.Event()

    def watch():
        while not done.is_set():
            if moment[0] == 1 and moment[-1] == 0:
                seen.set()

    watcher = threading.Thread(target=watch)
    with threads(1):
        watcher.start()
        for _ in range(200):
            moment[0] = 0
            moment[-1] = 0
            phi.run("adamw_", **arguments)
            if seen.is_set():
                break
        done.set()
        watcher.join()
    assert seen.is_set()


FORKS = """
import os, signal, threading, phi
from tests.adam_support import *
from tests.support import same_bits
torch.set_num_threads(4)
arguments = adam_arguments((300_000,), "cpu")  # starts torch's pool
expected = expected_step(arguments)

def in_a_child():
    if not (child := os.fork()):
        signal.alarm(60)
        phi.run("adamw_", **arguments)
        torch.set_num_threads(1)  # torch's own loops would hang
        assert_state(arguments, expected)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

print(in_a_child())  # before phi has loaded LLVM
result = phi.run("adamw", **arguments).param_out
print(in_a_child())

def compile_more():
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        phi.run("adam", **adam_arguments((3,), "cpu", dtype))
compiling = threading.Thread(target=compile_more)
compiling.start()
print(max(abs(in_a_child()) for _ in range(3)))
compiling.join()

loader = torch.utils.data.DataLoader(
    [0, 1], num_workers=2, multiprocessing_context="fork", timeout=60,
    collate_fn=lambda _: phi.run("adamw", **arguments).param_out,
)
print(sum(not same_bits(each, result) for each in loader))
"""


@pytest.mark.slow
@on_linux
def test_a_forked_child_can_run_a_kernel():
    assert python("-c", FORKS).stdout.split() == ["0"] * 4


@on_linux
def test_a_child_can_copy_after_phi_has_started_the_pool():
    script = """
import os, signal, numpy as np, phi, torch
def step(order):
    arrays = {name: np.ones((400, 400), "float32", order) for name in ("param", "grad", "moment1", "moment2")}
    phi.run("adamw_", **arrays, learning_rate=0.1, beta1_pow=np.array(0.9), beta2_pow=np.array(0.9))
    return arrays["param"]
torch.set_num_threads(2)
row_major = step("C")
if not (child := os.fork()):
    signal.alarm(30)
    os._exit(not np.array_equal(step("F"), row_major))
print(os.waitpid(child, 0)[1], torch.get_num_threads())
"""
    assert python("-c", script).stdout.split() == ["0", "2"]


def test_threaded_calls_from_several_threads_at_once():
    start = adam_arguments((3 * CHUNK,), "cpu")
    states = [cloned(start) for _ in range(4)]

    def step(state):
        for _ in range(20):
            phi.run("adamw_", **state)

    callers = [threading.Thread(target=step, args=[state]) for state in states]
    for caller in callers:
        caller.start()
    step(start)
    for caller in callers:
        caller.join()
    assert all(torch.equal(state["param"], start["param"]) for state in states)
