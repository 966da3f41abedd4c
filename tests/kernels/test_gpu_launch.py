"""Streams, graphs, threads and cold caches."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import phi
from phi.registry.execute import shortcut
from phi.registry.plan.cache import cache
from tests.adam_support import STATE, adam_arguments, assert_state, cloned, expected_step
from tests.support import EMULATED, HOST_ISAS, fresh_python, python, same_bits


def all_on_gpu(numel=5000, device="cuda"):
    scalars = {
        "learning_rate": torch.tensor(0.05, dtype=torch.float64, device=device),
        "skip_update": torch.tensor(False, device=device),
    }
    return adam_arguments((numel,), device, **scalars)


@pytest.mark.parametrize("numel", [4095, 4096, 5000 if EMULATED else 2**24 + 5])
def test_no_block_sees_an_advanced_power(gpu, numel):
    """Equal elements must end equal, however many blocks and warps there are, and in whatever order they run."""
    arguments = adam_arguments((numel,), gpu)
    for name in ("param", "grad", "moment1", "moment2"):
        arguments[name].fill_(0.5)
    steps = 3 if EMULATED else 500
    for _ in range(steps):
        phi.run("adamw_", **arguments)
    assert arguments["param"].min() == arguments["param"].max() < 0.5
    assert arguments["beta2_pow"].item() == pytest.approx(0.999 ** (3 + steps), rel=1e-5)


@pytest.mark.slow
@pytest.mark.no_sanitizer("it compiles in other processes")
def test_first_call_on_a_cold_cache_steps_once(gpu, tmp_path):
    script = f"""
