"""Where a trace says that a step's time goes, and what it could not see."""

import gc
import pickle
import time
import tracemalloc
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.profiler import profile

import phi
from phi.debug.reports.comparison import compare
from phi.debug.reports.page import page
from phi.debug.step import steps, window
from phi.debug.step.gpu_profile import Kernel, Wait
from phi.debug.step.untraced import HostClock, replay
from phi.debug.watching.sites import Site
from tests.debug.test_all_copies import Net, traced
from tests.patching.models import Gated, Scaler

MS = 1_000_000


def trainer(model, x, optimizer=torch.optim.AdamW, between=lambda: None):
    optimizer = optimizer(model.parameters())

    def step():
        model(x).float().sum().backward()
        between()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.fixture
def pause():
    """An op of that name which takes so many seconds."""
    with torch.library._scoped_library("slow", "FRAGMENT") as library:
        for name in ("attention", "other"):
            library.define(f"{name}(Tensor x, float seconds) -> Tensor")
            library.impl(name, lambda x, seconds: time.sleep(seconds) or x + 1, "CPU")
        yield lambda name, seconds: getattr(torch.ops.slow, name)(torch.ones(1), seconds)


def test_each_op_is_in_its_part_and_the_parts_are_the_step(pause):
    x = torch.ones(64, 64)
    step = traced(lambda: (pause("attention", 0.03), pause("other", 0.02), time.sleep(0.01), x @ x, x.half()))
    summary = step.summary()
    parts = summary.step.parts
    assert list(parts) == ["matrix products", "attention", "other kernels", "copies", "between ops"]
    assert all(time > least for time, least in zip(parts.values(), (0, 29_000, 19_000, 0, 9_000), strict=True))
    assert summary.step.microseconds == pytest.approx(sum(parts.values()))
    (row,) = summary.copies
    assert (row.microseconds, row.share) == pytest.approx((parts["copies"], parts["copies"] / sum(parts.values())))
    assert str(summary).startswith("the traced block: ")
    assert pickle.loads(pickle.dumps(summary)) == summary


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, phi.optim.AdamW])
@pytest.mark.parametrize(
    ("count", "covers"), [(1, "the traced block"), (2, "step 2 of 2"), (7, "step 2 of 7"), (9, "step 8 of 9")]
)
def test_the_step_that_is_timed_is_a_warm_one(count, covers, optimizer):
    trainer(Net(1), torch.ones(5, 8), optimizer)()  # compiles its kernels, unless an earlier test has
    step, x = trainer(Net(1), torch.ones(5, 8), optimizer), torch.ones(1000)
    summary = traced(lambda: (x.half(), [step() for _ in range(count)], x.clone())).summary()
    assert (summary.steps, summary.step.covers) == (count, covers)
    in_the_step = {row.nbytes: row.step_bytes for row in summary.copies if row.module is None}
    assert in_the_step == ({2000: 2000, 4000: 4000} if count == 1 else {2000: 0, 4000: 0})
    assert {(row.nbytes, row.step_bytes) for row in summary.copies if row.op == "cat"} == {(160 * count, 160)}


@pytest.mark.parametrize("count", [2, 3, 8, 9])
def test_a_step_has_the_loading_of_its_batch_and_may_update_by_hand(count):
    net, rows = Net(1), [torch.ones(8)] * 5

    def train():
        for _ in range(count):
            net(torch.stack(rows)).backward()
            with torch.no_grad():
                for param in net.parameters():
                    param -= param.grad

    summary = traced(train).summary()
    assert (summary.steps, [row.step_bytes for row in summary.copies if row.op == "stack"]) == (count, [160])


def test_a_loop_without_an_update_is_timed_whole_and_a_comparison_warns_of_that():
    net, x = Net(1), torch.ones(5, 8)
    few, more = (traced(lambda n=n: [net(x).backward() for _ in range(n)]).summary() for n in (2, 5))
    assert (more.steps, more.step.covers) == (0, "the traced block, with 5 backward passes")
    assert "may not cover the same work" in str(compare(few, more))


def test_micro_batches_and_two_optimizers_are_one_step():
    net, x = Net(2), torch.ones(5, 8)
    optimizers = [torch.optim.SGD(layer.parameters()) for layer in net.layers]

    def train():
        for _ in range(3):
            net(x).backward(), net(x).backward()
            [each.step() for each in optimizers]

    summary = traced(train).summary()
    assert (summary.steps, [row.step_bytes for row in summary.copies if row.op == "cat"]) == (3, [4 * 160])


