import itertools
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import phi
from phi import TensorMeta
from phi.core.memory.footprint import Footprint


def test_describes_a_tensor():
    meta = TensorMeta([2, 3], torch.float16, "cuda:0")
    assert (meta.dims, meta.strides, meta.offset, meta.dtype, meta.place) == ((2, 3), (3, 1), 0, "float16", "gpu:0")
    assert (meta.numel, meta.nbytes, meta.layout, meta.is_contiguous) == (6, 12, "NCHW", True)
    assert TensorMeta((), "bool").numel == 1


def test_is_an_immutable_value():
    meta = TensorMeta((2, 3), "float32", strides=(1, 2), offset=4)
    assert {meta, TensorMeta(torch.Size([2, 3]), "F32", "CPU", [1, 2], 4), pickle.loads(pickle.dumps(meta))} == {meta}
    assert meta != TensorMeta((2, 3), "float32", strides=(1, 2))
    assert eval(repr(meta)) == meta
    with pytest.raises(AttributeError):
        meta.dims = (6,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dims": (2, -1)}, "dims must not be negative"),
        ({"dims": (2.5,)}, "dims must hold whole numbers"),
        ({"dims": (1,) * 17}, "at most 16 dimensions"),
        ({"dims": (2, 2), "strides": (1,)}, "rank"),
        ({"dims": (2,), "strides": (-1,)}, "strides must not be negative"),
        ({"dims": (2,), "offset": -1}, "offset must not be negative"),
    ],
)
def test_refuses_nonsense(arguments, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        TensorMeta(dtype="float32", **arguments)


@settings(max_examples=300)
@given(st.lists(st.integers(0, 3), max_size=5), st.data())
def test_layout_agrees_with_torch(dims, data):
    tensor = torch.empty(dims).permute(data.draw(st.permutations(range(len(dims)))))
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(dims))
    if last and data.draw(st.booleans()):
        tensor = tensor.contiguous(memory_format=last)
    expected = "NCHW" if tensor.is_contiguous() else "STRIDED"
    if expected == "STRIDED" and last and tensor.is_contiguous(memory_format=last):
        expected = "NHWC"
    assert TensorMeta(tensor.shape, "float32", strides=tensor.stride()).layout == expected


views = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=3).flatmap(
    lambda axes: st.sampled_from(["int8", "int32"]).map(
        lambda dtype: TensorMeta([size for size, _ in axes], dtype, strides=[stride for _, stride in axes])
    )
)


def bytes_of(meta, address):
    size = meta.dtype.itemsize
    return [
        address + byte + size * sum(i * stride for i, stride in zip(index, meta.strides, strict=True))
        for index in itertools.product(*map(range, meta.dims))
        for byte in range(size)
    ]


@settings(max_examples=400)
@given(views, views, st.integers(-40, 40))
def test_overlap_agrees_with_listing_every_byte(first, second, distance):
    here, there = bytes_of(first, 1000), bytes_of(second, 1000 + distance)
    footprint = Footprint.of(first)
    assert footprint.span == (max(here) - 999 if here else 0)
    assert footprint.overlaps_itself() == (len(set(here)) < len(here))
    assert footprint.overlaps(1000, Footprint.of(second), 1000 + distance) == bool(set(here) & set(there))