import phi
from tests.adam_support import *
arguments = adam_arguments((3000,), {gpu!r})
expected = expected_step(arguments)
phi.run("adamw_", **arguments)
assert_state(arguments, expected)
print(phi.explain("adamw_", **arguments).kernel.name)
"""
    done = python("-c", script, TRITON_CACHE_DIR=str(tmp_path), FLAGS_emulate_gpu=str(EMULATED))
    assert done.stdout.strip() == "adamw_triton"


def test_threads_step_their_own_state(device):
    states = [adam_arguments((1500,), device, learning_rate=0.01 * (index + 1)) for index in range(4)]
    alone = [cloned(state) for state in states]

    def step(state):
        for _ in range(5 if EMULATED else 200):
            phi.run("adamw_", **state)

    for state in alone:
        step(state)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(step, states))
    assert all(same_bits(ours["param"], theirs["param"]) for ours, theirs in zip(states, alone, strict=True))


@pytest.mark.filterwarnings("ignore::phi.FallbackWarning")
def test_falls_back_to_the_cpu_kernel(gpu):
    arguments = adam_arguments((9,), gpu)
    expected = expected_step(arguments)
    with phi.flags(disabled_kernels="*_triton"), phi.trace() as trace:
        result = phi.run("adamw", **arguments)
        phi.run("adamw_", **arguments)
    assert [(event.kernel.name, event.fallback) for event in trace.events] == [(f"adamw_{HOST_ISAS[0]}", True)] * 2
    assert result.param_out.device == result.beta1_pow_out.device == arguments["param"].device
    assert_state(result, expected)
    assert_state(arguments, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("device_of_param", ["cpu", "cuda"])
def test_host_and_gpu_tensors_in_one_call(device_of_param):
    arguments = adam_arguments((9,), device_of_param)
    other = "cuda" if device_of_param == "cpu" else "cpu"
    arguments |= {name: arguments[name].to(other) for name in ("grad", "moment1", "beta1_pow")}
    expected = expected_step(arguments)
    phi.run("adamw_", **arguments)
    assert_state(arguments, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("compatible", [False, True])
def test_runs_on_the_current_stream(compatible):
    arguments, late_grad = all_on_gpu(), torch.randn(5000, device="cuda")
    expected = cloned(arguments) | {"grad": late_grad}
    with phi.flags(use_accuracy_compatible_kernel=compatible):
        phi.run("adamw_", **expected)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)  # on any other stream, the step would run before its grad arrives
            arguments["grad"].copy_(late_grad)
            phi.run("adamw_", **arguments)
    torch.cuda.synchronize()
    assert all(same_bits(arguments[name], expected[name]) for name in STATE if name in arguments)


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_gpu_that_is_not_current():
    arguments = all_on_gpu(device="cuda:1")
    expected = expected_step(arguments)
    phi.run("adamw_", **arguments)
    assert torch.cuda.current_device() == 0
    assert_state(arguments, expected)


@pytest.mark.cuda
def test_switches_to_the_tensors_gpu(monkeypatch, request):
    """With one GPU, pretend that another is current."""
    current = mock.Mock(return_value=0)
    monkeypatch.setitem(shortcut._NAMES, "current_gpu", current)
    monkeypatch.setitem(shortcut._NAMES, "on_gpu", switch := mock.Mock(wraps=torch.cuda.device))
    monkeypatch.setattr(shortcut, "_printed", shortcut._printed.__wrapped__)
    cache.invalidate()
    request.addfinalizer(cache.invalidate)
    arguments = all_on_gpu()
    phi.run("adamw_", **arguments)
    expected = expected_step(arguments)
    current.side_effect = [1, 0]
    phi.run("adamw_", **arguments)
    switch.assert_called_once_with(0)
    assert_state(arguments, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("compatible", [False, True])
@pytest.mark.parametrize("op", ["adamw", "adamw_"])
def test_does_not_wait_for_the_gpu(op, compatible):
    arguments = all_on_gpu() | {"learning_rate": torch.tensor(0.05, device="cuda")}
    with phi.flags(use_accuracy_compatible_kernel=compatible):
        phi.run(op, **arguments)
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        torch.cuda.set_sync_debug_mode("error")
        try:
            phi.run(op, **arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not torch.cuda.current_stream().query()


@pytest.mark.cuda
@pytest.mark.parametrize("compatible", [False, True])
def test_graph_replays_read_the_new_rate_and_skip(compatible):
    arguments = all_on_gpu()
    eager, graph = cloned(arguments), torch.cuda.CUDAGraph()
    with phi.flags(use_accuracy_compatible_kernel=compatible):
        with torch.cuda.graph(graph):
            phi.run("adamw_", **arguments)
        for rate, skip in ((0.1, False), (0.2, True), (0.01, False)):
            for state in (arguments, eager):
                state["learning_rate"].fill_(rate)
                state["skip_update"].fill_(skip)
            graph.replay()
            phi.run("adamw_", **eager)
    assert all(same_bits(arguments[name], eager[name]) for name in STATE if name in arguments)
    assert arguments["beta1_pow"].item() == pytest.approx(0.9**5)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["beta1_pow", "learning_rate", "skip_update", "moment1"])
def test_capture_refuses_state_on_the_host(name):
    arguments = all_on_gpu()
    arguments[name] = arguments[name].cpu()
    phi.run("adamw_", **arguments)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        arguments["grad"].mul_(1)
        with pytest.raises(phi.InvalidArgumentError, match=f"{name} is on the host"):
            phi.run("adamw_", **arguments)


@pytest.mark.cuda
def test_new_sizes_and_numbers_do_not_compile():
    for numel in (16, 8192):  # one block, and several
        phi.run("adamw_", **adam_arguments((numel,), "cuda"))
    with mock.patch("triton.compile", side_effect=AssertionError("compiled again")):
        for numel in (1, 17, 4096, 4097, 100_000):
            arguments = adam_arguments((numel,), "cuda", learning_rate=1 / (numel + 9), beta1=0.5, coeff=1, epsilon=0)
            expected = expected_step(arguments)
            phi.run("adamw_", **arguments)
            assert_state(arguments, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("direct", [True, False])
def test_driver_launch_is_used_and_tritons_own_can_stand_in(direct):
    from triton.compiler import CompiledKernel

    from phi.kernels.gpu.loops import launchers

    arguments = all_on_gpu()
    with mock.patch.object(launchers, "direct_launch", launchers.direct_launch if direct else lambda *_: None):
        cache.invalidate()
        phi.run("adamw_", **arguments)
        expected = expected_step(arguments)
        with mock.patch.object(
            CompiledKernel, "__getitem__", autospec=True, side_effect=CompiledKernel.__getitem__
        ) as own:
            phi.run("adamw_", **arguments)
    cache.invalidate()
    assert own.call_count == (0 if direct else 2)
    assert_state(arguments, expected)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "fails", [False, pytest.param(True, marks=pytest.mark.no_sanitizer("a launch fails on purpose"))]
)
def test_a_new_threads_first_launch(fails):
    from triton.compiler import CompiledKernel

    from phi.kernels.gpu.loops import cuda_driver

    arguments = all_on_gpu(100)
    phi.run("adamw_", **arguments)
    expected = expected_step(arguments)

    def drop_context(_):
        cuda_driver._driver().cuCtxSetCurrent(None)

    with (
        mock.patch.object(cuda_driver, "_ensure_context", drop_context) if fails else nullcontext(),
        mock.patch.object(CompiledKernel, "__getitem__", autospec=True, side_effect=CompiledKernel.__getitem__) as own,
        ThreadPoolExecutor(1) as pool,
    ):
        pool.submit(phi.run, "adamw_", **arguments).result()
    assert own.called == fails
    assert_state(arguments, expected)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize(("numel", "launches"), [(4096, 1), (4097, 2)])
@pytest.mark.no_sanitizer("the profiler cannot attach beside it")
def test_the_profiler_sees_each_launch(numel, launches):
    arguments = all_on_gpu(numel)
    phi.run("adamw_", **arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        phi.run("adamw_", **arguments)
        torch.cuda.synchronize()
    assert [event.name for event in profile.events()].count("flat_loop") == launches


@pytest.mark.cuda
@pytest.mark.parametrize("in_a_graph", [False, True])
@pytest.mark.parametrize("side", [64, 2048])
def test_a_loop_that_starts_early_keeps_the_streams_order(side, in_a_graph):
    """Each step reads what the last wrote, at its far end first, and overwrites what the last read."""
    x, ones = torch.zeros(side, side, device="cuda"), torch.ones(side, side, device="cuda")
    pinned, total = torch.ones(1).pin_memory(), torch.zeros((), dtype=torch.float64, device="cuda")

    def steps():
        for _ in range(20):
            phi.run("add_", x, ones)
            x.add_(1)
            ones[-1, -1:].zero_().copy_(pinned, non_blocking=True)
            phi.run("add_", x.T, ones)
            phi.run("add_", total, phi.run("sum", x[-1]))
            phi.run("add_", total, phi.run("sum", phi.run("sum", x, axis=0), dtype="float64"))

    steps()
    again = steps
    if in_a_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            steps()
        again = graph.replay
    for _ in range(9):
        torch.cuda._sleep(20_000_000)  # so that the launches are queued, and follow each other closely
        again()
    assert (x.min().item(), x.max().item()) == (600, 600)
    assert total.item() == sum(range(3, 601, 3)) * (side + side * side)


FIRST_CALL = """
import torch, phi
x = torch.ones(4, device="cuda")
try:
    phi.run("add_", x, x)
