"""State in pinned host memory gives the bits of state on the GPU."""

import copy
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import fully_shard

import phi
from phi.core.memory import pinned
from tests.optim_support import assert_same, everything_of, give_grads, new_params, params_of, train, twins_of
from tests.small_support import SHAPES, SMALL

pytestmark = pytest.mark.cuda


def pair(name="AdamW", dtype=torch.bfloat16, shapes=(*SHAPES, (0, 4)), **options):
    params, kind = new_params("cuda", dtype, shapes), getattr(phi.optim, name)
    return kind(params, offload=True, **options), kind(twins_of(params), **options)


def assert_is_offloaded(optimizer):
    tensors = [x for state in optimizer.state.values() for x in state.values() if x.numel() > 1]
    assert tensors
    assert all(x.is_cpu and x.is_pinned() for x in tensors)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"master_weights": True, "max_grad_norm": 1.0}),
        ("AdamW", SMALL),
        ("Lamb", SMALL),
        ("Adagrad", {"initial_accumulator_value": 0.5}),
        ("NAdam", {"dtype": torch.complex64}),
        ("Muon", {"shapes": SHAPES[:2], **SMALL}),
    ],
)
def test_the_same_bits(name, options):
    offloaded, plain = pair(name, **options)
    assert_same(train(offloaded, range(4)), train(plain, range(4)))
    assert_is_offloaded(offloaded)


def test_views_and_sparse_grads():
    params = [torch.nn.Parameter(torch.randn(40, 64, device="cuda")[:, ::2].T), *new_params("cuda", shapes=[(99, 50)])]
    both = phi.optim.AdamW(twins_of(params), lazy_mode=True), phi.optim.AdamW(params, lazy_mode=True, offload=True)
    for optimizer in both:
        for step in range(3):
            give_grads(params_of(optimizer), seed=step)
            params_of(optimizer)[1].grad = params_of(optimizer)[1].grad.triu(30).to_sparse(1)
            optimizer.step()
    assert_same(*both)


@pytest.mark.parametrize(("name", "options"), [("AdamW", SMALL), ("AdamW", {"master_weights": True}), ("Adagrad", {})])
def test_the_state_is_never_whole_on_the_gpu(name, options):
    params, kind = new_params("cuda", torch.bfloat16, [(4096, 4096)] * 8), getattr(phi.optim, name)
    for param in params:
        param.grad = torch.randn_like(param)
    (floats := kind(params, master_weights=True)).step()
    torch.cuda.reset_peak_memory_stats()
    before, optimizer = torch.cuda.memory_allocated(), kind(params, offload=True, **options)
    optimizer.step()
    optimizer.load_state_dict(floats.state_dict())
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < 2 * params[0].nbytes
    assert_is_offloaded(optimizer)


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("delayed", ["default", "own"])
def test_all_can_be_read_straight_after_a_step(delayed, in_backward):
    offloaded, plain = pair(shapes=SHAPES[:2], **SMALL)
    own = torch.cuda.Stream()
    for step in range(3):
        give_grads(params_of(offloaded), seed=step)
        wanted = everything_of(train(plain, [step]))
        torch.cuda.synchronize()
        with torch.cuda.stream(own if delayed == "own" else torch.cuda.default_stream()):
            torch.cuda._sleep(50_000_000)
        with torch.cuda.stream(own):
            if in_backward:
                with offloaded.in_backward():
                    pass
            else:
                offloaded.step()
            codes = offloaded.state_dict()["state"][1]["exp_avg_codes"].clone()
            assert torch.equal(codes, wanted[1, "exp_avg_codes"].cpu())
            assert_same(offloaded, wanted)


def test_checkpoints_and_copies_go_both_ways():
    offloaded, plain = (train(each, range(2)) for each in pair(**SMALL))
    saved = [copy.deepcopy(each.state_dict()) for each in (offloaded, plain)]
    offloaded.load_state_dict(saved[1]), plain.load_state_dict(saved[0])
    assert all(x.is_cuda for state in plain.state.values() for x in state.values())
    copied, wanted = copy.deepcopy(offloaded), everything_of(train(plain, [2, 3]))
    for each in (offloaded, copied):
        assert_same(train(each, [2, 3]), wanted)
        assert_is_offloaded(each)
    offloaded.param_groups[0]["offload"], plain.param_groups[0]["offload"] = False, True
    assert_same(train(offloaded, [4]), train(plain, [4]))
    assert_is_offloaded(plain)


def test_a_step_stops_waiting_once_its_state_is_back_on_the_gpu():
    optimizer = train(pair()[0], [0])
    optimizer.param_groups[0]["offload"] = False
    train(optimizer, [1, 2])
    torch.cuda._sleep(500_000_000)
    optimizer.step()
    assert not torch.cuda.current_stream().query()


def test_too_little_host_memory_changes_nothing():
    offloaded, plain = pair(**SMALL)
    before = everything_of(offloaded)
    with mock.patch.object(pinned, "available_bytes", return_value=5000):
        for attempt in (
            lambda: train(offloaded, [0]),
            lambda: offloaded.load_state_dict(train(plain, [0]).state_dict()),
        ):
            with pytest.raises(phi.HostMemoryError, match="offload=True cannot pin 8,200 more bytes"):
                attempt()
            assert_same(offloaded, before)
    with mock.patch.object(pinned, "_PORTABLE_AND_MAPPED", 1 << 20), pytest.raises(MemoryError, match="cannot pin"):
        offloaded.step()
    assert_same(train(offloaded, [0]), plain)


def test_its_memory_is_unpinned_with_it():
    optimizer = train(pair()[0], [0])
    address, runtime = optimizer.state[params_of(optimizer)[0]]["exp_avg"].data_ptr(), torch.cuda.cudart()
    del optimizer
    gc.collect()
    assert runtime.cudaHostUnregister(address) != runtime.cudaError.success
    with pytest.raises(RuntimeError):
        torch.ones(1, device="cuda")


def test_a_cuda_graph_is_refused():
    optimizer = train(pair(capturable=True)[0], [0])
    with pytest.raises(phi.UnsupportedError, match="offload=True"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()


def test_all_of_it_under_fsdp2(tmp_path):
    layers = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(4))).to("cuda", torch.bfloat16)
    model, x = copy.deepcopy(layers), torch.randn(8, 128, device="cuda", dtype=torch.bfloat16)
    dist.init_process_group("nccl", init_method=(tmp_path / "rendezvous").as_uri(), rank=0, world_size=1)
    try:
        for module in (*model, model):
            fully_shard(module)
        ours, plain = (
            phi.optim.AdamW(model.parameters(), offload=True, **SMALL),
            phi.optim.AdamW(layers.parameters(), **SMALL),
        )
        for _ in range(3):
            with ours.in_backward():
                model(x).square().sum().backward()
            layers(x).square().sum().backward()
            plain.step(), plain.zero_grad()
            set_optimizer_state_dict(model, ours, copy.deepcopy(get_optimizer_state_dict(model, ours)))
        assert ours.state[model[0].weight]["exp_avg_scales"].to_local().is_pinned()
        assert_same({key: x.to_local() if x.ndim else x for key, x in everything_of(ours).items()}, plain)
    finally:
        dist.destroy_process_group()
