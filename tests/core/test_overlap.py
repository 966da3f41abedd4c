"""The search for views that may overlap, against the bytes that each one touches."""

import random

import numpy as np
import pytest

from phi.core.memory.footprint import Footprint
from phi.core.memory.overlap import suspects


def views_of(arrays):
    return {at: (x.ctypes.data, Footprint(x.shape, x.strides, x.itemsize)) for at, x in enumerate(arrays)}


def test_no_overlap_is_missed():
    buffer, draw = np.arange(6 * 7 * 8, dtype=np.int32), random.Random(0)

    def cut(size):
        start = draw.randrange(size)
        return slice(start, start + draw.choice([1, 1, 2, size]), draw.choice([1, 1, 2]))

    for _ in range(400):
        shapes = draw.choices([(6, 7, 8), (6, 7, 8), (42, 8), (8, 42)], k=draw.randint(2, 6))
        arrays = [buffer.reshape(shape)[tuple(map(cut, shape))] for shape in shapes]
        written, cells = draw.sample(range(len(arrays)), 2), [set(x.flat) for x in arrays]
        found = set(map(frozenset, suspects(views_of(arrays), written)))
        assert {
            frozenset((a, b)) for a in written for b in range(len(arrays)) if a != b and cells[a] & cells[b]
        } <= found


@pytest.mark.parametrize(
    "cut",
    [
        lambda x, at: x[:, :, at],
        lambda x, at: x[:, at],
        lambda x, at: x[:, at, ::2].T,
        lambda x, at: x[:, 2 * (at // 4) : 2 * (at // 4) + 2, 4 * (at % 4) : 4 * (at % 4) + 4],
    ],
)
def test_the_parts_of_a_buffer_need_no_pairs(cut):
    buffer = np.zeros((3, 16, 16), np.float32)
    assert list(suspects(views_of([cut(buffer, at) for at in range(16)]), range(16))) == []