except phi.UnsupportedError as error:
    print(error)
with phi.flags(disabled_kernels="*_triton"):
    print(phi.run("add_", x, x).tolist())
"""


@pytest.mark.cuda
@pytest.mark.no_sanitizer("it runs in other processes")
@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"TRITON_INTERPRET": "1"}, "TRITON_INTERPRET is set"),
        ({"PATH": "/nowhere"}, "Triton needs a C compiler, but neither gcc nor clang"),
        ({"CC": "no-such-cc"}, "Triton needs a C compiler, but CC is 'no-such-cc'"),
        ({"CC": "false"}, "Triton's C compiler has failed"),
    ],
    ids=str,
)
def test_a_triton_that_cannot_run_says_why_and_what_else_works(variables, cause, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    variables = variables | {"TRITON_STORE_BINARY_ONLY": "1"}  # without its PTX, a binary is left to Triton's launch
    message, result = fresh_python("-c", FIRST_CALL, TRITON_CACHE_DIR=str(tmp_path), **variables).stdout.splitlines()
    assert cause in message
    assert result == str([2.0] * 4)


@pytest.mark.cuda
@pytest.mark.no_sanitizer("it runs in another process")
def test_no_c_compiler_is_needed(tmp_path):
    done = fresh_python("-c", FIRST_CALL, TRITON_CACHE_DIR=str(tmp_path), CC="false")
    assert done.stdout.splitlines() == [str([4.0] * 4)]
