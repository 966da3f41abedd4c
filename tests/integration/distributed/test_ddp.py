"""`DistributedDataParallel` on two ranks, each with half of every batch."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import phi
from tests.integration.ranks import WORLD_SIZE
from tests.integration.training import (
    SETTINGS,
    assert_close,
    regression_batches,
    small_network,
    snapshot,
    torch_optimizer,
)
from tests.optim_support import assert_same

BATCHES = regression_batches(8)


def train_replica(make_optimizer, dtype=torch.float32, bucket_view=False, set_to_none=True):
    model, rank = small_network().to(dtype), dist.get_rank()
    torch.manual_seed(100 + rank)
    replica = DistributedDataParallel(model, gradient_as_bucket_view=bucket_view)
    optimizer = make_optimizer(replica.parameters(), **SETTINGS)
    for batch in BATCHES:
        inputs, targets = (tensor.chunk(WORLD_SIZE)[rank].to(dtype) for tensor in batch)
        optimizer.zero_grad(set_to_none)
        torch.nn.functional.mse_loss(replica(inputs), targets).backward()
        optimizer.step()
    return snapshot(model, optimizer)


def train_alone(max_grad_norm):
    model = small_network()
    optimizer = torch_optimizer()(model.parameters(), **SETTINGS)
    for inputs, targets in BATCHES:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        if max_grad_norm is not None:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm) > max_grad_norm
        optimizer.step()
    return snapshot(model, optimizer)


@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
@pytest.mark.parametrize(("bucket_view", "set_to_none"), [(False, True), (True, True), (True, False)])
def test_replicas_equal_one_process(on_two_ranks, bucket_view, set_to_none, max_grad_norm):
    """DDP rebuilds its buckets after the first step, which moves the grads that are views of them."""
    make_optimizer = partial(phi.optim.AdamW, max_grad_norm=max_grad_norm)
    first, second = on_two_ranks(train_replica, make_optimizer, bucket_view=bucket_view, set_to_none=set_to_none)
    assert_same(first, second)
    assert_close(first, train_alone(max_grad_norm))


@pytest.mark.parametrize("bucket_view", [False, True])
def test_ranks_with_different_seeds_round_alike(on_two_ranks, bucket_view):
    make_optimizer = partial(phi.optim.AdamW, stochastic_rounding=True)
    first, second = on_two_ranks(train_replica, make_optimizer, torch.bfloat16, bucket_view)
    assert_same(first, second)
    to_nearest, _ = on_two_ranks(train_replica, phi.optim.AdamW, torch.bfloat16, bucket_view)
    assert not torch.equal(first["0.weight"], to_nearest["0.weight"])
