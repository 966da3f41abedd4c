import gc
import inspect
import itertools
import json
import threading
import time
import tracemalloc
import weakref

import pytest
import torch

import phi
from phi import functor as fn
from phi.debug import tally
from tests.support import EMULATED, add_axpy_kernel


def here(lines_down=0):
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + lines_down}"


def test_trace_records_the_callers_line(axpy):
    kernel, x = add_axpy_kernel(axpy), torch.ones(2)
    with phi.trace() as trace:
        line = inspect.currentframe().f_lineno + 1
        phi.run(f"{axpy}_", x, x.clone())
        phi.explain(axpy, x, x)
        with pytest.raises(phi.InvalidArgumentError):
            phi.run(f"{axpy}_", x, x)
    phi.run(axpy, x, x)
    assert [(event.op, event.inplace, event.kernel, event.caller) for event in trace.events] == [
        (axpy, True, kernel, f"{__file__}:{line}")
    ]


def test_traces_nest_and_see_other_threads(axpy):
    add_axpy_kernel(axpy)
    thread = threading.Thread(target=phi.run, args=(axpy, torch.ones(1), torch.ones(1)))
    with phi.trace() as outer:
        with phi.trace() as inner:
            thread.start()
            thread.join()
        phi.run(axpy, torch.ones(1), torch.ones(1))
    assert (len(outer.events), len(inner.events)) == (2, 1)


def test_a_backward_pass_is_traced_to_the_line_that_started_it(device):
    x = torch.ones(3, device=device, requires_grad=True)
    with phi.trace() as trace:
        loss = phi.run("add", x, x.detach()).sum()
        line = loss.backward() or here()
    assert [(event.op, dict(event.aliases)) for event in trace.events] == [("add", {}), ("add_grad", {"dx": "dout"})]
    assert trace.events[1].caller == line


def test_shared_outputs_and_fallbacks_are_recorded(axpy, gpu):
    phi.register_kernel(axpy, backend="CPU", dtypes="float32")(lambda x, y, alpha, out: out.share(y))
    x = torch.ones(4, device=gpu)
    with phi.trace() as trace, pytest.warns(phi.FallbackWarning, match=rf"\(x, y, out\), in the call at {here(1)}"):
        phi.run(axpy, x, x)
    assert (trace.events[0].fallback, trace.events[0].aliases) == (True, {"out": "y"})
    assert "1 fell back, 1 aliased" in str(trace.summary())


def test_time_goes_to_the_part_that_took_it(define_op, axpy, monkeypatch):
    @define_op()
    def outer(x: phi.TensorMeta):
        time.sleep(0.01)
        return x

    @phi.register_kernel(outer.name, backend="CPU", dtypes="float32")
    def calls_another(x, out):
        time.sleep(0.03)
        out.share(phi.run(axpy, x, x))

    @phi.register_kernel(axpy, backend="CPU", dtypes="float32")
    def inner(x, y, alpha, out):
        time.sleep(0.04)
        out.data.zero_()

    monkeypatch.setattr("phi.registry.execute.copying._hook", lambda target, source: time.sleep(0.02))
    with phi.trace() as trace:
        start = time.perf_counter()
        phi.run(outer.name, torch.ones(2, 3).T)
        elapsed = (time.perf_counter() - start) * 1e6
    first, second = (event.times for event in trace.events)
    assert (first.dispatch >= 1e4, first.copy >= 2e4, first.kernel >= 3e4, second.kernel >= 4e4) == (True,) * 4
    assert (first.compile, second.copy) == (0, 0)
    assert sum(first) + sum(second) <= elapsed  # nothing counts twice


@pytest.mark.usefixtures("restored_registry")
def test_each_compile_has_its_cause(device):
    unseen = time.time() % 1
    op = phi.elementwise("fresh")(lambda x: fn.floor(x) * fn.floor(x + 1) - fn.floor(x + unseen))
    x = torch.ones(8, device=device)
    with phi.trace() as trace:
        op(x), op(x[:4]), op(x.half())
    first, again, other = (event.compiles for event in trace.events)
    if "reference" in trace.events[0].kernel.name or EMULATED:
        assert (first, again, other) == ((), (), ())
        return
    assert (len(first), again) == (1, ())
    assert "x: float16" in other[0].cause or "instruction set" in other[0].cause
    assert trace.events[0].times.compile >= first[0].microseconds > 0
    assert other[0].cause in str(trace.summary())


