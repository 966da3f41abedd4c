"""What only a real GPU shows: launches, waits, graphs, streams, huge tensors and torch's bits."""

import pytest
import torch

import phi
from tests.optim_support import MODES, NAMES, Pair, assert_same, give_grads, new_params, params_of, train, twins_of
from tests.support import FLOATS, fresh_python, python

pytestmark = pytest.mark.cuda
LONG_SLEEP = 2_000_000_000  # cycles: about a second


def work_on_the_gpu(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [event.name.split()[0] for event in events if "Optimizer" not in event.name]


@pytest.mark.no_sanitizer("the profiler cannot attach beside it")
def test_one_pass_over_a_table_that_is_reused():
    params = new_params("cuda", shapes=[(size,) for size in range(1, 3000, 10)])
    optimizer = train(phi.optim.AdamW(params), range(2))
    assert work_on_the_gpu(optimizer.step) == ["member_loop", "element_loop"]
    old = [param.grad for param in params]
    for param, grad in zip(params, old, strict=True):
        param.grad = grad.clone()
    assert work_on_the_gpu(optimizer.step) == ["member_loop", "element_loop"]


@pytest.mark.parametrize(("count", "steps"), [(10, 80), (3000, 4)])
@pytest.mark.no_sanitizer("the sanitizer waits for the GPU")
def test_never_waits_for_the_gpu(count, steps):
    params = new_params("cuda", shapes=[(8,)] * count)
    pair = Pair("AdamW", params, lr=0.1, max_grad_norm=1.0, skip_nonfinite=True).step()
    rounds = [[torch.randn_like(param) for param in params] for _ in range(steps)]
    torch.cuda._sleep(LONG_SLEEP)
    for grads in rounds:  # each table is sent while the one before has not been read
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        pair.ours.step()
    assert not torch.cuda.current_stream().query()
    for grads in rounds:
        for twin, grad in zip(params_of(pair.theirs), torch.stack(grads).double().cpu(), strict=True):
            twin.grad = grad
        torch.nn.utils.clip_grad_norm_(params_of(pair.theirs), 1.0)
        pair.theirs.step()
    pair.check()


@pytest.mark.parametrize("mode", [*MODES, "compatible"])
def test_a_captured_step_with_a_new_rate_each_replay(mode):
    dtype, options = MODES.get(mode, MODES["plain"])
    params, rate = new_params("cuda", dtype), torch.tensor(0.0, device="cuda")
    twins = twins_of(params)
    graphed, eager = (phi.optim.AdamW(each, rate, eps=1e-4, capturable=True, **options) for each in (params, twins))
    with phi.flags(use_accuracy_compatible_kernel=mode == "compatible"):
        for optimizer in (graphed, eager):
            train(optimizer, [0])
        graph = torch.cuda.CUDAGraph()
        graphed.zero_grad()
        with torch.cuda.graph(graph):
            sum((param * param).sum() for param in params).backward()
            graphed.step()
        for step in range(20):
            rate.fill_(step / 200)
            torch.full((35 + step,), -1, pin_memory=True)  # it would overwrite a table that the graph does not own
            eager.zero_grad()
            sum((param * param).sum() for param in twins).backward()
            eager.step()
            graph.replay()
    assert_same(graphed, eager)
    assert graphed.state[params[0]]["step"] == 21
    assert mode != "clipped" or graphed.grad_norm == eager.grad_norm


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("options", "steps", "error", "message"),
    [
        ({}, 1, RuntimeError, "needs capturable=True"),
        ({"capturable": True}, 0, RuntimeError, "step once before capturing"),
        ({"capturable": True, "lr": torch.tensor(0.1)}, 1, ValueError, "learning_rate is on the host"),
    ],
)
def test_what_a_replay_would_get_wrong_is_refused(options, steps, error, message):
    optimizer = train(phi.optim.AdamW(new_params("cuda"), **options), range(steps))
    give_grads(params_of(optimizer))
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(error, match=message):
        optimizer.step()


def test_a_side_stream():
    params, side = new_params("cuda"), torch.cuda.Stream()
    pair = Pair("AdamW", params, lr=0.1, max_grad_norm=1.0).step()
    twins = params_of(pair.theirs)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG_SLEEP // 10)
        for param in params:
            param.grad.fill_(2)  # a step on any other stream would come before this
        pair.ours.step()
    side.synchronize()
    for twin in twins:
        twin.grad.fill_(2)
    torch.nn.utils.clip_grad_norm_(twins, 1.0)
    pair.theirs.step()
    pair.check()


