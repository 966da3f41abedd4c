import itertools
import random

import pytest
import torch

from phi.core.memory.iteration import plan_iteration
from phi.core.strides import broadcast_strides
from tests.view_support import broadcastable, random_dims, random_view


def plan(*tensors):
    dims = tuple(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    return plan_iteration(dims, tuple(broadcast_strides(tuple(each.shape), each.stride(), dims) for each in tensors))


def empty(*dims, order=None):
    return torch.empty_permuted(dims, order or list(range(len(dims))), device="meta")


NHWC = (0, 2, 3, 1)


@pytest.mark.parametrize(
    ("tensors", "walk", "sizes"),
    [
        ([empty(), empty(1, 1)], "flat", ()),
        ([empty(2, 1, 3, 4), empty(2, 1, 3, 4)], "flat", (24,)),
        ([empty(2, 3, 4, 5, order=NHWC)] * 2, "flat", (120,)),
        ([empty(2, 3, 4), empty(4)], "in one order", (4, 6)),
        ([empty(6, 4), empty(6, 1)], "in one order", (4, 6)),
        ([empty(6, 4), empty(6, 8)[:, ::2]], "in one order", (24,)),
        ([empty(6, 4), empty(6, 5)[:, :4]], "in one order", (4, 6)),
        ([empty(6, 4), empty(4, 6).T], "transposed", (4, 6)),
        ([empty(2, 3, 4, 5), empty(2, 3, 4, 5, order=NHWC)], "transposed", (20, 3, 2)),
        ([empty(3, 1, 1), empty(2, 3, 4, 5, order=NHWC)], "in one order", (3, 40)),
    ],
)
def test_finds_the_simplest_walk(tensors, walk, sizes):
    found = plan(*tensors)
    assert (found.is_flat, bool(found.crossing), found.sizes) == (walk == "flat", walk == "transposed", sizes)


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
