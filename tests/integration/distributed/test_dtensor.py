"""The placements that tensor parallelism makes and FSDP2 does not: replicas, column shards and partial grads."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import phi
from tests.integration.sharded_model import cpu_mesh
from tests.integration.training import SETTINGS, assert_close, regression_batches, snapshot, torch_optimizer

BATCHES = regression_batches(5)
LIMIT = 0.5


def placed(tensor, placement):
    return distribute_tensor(tensor, cpu_mesh(), [placement])


def unplaced(tensor, placement):
    return tensor


def make_params(place):
    torch.manual_seed(0)
    replica, columns, plain = torch.randn(7, 3), torch.randn(2, 5), torch.randn(4)
    tensors = {"replica": place(replica, Replicate()), "columns": place(columns, Shard(1)), "plain": plain}
    return nn.ParameterDict({name: nn.Parameter(tensor) for name, tensor in tensors.items()})


def backward(params, batch, place):
    """Each rank has half of the batch, so the replica's grad is a partial sum."""
    inputs, targets = (place(tensor, Shard(0)) for tensor in batch)
    params.zero_grad()
    (inputs @ params["replica"] - targets).square().sum().backward()
    for name in ("columns", "plain"):
        params[name].backward(20 * params[name].detach())  # large enough to count in the norm


def train_placed(max_grad_norm, reduce_first):
    params = make_params(placed)
    optimizer = phi.optim.AdamW(params.parameters(), **SETTINGS, max_grad_norm=max_grad_norm)
    replica, norms = params["replica"], []
    for batch in BATCHES:
        backward(params, batch, placed)
        assert replica.grad.placements[0].is_partial()
        if reduce_first:
            replica.grad = replica.grad.redistribute(placements=[Replicate()])
        optimizer.step()
        norms.append(None if optimizer.grad_norm is None else optimizer.grad_norm.item())
    assert all(optimizer.state[replica][key].placements == (Replicate(),) for key in ("exp_avg", "exp_avg_sq"))
    return snapshot(params, optimizer), norms


def train_alone(max_grad_norm):
    params = make_params(unplaced)
    optimizer = torch_optimizer()(params.parameters(), **SETTINGS)
    norms = []
    for batch in BATCHES:
        backward(params, batch, unplaced)
        norms.append(torch.nn.utils.clip_grad_norm_(params.parameters(), max_grad_norm).item())
        optimizer.step()
    return snapshot(params, optimizer), norms


def test_a_partial_grad_is_summed_before_it_steps_a_replica(on_two_ranks):
    expected, _ = train_alone(torch.inf)
    for tensors, _ in on_two_ranks(train_placed, None, reduce_first=False):
        assert_close(tensors, expected)


@pytest.mark.parametrize("reduce_first", [True, False], ids=["replicated grad", "partial grad"])
def test_replicas_and_plain_params_count_once_in_the_norm(on_two_ranks, reduce_first):
    expected, expected_norms = train_alone(LIMIT)
    for tensors, norms in on_two_ranks(train_placed, LIMIT, reduce_first):
        assert norms == pytest.approx(expected_norms, rel=1e-5)
        assert_close(tensors, expected)
