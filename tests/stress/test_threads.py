"""Many threads at once get the results that one would."""

import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import phi
from phi.core.torch_internals import keep_gpu_busy
from phi.registry.plan.cache import cache
from tests.optim_support import assert_same, params_of
from tests.stress.faults import on_entering_phi
from tests.stress.workloads import WORKLOADS, assert_equal, new_optimizer, values
from tests.support import EMULATED, add_axpy_kernel

THREADS, TURNS = (2, 1) if EMULATED else (4, 6)


def together(work):
    """`work(number)` on each thread, with a switch between them at nearly every line."""
    start, interval = threading.Barrier(THREADS), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda number: (start.wait(), work(number))[1], range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


@contextmanager
def meanwhile(function, action):
    """Another thread does `action` just as this one first enters `function`."""
    pending = [action]

    def react(code):
        if code.co_qualname == function and pending:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(pending.pop()).result()

    with on_entering_phi(react):
        yield
    assert not pending


@pytest.mark.parametrize("workload", WORKLOADS)
def test_on_the_same_plans(place, workload):
    expected = [workload(place, 8, seed) for seed in range(THREADS)]
    for wanted, turns in zip(expected, together(lambda n: [workload(place, 8, n) for _ in range(TURNS)]), strict=True):
        for found in turns:
            assert_equal(found, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_while_flags_kernels_and_traces_come_and_go(where, axpy):
    def work(number):
        results = []
        for workload in WORKLOADS * 3:
            kernel = add_axpy_kernel(axpy, f"of_thread_{number}", priority=number)
            with phi.flags(disabled_kernels=f"none_{number}"), phi.trace() as trace:
                results += workload(where, 8 + number, number)
            phi.unregister(kernel)
            assert threading.current_thread().name in {event.thread for event in trace.events}
        return results

    for number, found in enumerate(together(work)):
        assert_equal(found, [x for workload in WORKLOADS * 3 for x in workload(where, 8 + number, number)])


@pytest.mark.usefixtures("restored_registry")
def test_cold_compiles(place):
    @phi.elementwise
    def stretched(x, *, by: int):
        return x * by

    x = values(place, 8)
    for number, found in enumerate(together(lambda number: [stretched(x, by=7), stretched(x, by=number)])):
        assert_equal(found, [x * 7, x * number])


@pytest.mark.parametrize("dtypes", [["float32"], ["float32", "float64"]])
def test_a_kernel_is_replaced_while_a_call_is_planned(axpy, dtypes):
    add_axpy_kernel(axpy, "old", dtypes=dtypes)
    with meanwhile("select", lambda: add_axpy_kernel(axpy, "new", replace=True)):
        assert phi.run(axpy, torch.ones(1), torch.ones(1)) == 2


@pytest.mark.usefixtures("restored_registry")
def test_an_op_is_reloaded_while_a_call_is_planned():
    def define():
        @phi.register_op("reloaded")
        def reloaded(x: phi.TensorMeta, y: phi.TensorMeta, *, alpha: float = 1.0):
            return x

    define()
    add_axpy_kernel("reloaded")
    with meanwhile("make_plan", define):
        assert phi.run("reloaded", torch.ones(1), torch.ones(1)) == 2


def test_state_outlives_the_cpu_kernel_that_writes_it():
    optimizer, alive = new_optimizer("cpu"), []
    optimizer.step()
    watched = [weakref.ref(state["exp_avg"]) for state in optimizer.state.values()]

    def drop_the_state():
        optimizer.state.clear()
        alive.extend(each() for each in watched)

    with meanwhile("Repeat.run", drop_the_state):
        optimizer.step()
    assert [each is not None for each in alive] == [True] * 3


@pytest.mark.cuda
@pytest.mark.parametrize("workload", WORKLOADS)
def test_on_streams_of_their_own(workload):
    expected = [workload("cuda", 5000, seed) for seed in range(THREADS)]
    torch.cuda.synchronize()
    cache.invalidate()

    def work(number):
        turns = []
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            for _ in range(20):
                turns.append(workload("cuda", 5000, number))
        stream.synchronize()
        return turns

    for wanted, turns in zip(expected, together(work), strict=True):
        for found in turns:
            assert_equal(found, wanted)


@pytest.mark.cuda
def test_replays_that_run_far_ahead_of_their_streams():
    def train(number, cycles):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            optimizer = new_optimizer("cuda", seed=number, max_grad_norm=1.0)
            params = params_of(optimizer)
            grads = [[param.grad * turn for param in params] for turn in range(100)]
            optimizer.step()
            keep_gpu_busy(cycles)
            for turn in grads:
                for param, grad in zip(params, turn, strict=True):
                    param.grad = grad
                optimizer.step()
        stream.synchronize()
        return optimizer

    expected = [train(number, 1) for number in range(THREADS)]
    for found, wanted in zip(together(lambda number: train(number, 300_000_000)), expected, strict=True):
        assert_same(found, wanted)
