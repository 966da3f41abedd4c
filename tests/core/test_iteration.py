import itertools
import random

import pytest
import torch

from phi.core.memory.iteration import Loop, plan_iteration
from phi.core.strides import broadcast_strides
from tests.view_support import broadcastable, random_dims, random_view


def plan(*tensors):
    dims = tuple(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    return plan_iteration(dims, tuple(broadcast_strides(tuple(each.shape), each.stride(), dims) for each in tensors))


def empty(*dims, order=None):
    return torch.empty_permuted(dims, order or list(range(len(dims))), device="meta")


NHWC = (0, 2, 3, 1)


@pytest.mark.parametrize(
    ("tensors", "loop", "sizes"),
    [
        ([empty(), empty(1, 1)], Loop.FLAT, ()),
        ([empty(2, 1, 3, 4), empty(2, 1, 3, 4)], Loop.FLAT, (24,)),
        ([empty(2, 3, 4, 5, order=NHWC)] * 2, Loop.FLAT, (120,)),
        ([empty(2, 3, 4), empty(4)], Loop.ROWS, (4, 6)),
        ([empty(6, 4), empty(6, 1)], Loop.ROWS, (4, 6)),
        ([empty(6, 4), empty(6, 8)[:, ::2]], Loop.ROWS, (24,)),
        ([empty(6, 4), empty(6, 5)[:, :4]], Loop.ROWS, (4, 6)),
        ([empty(6, 4), empty(4, 6).T], Loop.TILES, (4, 6)),
        ([empty(2, 3, 4, 5), empty(2, 3, 4, 5, order=NHWC)], Loop.TILES, (20, 3, 2)),
        ([empty(3, 1, 1), empty(2, 3, 4, 5, order=NHWC)], Loop.ROWS, (3, 40)),
    ],
)
def test_picks_the_simplest_loop(tensors, loop, sizes):
    assert (plan(*tensors).loop, plan(*tensors).sizes) == (loop, sizes)


def test_64_bit_indices_only_when_needed():
    assert not plan(empty(2**15, 2**15).T, empty(2**15)).needs_64_bits
    assert plan(empty(2**16, 1), empty(2**15)).needs_64_bits
    assert plan(empty(3, 2**30)[:, :8]).needs_64_bits


@pytest.mark.parametrize("seed", range(50))
def test_visits_the_same_elements_together(seed):
    def offsets(sizes, operands):
        indices = itertools.product(*map(range, sizes))
        return sorted([sum(i * step for i, step in zip(at, each, strict=True)) for each in operands] for at in indices)

    rng = random.Random(seed)
    dims = random_dims(rng, most=300, empty=0)
    tensors = [random_view(rng, each)[0].expand(dims) for each in (dims, broadcastable(rng, dims), dims)]
    iteration = plan(*tensors)
    assert 1 not in iteration.sizes
    assert offsets(iteration.sizes, iteration.strides) == offsets(dims, [tensor.stride() for tensor in tensors])