def test_a_long_step_is_timed_in_part_and_counted_whole(monkeypatch):
    monkeypatch.setattr(steps, "MOST_OPS", 10)
    x = torch.ones(2)
    summary = traced(lambda: [x.half() for _ in range(100)]).summary()
    assert (summary.copied_bytes, summary.copies[0].step_bytes) == (400, 40)
    assert summary.step.covers.startswith("about the first")


@pytest.mark.slow
def test_a_thousand_steps_take_no_more_memory_than_two_hundred():
    step = trainer(Net(1), torch.ones(5, 8), phi.optim.AdamW)
    with phi.trace(torch_copies="all", max_events=50) as trace:
        tracemalloc.start()
        sizes = []
        for count in (200, 800):
            for _ in range(count):
                step()
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert trace.summary().steps == 1000
    assert sizes[1] - sizes[0] < 50_000


def test_a_line_has_its_bytes_over_its_time_as_a_share_of_the_limit():
    x, row = torch.ones(256, 1024), torch.ones(1024).expand(256, 1024)
    step = traced(lambda: x + row).summary().step
    (line,) = step.lines
    assert line.share_of_limit == pytest.approx((2 * x.nbytes + 4096) / line.microseconds * 1e6 / step.memory_limit)


def test_the_advice_names_phi_only_for_rows_that_it_would_remove():
    class Unknown(Scaler):
        def forward(self, x):
            return super().forward(x).clamp(max=100)

    model, x = nn.Sequential(Scaler(), Gated(), Unknown()).bfloat16(), torch.ones(4, 16, dtype=torch.bfloat16)
    clip = lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # noqa: E731
    before = traced(trainer(model, x, between=clip)).summary()
    advice = {row.module: row.advice for row in (*before.step.lines, *before.copies)}
    assert {
        module: text.split(",")[0] for module, text in advice.items() if "phi.patch" in text or "optim" in text
    } == {
        **dict.fromkeys(("0", "1", "1.activation"), "call phi.patch(model)"),
        "AdamW.step": "use phi.optim.AdamW",
        "clipping": "pass max_grad_norm to an optimizer of phi.optim",
    }
    assert type(model[0]) is Scaler

    phi.patch(model)
    after = traced(trainer(model, x, phi.optim.AdamW)).summary()
    assert (after.step.remedies, {row.module for row in after.copies} & {"0", "2"}) == ({}, {"2"})


@pytest.mark.parametrize("torch_copies", [False, True, "all"])
def test_compiled_code_is_named_and_never_said_to_make_no_copies(torch_copies):
    def hides(graph, _):
        return lambda x: (torch.from_numpy(x.numpy().T.copy()),)

    compiled, x = torch.compile(lambda x: x.T.contiguous(), backend=hides), torch.ones(2, 3)
    torch.compiler.reset()
    for _ in ("the run that compiles it", "a later one"):
        with phi.trace(torch_copies=torch_copies) as trace:
            compiled(x)
        assert [(each.what, each.count) for each in trace.summary().unseen] == [("compiled code", 1)]
        assert "not seen: compiled code, 1x, as at tests/debug/test_step.py:" in str(trace)
        assert "to avoid it, trace the model without torch.compile" in str(trace)
        assert "0 copies" not in str(trace)
        assert "<dd>unknown</dd>" in page(trace)
    assert traced(x.half).summary().unseen == []


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_call_from_compiled_code_has_a_line_of_the_users(backend):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: phi.run("scale", x, scale=2.0), backend=backend)
    compiled(x := torch.ones(2))
    with phi.trace() as trace:
        compiled(x)
    assert [event.caller.rpartition(":")[0] for event in trace.events] == [__file__]


def test_a_step_that_compiles_says_so():
    doubled, x = torch.compile(lambda x: x * 2, backend="eager"), torch.ones(2)
    torch.compiler.reset()
    covers = [traced(lambda: doubled(x)).summary().step.covers for _ in range(2)]
    assert covers == ["the traced block, which includes compiling", "the traced block"]


def test_a_copy_that_phi_cannot_describe_is_named():
    sparse = torch.eye(2).to_sparse()
    assert "not seen: a copy of a tensor that is sparse" in str(traced(sparse.clone))


def test_a_summary_within_the_block_says_that_times_are_to_come():
    with phi.trace(torch_copies="all") as trace:
        torch.ones(2).half()
        assert (trace.summary().copied_bytes, "when the block ends" in str(trace)) == (4, True)
    assert trace.summary().unseen == []


# The replay, on made-up times. The host launches at each mark of `work`, and the trace's own time lies between them.