@pytest.mark.parametrize("rate", ["number", "cpu", "cuda"])
def test_host_and_gpu_params_in_one_group(rate):
    other = f"cuda:{torch.cuda.device_count() - 1}"
    pair = Pair("AdamW", new_params("cuda") + new_params("cpu") + new_params(other), lr=0.125, max_grad_norm=1.0)
    if rate != "number":
        pair.ours.param_groups[0]["lr"] = torch.tensor(0.125, device=rate)
    with phi.flags(forbid_copies=True), phi.trace() as trace:
        pair.step().step().check()
    assert {event.key.backend for event in trace.events} == {"CPU", "GPU"}
    assert pair.ours.grad_norm.item() == pytest.approx(pair.norm.item(), rel=1e-6)


def test_state_follows_a_model_that_moves():
    model = torch.nn.Linear(30, 40)
    pair = Pair("AdamW", list(model.parameters()), lr=0.01).step()
    for device in ("cuda", "cpu", "cuda"):
        model.to(device)
        with phi.trace() as trace:
            pair.step().check()
        assert not trace.events[0].transforms
    for state in pair.ours.state.values():  # as offloading does
        state.update({key: value.cpu() for key, value in state.items()})
    pair.step().check()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", NAMES[:2])
@pytest.mark.parametrize(
    "options", [{}, {"amsgrad": True, "maximize": True, "betas": (0.5, 0.95)}], ids=["plain", "more"]
)
def test_compatible_mode_has_the_bits_of_torchs_fused_step(name, dtype, options):
    """But for L2 decay, which torch's binary rounds once for some elements and twice for others."""
    params = new_params("cuda", dtype, [(3,), (33, 35), (), (4, 1024)])
    twins, options = twins_of(params), {"lr": 0.01, "weight_decay": 0.1 * (name == "AdamW"), "eps": 1e-6, **options}
    ours, theirs = getattr(phi.optim, name)(params, **options), getattr(torch.optim, name)(twins, fused=True, **options)
    with phi.flags(use_accuracy_compatible_kernel=True):
        for step in range(1500 if dtype is torch.float32 else 200):
            for index, (param, twin) in enumerate(zip(params, twins, strict=True)):
                param.grad = twin.grad = None if (step + index) % 7 == 0 else torch.randn_like(param)
            ours.step()
            theirs.step()
    assert_same(ours, theirs)


def test_past_two_to_the_31():
    huge = torch.ones(2**31 + 17, dtype=torch.bfloat16, device="cuda")
    rows = torch.ones(2**31 + 8, dtype=torch.bfloat16, device="cuda").as_strided((3, 8), (2**30, 1))
    params = [huge, rows, torch.ones(5, dtype=torch.bfloat16, device="cuda")]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = phi.optim.Adam(params, lr=0.5, max_grad_norm=1e6)
    optimizer.step()
    assert [(param.min().item(), param.max().item()) for param in params] == [(0.5, 0.5)] * 3
    assert optimizer.grad_norm.item() == pytest.approx((2**31 + 46) ** 0.5, rel=1e-6)


@pytest.mark.no_sanitizer("it compiles in other processes")
def test_the_first_step_on_a_cold_cache_is_one_step(tmp_path):
    script = """
from tests.optim_support import *
Pair("AdamW", new_params("cuda"), lr=0.1, max_grad_norm=1.0).step().check()
print("once")
"""
    assert python("-c", script, TRITON_CACHE_DIR=str(tmp_path)).stdout == "once\n"


ONE_NCCL_RANK = """
import torch, torch.distributed as dist, phi
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
for device in ("cpu", "cuda"):
    param = torch.ones(2, device=device)
    optimizer = phi.optim.AdamW([param], max_grad_norm=1, norm_group=dist.group.WORLD)
    for param.grad in (None, torch.tensor([3.0, 4.0], device=device)):
        optimizer.step()
        print(optimizer.grad_norm.item())
dist.destroy_process_group()
"""


@pytest.mark.cuda
@pytest.mark.no_sanitizer("it runs in another process")
def test_nccl_sums_the_norm_of_params_on_the_host_too():
    done = fresh_python("-c", ONE_NCCL_RANK, NCCL_SOCKET_IFNAME="lo", NCCL_DEBUG="")
    assert done.stdout.split()[-4:] == ["0.0", "5.0"] * 2
