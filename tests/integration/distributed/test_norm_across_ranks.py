"""The grads' norm where two ranks hold different parts of a model."""

import copy
import math
import pickle
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor

import phi

CLIPPING = partial(phi.optim.AdamW, lr=0.1, weight_decay=0, max_grad_norm=1, skip_nonfinite=True)


def norms_and_warnings(optimizer, backward, grads, stepped=None):
    norms = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for each in grads:
            optimizer.zero_grad()
            backward(each)
            optimizer.step()
            norms.append((stepped or optimizer).grad_norm.item())
    return norms, sum("norm_group" in str(each.message) for each in caught)


class Halves(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (torch.nn.Parameter(torch.ones(2)) for _ in range(2))

    def forward(self, grad):
        """Without a second half, that param has no grad."""
        return sum(param @ part for param, part in zip((self.first, self.second), grad.split(2), strict=False))


def under_fsdp1(strategy, use_orig_params, grads):
    cpu = torch.device("cpu")
    model = FullyShardedDataParallel(Halves(), None, strategy, device_id=cpu, use_orig_params=use_orig_params)
    optimizer = CLIPPING(model.parameters())
    found = norms_and_warnings(optimizer, lambda grad: model(torch.tensor(grad)).backward(), grads)
    return *found, {state["step"].item() for state in optimizer.state.values()}


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"])
def test_fsdp1(on_two_ranks, strategy, use_orig_params):
    grads = [[3.0, 0, 0, 4], [math.inf, 0, 0, 4], [3.0, 0, 0, 4]]
    assert (
        on_two_ranks(under_fsdp1, ShardingStrategy[strategy], use_orig_params, grads)
        == [([5, math.inf, 5], 0, {2})] * 2
    )


def test_fsdp1_with_a_rank_that_has_no_grad(on_two_ranks):
    results = on_two_ranks(under_fsdp1, ShardingStrategy.FULL_SHARD, True, [[3.0, 4]] * 2)
    assert [norms for norms, *_ in results] == [[5, 5]] * 2


def give(params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.grad = None if grad is None else torch.full_like(param, grad)


def under_zero(grads):
    params = [torch.nn.Parameter(torch.ones(1)) for _ in grads[0]]
    zero = ZeroRedundancyOptimizer(params, CLIPPING)
    found = norms_and_warnings(zero, partial(give, params), grads, zero.optim)
    return *found, [state["exp_avg"].item() for state in zero.optim.state.values()]


def test_zero(on_two_ranks):
    grads = [(3, 4), (math.inf, 4), (None, None)]
    first, second = on_two_ranks(under_zero, grads)
    assert (first[:2], second[:2]) == (([5, math.inf, 0], 0),) * 2
    assert first[2] + second[2] == pytest.approx([0.06, 0.08])


def test_zero_with_a_rank_that_has_no_param(on_two_ranks):
    assert [norms for norms, *_ in on_two_ranks(under_zero, [(3,), (4,)])] == [[3, 4]] * 2


def by_hand(given, late=False):
    """Each rank has a param of its own, as the stages of a pipeline have."""
    params = [torch.nn.Parameter(torch.ones(1))]
    group = {"world": dist.group.WORLD, "mesh": DeviceMesh("cpu", [0, 1])}.get(given, given)
    optimizer = CLIPPING(params, norm_group=False if late else group)
    run = partial(norms_and_warnings, optimizer, partial(give, params), [(3 + dist.get_rank(),)] * 3)
    if late:
        run()
        optimizer.norm_group = group
    assert copy.deepcopy(optimizer).norm_group is optimizer.norm_group
    assert pickle.loads(pickle.dumps(optimizer)).norm_group is (False if given is False else None)
    return run()


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    ("given", "norms", "warned"), [("world", (5, 5), 0), ("mesh", (5, 5), 0), (None, (3, 4), 1), (False, (3, 4), 0)]
)
def test_shards_made_by_hand(on_two_ranks, given, norms, warned, late):
    assert on_two_ranks(by_hand, given, late) == [([norm] * 3, warned) for norm in norms]


def with_a_dtensor(in_stages, has_group):
    """Either both ranks share a DTensor, or each has one on a mesh of its own."""
    mesh = DeviceMesh("cpu", [[0], [1]], mesh_dim_names=("stages", "shards"))["shards" if in_stages else "stages"]
    params = [torch.nn.Parameter(distribute_tensor(torch.ones(4), mesh, [Shard(0)]))]
    optimizer = CLIPPING(params, norm_group=dist.group.WORLD if has_group else None)
    return norms_and_warnings(optimizer, partial(give, params), [(1.5 + in_stages * dist.get_rank() / 2,)])


@pytest.mark.parametrize(
    ("in_stages", "has_group", "norms", "warned"),
    [(False, False, (3, 3), 0), (False, True, (3, 3), 0), (True, True, (5, 5), 0), (True, False, (3, 4), 1)],
)
def test_a_dtensor_counts_once(on_two_ranks, in_stages, has_group, norms, warned):
    assert on_two_ranks(with_a_dtensor, in_stages, has_group) == [([pytest.approx(x)], warned) for x in norms]