def replayed(marks, kernels, waits=(), repeats=False):
    work = window.Work(Site("train.py:1"))
    flat = [each for at, is_own in marks for each in (at * MS, None if is_own else work)]
    clock = HostClock(SimpleNamespace(marks=flat, uses_the_gpu=True))
    kernels = [Kernel(launched * MS, start * MS, end * MS, "kernel") for launched, start, end in kernels]
    result = replay(clock, kernels, [Wait(start * MS, end * MS) for start, end in waits], repeats)
    return [round(each / MS) for each in (result.nanoseconds, *(time for _, *times in result.stalls for time in times))]


def test_a_gpu_that_waited_only_for_the_trace_is_not_idle():
    marks = [(0, False), (10, True), (110, False), (120, True)]
    assert replayed(marks, [(1, 1, 51), (111, 111, 161)]) == [101]


def test_a_gpu_that_waited_for_the_host_is():
    marks = [(0, False), (80, True), (110, False), (120, True)]
    assert replayed(marks, [(1, 1, 51), (111, 111, 161)]) == [131]


def test_a_sync_waits_for_what_the_untraced_host_would_have_queued():
    marks = [(0, False), (10, True), (40, False), (80, True)]  # traced, it waits from 41 to 51; untraced, from 11
    assert replayed(marks, [(1, 1, 51), (71, 71, 81)], [(41, 51)]) == [81, 40, 20]


def test_a_host_that_loads_a_batch_while_the_gpu_finishes_the_step_before_costs_nothing():
    marks, kernels = [(0, False), (40, True)], [(30, 30, 130)]
    assert (replayed(marks, kernels), replayed(marks, kernels, repeats=True)) == ([130], [100])


def test_kernels_that_overlap_count_once():
    assert replayed([(0, False), (5, True)], [(1, 1, 51), (2, 21, 61)]) == [61]


# On a real GPU.


@pytest.mark.cuda
@pytest.mark.no_sanitizer("it takes the profiler")
def test_a_gpus_times_are_its_kernels_and_its_syncs_have_their_lines():
    x, host = torch.ones(4096, 4096, device="cuda"), torch.ones(8)

    def step():
        total = (x @ x).half().sum()
        total.item()
        time.sleep(0.2)
        x.nonzero()
        host.cuda()
        torch.cuda.synchronize()

    step()
    summary = traced(step).summary()
    first = step.__code__.co_firstlineno
    syncs = {int(each.caller.rpartition(":")[2]) - first: each for each in summary.step.syncs}
    assert {line: each.op for line, each in syncs.items()} == {2: "item", 4: "nonzero", 5: "to", 6: "synchronize"}
    assert min(syncs[2].idle, summary.step.parts["GPU waiting for the host"]) > 190_000
    assert summary.step.parts["matrix products"] > 100  # or it were over a petaflop
    assert all(row.microseconds > 0 for row in summary.copies)


@pytest.mark.cuda
@pytest.mark.no_sanitizer("it takes the profiler")
@pytest.mark.parametrize("torch_copies", [False, True, "all"])
def test_a_graphs_replay_is_named_and_its_kernels_are_timed(torch_copies):
    x, graph = torch.ones(4096, 4096, device="cuda"), torch.cuda.CUDAGraph()
    x @ x
    with phi.trace(torch_copies=torch_copies), torch.cuda.graph(graph):
        out = (x @ x).T.contiguous()
    bound = graph.replay
    with phi.trace(torch_copies=torch_copies) as trace:
        bound()
    assert (out[0, 0].item(), "0 copies" in str(trace)) == (4096, False)
    assert "not seen: a CUDA graph's replay, 1x, as at tests/debug/test_step.py" in str(trace)
    if torch_copies == "all":
        assert all(trace.summary().step.parts[part] > 0 for part in ("matrix products", "copies"))


@pytest.mark.no_sanitizer("it takes the profiler")
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("order", ["profile outside", "profile inside", "profile outlasts"])
def test_a_profile_of_the_users_is_left_whole(order, where):
    x, profiler = torch.ones(4, device=where), profile(acc_events=True)
    if order == "profile outside":
        profiler.start()
    with phi.trace(torch_copies="all") as trace:
        if order != "profile outside":
            profiler.start()
        x.half()
        if order == "profile inside":
            profiler.stop()
    if order != "profile inside":
        x.exp()
        profiler.stop()
    assert {"aten::_to_copy", *["aten::exp"] * (order != "profile inside")} <= {each.name for each in profiler.events()}
    assert (trace.summary().copied_bytes, "in other use" in str(trace)) == (8, where == "cuda")
    assert traced(x.half).summary().step is not None