def test_the_summary_ranks_bytes_by_line_and_argument(axpy):
    add_axpy_kernel(axpy)
    small, large = torch.ones(2, 3).T, torch.ones(20, 30).T
    with phi.trace() as trace:
        for _ in range(3):
            often = phi.run(axpy, small, small.contiguous()) is None or here()
        once = phi.run(axpy, large.contiguous(), large) is None or here()
    summary = trace.summary()
    assert [(each.caller, each.argument, each.count, each.nbytes) for each in summary.copies] == [
        (once, "y", 1, 2400),
        (often, "x", 3, 72),
    ]
    assert (summary.calls, summary.copied_bytes) == (4, 2472)
    assert str(summary).index("2.3 KiB  1x") < str(summary).index("72 B  3x")
    assert json.loads(summary.model_dump_json())["copies"][0]["source"]["strides"] == [1, 30]


def test_an_optimizers_steps_are_timed_replays_too():
    params = [torch.ones(3, requires_grad=True) for _ in range(2)]
    optimizer = phi.optim.AdamW([{"params": [each]} for each in params], max_grad_norm=1.0)
    with phi.trace() as trace:
        for _ in range(3):
            sum(params).sum().backward()
            line = optimizer.step() or here()
    assert [event.op for event in trace.events] == ["merged_norm", "merged_adamw"] * 3
    assert {event.caller for event in trace.events} == {line}
    spans = sorted((start, end) for event in trace.events for _, start, end in event.spans())
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))


def test_a_long_run_takes_no_more_memory_and_loses_no_totals(axpy):
    add_axpy_kernel(axpy)
    x = torch.ones(2, 3).T

    def calls(count):
        for _ in range(count):
            phi.run(axpy, x, x)
        gc.collect(0)
        return tracemalloc.get_traced_memory()[0]

    with phi.trace(max_events=10) as trace:
        calls(20)
        tracemalloc.start()
        try:
            assert -calls(20) + calls(300) < 5000
        finally:
            tracemalloc.stop()
    summary = trace.summary()
    assert (len(trace.events), trace.dropped, summary.calls, summary.copied_bytes) == (10, 330, 340, 340 * 48)
    assert "dropped the last 330 calls" in str(summary)


def test_ever_new_shapes_and_lines_are_bounded_too(axpy, monkeypatch):
    monkeypatch.setattr("phi.debug.trace._PLAN_UNITS", 0)
    monkeypatch.setattr(tally, "MAX_SITES", 3)
    add_axpy_kernel(axpy)
    with phi.trace(max_events=40) as trace:
        for size in range(1, 31):
            exec(
                compile("phi.run(axpy, x, x)", f"file{size}", "exec"), {"phi": phi, "axpy": axpy, "x": torch.ones(size)}
            )
    assert len(trace.events) < 10
    assert (trace.summary().calls, len(trace.summary().call_sites)) == (30, 4)


def test_no_call_is_lost_among_threads():
    x = torch.ones(2)
    threads = [threading.Thread(target=lambda: [phi.run("add", x, x) for _ in range(500)]) for _ in range(4)]
    with phi.trace(max_events=100) as trace:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert trace.summary().calls == len(trace.events) + trace.dropped == 2000


def test_it_keeps_no_tensor_and_survives_a_kernel_that_raises(axpy):
    phi.register_kernel(axpy, backend="CPU", dtypes="float32")(lambda x, y, alpha, out: 1 / 0)
    x = torch.ones(2, 3).T
    with phi.trace(torch_copies=True) as trace:
        with pytest.raises(ZeroDivisionError):
            phi.run(axpy, x, x)
        phi.run("add", x, x.contiguous())
    alive, x = weakref.ref(x), None
    gc.collect()
    assert ([event.op for event in trace.events], alive()) == ([axpy, "add"], None)


@pytest.mark.parametrize("traced", [False, True])
def test_kernel_names_show_in_torchs_profiler(axpy, traced):
    add_axpy_kernel(axpy, "my_kernel")
    x = torch.ones(2, 3)
    with torch.profiler.profile() as profiler, phi.trace() if traced else phi.flags():
        phi.run(axpy, x.T, x.T), phi.run("add", x, x), phi.run("merged_norm", [x])
    names = [event.name for event in profiler.events() if event.name.startswith("phi::")]
    built_in = [f"phi::{phi.explain(*call).kernel.name}" for call in (("add", x, x), ("merged_norm", [x]))]
    assert names == [f"phi::transform ({axpy})", "phi::my_kernel", *built_in]


def test_a_chrome_trace_has_slices_that_nest(axpy, tmp_path):
    add_axpy_kernel(axpy, 'a "name"')
    x, param = torch.ones(2, 3), torch.ones(3, requires_grad=True)
    param.grad = torch.ones(3)
    with phi.trace(torch_copies=True) as trace:
        line = phi.run(f"{axpy}_", x.T, x.T.contiguous()) is None or here()
        phi.optim.AdamW([param], max_grad_norm=1.0).step()
    trace.save(tmp_path / "new" / "Trace.JSON")
    slices = [
        each for each in json.loads((tmp_path / "new" / "Trace.JSON").read_text())["traceEvents"] if each["ph"] == "X"
    ]
    assert (slices[0]["name"], slices[0]["args"]["caller"], slices[0]["args"]["copied_bytes"]) == (f"{axpy}_", line, 48)
    assert {'a "name"', "copy", "torch contiguous"} <= {each["name"] for each in slices}
    extents = sorted((round(each["ts"], 3), -round(each["ts"] + each["dur"], 3)) for each in slices)
    for at, (_, end) in enumerate(extents):
        assert all(start >= -end or other >= end for start, other in extents[at + 1 :])
    with pytest.raises(phi.InvalidArgumentError, match=r"\.json.*\.html"):
        trace.save(tmp_path / "trace.txt")


@pytest.mark.cuda
def test_the_gpu_is_timed_on_request_but_not_under_capture(axpy):
    @phi.register_kernel(axpy, backend="GPU", dtypes="float32")
    def slow(x, y, alpha, out):
        torch.cuda._sleep(100_000_000)
        out.data.copy_(x.data)

    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    phi.run(axpy, x, x)
    with phi.trace() as launched:
        phi.run(axpy, x, x)
    with phi.trace(time_gpu=True) as waited:
        phi.run(axpy, x, x)
        with torch.cuda.graph(graph):
            phi.run(axpy, x, x)
    assert waited.events[0].times.kernel > 30_000
    assert ("time_gpu" in str(launched.summary()), "time_gpu" in str(waited.summary())) == (True, False)


@pytest.mark.cuda
def test_a_users_triton_compiles_are_recorded(axpy):
    import triton

    from tests.debug.triton_fill import fill

    @phi.register_kernel(axpy, backend="GPU", dtypes="float32")
    def filling(x, y, alpha, out):
        fill[(1,)](out.data, x.numel)

    with phi.trace() as trace:
        for size in (8, 8, 16):
            phi.run(axpy, *torch.ones(2, size, device="cuda"))
    assert [[each.cause for each in event.compiles] for event in trace.events] == [
        ["first use"],
        [],
        ["block: 16, was 8"],
    ]
    assert triton.knobs.compilation.listener is None


def test_a_trace_prints_as_its_summary():
    with phi.trace() as trace:
        phi.run("add", torch.ones(2), 1)
    assert (str(trace), repr(trace)) == (str(trace.summary()), "<trace of 1 call; print it for its summary>")


def test_a_line_in_an_installed_package_is_shown_from_that_package_on():
    with phi.trace() as trace:
        exec(compile("phi.run('add', torch.ones(2), 1)", "/v/site-packages/lib/m.py", "exec"))
    assert ("  lib/m.py:1" in str(trace), trace.events[0].caller) == (True, "/v/site-packages/lib/m.py:1")
