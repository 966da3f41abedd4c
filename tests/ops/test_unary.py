"""`sum`, `scale`, `cast` and `contiguous`."""

import random

import numpy as np
import pytest
import torch

import phi
from tests.support import same_bits, traced
from tests.view_support import NUMERIC, assert_rounds, values, widened

EVERY_DTYPE = [dtype.torch_dtype for dtype in phi.DataType]
pytestmark = pytest.mark.filterwarnings("ignore:Casting complex values", "ignore:ComplexHalf")


@pytest.mark.parametrize("axis", [None, 1, -1, np.int64(0), (0, 2), [2, 1], []], ids=str)
def test_sum_takes_an_axis_in_any_spelling(axis):
    x = torch.randn(3, 4, 5)
    for keepdim in (False, True):
        torch.testing.assert_close(phi.run("sum", x, axis=axis, keepdim=keepdim), x.sum(axis, keepdim=keepdim))


def test_sum_of_int32_and_bool_is_int64(device):
    assert phi.run("sum", torch.full((5,), 2**31 - 1, dtype=torch.int32, device=device)).item() == 5 * (2**31 - 1)
    assert same_bits(phi.run("sum", torch.ones(300, dtype=torch.bool, device=device)), torch.tensor(300))


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float64),
        (torch.float32, torch.int32),
        (torch.int64, torch.float32),
        (torch.int32, torch.int8),
        (torch.float32, torch.cfloat),
        (torch.cfloat, torch.float32),
        (torch.float32, torch.bool),
    ],
    ids=str,
)
def test_sum_in_another_dtype(device, source, dtype):
    x = values((6, 50), source, device) * 3
    for axis in (1, None):
        want = x.cpu().to(dtype).sum(axis, dtype=dtype)
        torch.testing.assert_close(phi.run("sum", x, axis=axis, dtype=dtype).cpu(), want, rtol=1e-5, atol=1e-4)


def test_a_sum_over_nothing_is_zero(device):
    torch.full((12,), 7.0, device=device)  # freed at once, for the result to reuse
    assert phi.run("sum", torch.empty(3, 0, 4, device=device), axis=1).tolist() == [[0] * 4] * 3
    x, y = torch.empty(0, 4, device=device), torch.ones(4, device=device)
    assert phi.run("multiply_grad", x, y, x).dy.tolist() == [0] * 4


@pytest.mark.parametrize("dtype", NUMERIC, ids=str)
def test_scale(device, dtype):
    x = values((5, 7), dtype, device).T
    scale, bias = (0.5j, 0.25) if dtype.is_complex else (1.5, -0.25) if dtype.is_floating_point else (3.0, -2)
    exact_scale, wide = scale if dtype.is_complex or dtype.is_floating_point else int(scale), widened(x).clone()
    assert_rounds(phi.run("scale", x, scale=scale, bias=bias), wide * exact_scale + bias, dtype, wide.abs() + 1)
    assert traced("scale_", x, scale=scale, bias=bias, bias_after_scale=False)[1] == []
    assert_rounds(x, (wide + bias) * exact_scale, dtype, wide.abs() + 1)


def test_scale_keeps_every_bit_of_an_int64(device):
    x = torch.tensor([1, -2], device=device)
    assert phi.run("scale", x, scale=2**60 + 1, bias=np.int64(1)).tolist() == [2**60 + 2, -(2**61) - 1]


def test_a_new_scale_needs_no_new_plan():
    x = torch.ones(3)
    with phi.trace() as trace:
        results = [phi.run("scale", x, scale=step / 2)[0].item() for step in range(3)]
    assert results == [0, 0.5, 1]
    assert len({id(event.plan) for event in trace.events}) == 1


@pytest.mark.parametrize("source", EVERY_DTYPE, ids=str)
def test_cast(device, source):
    """Each backend takes its own third of the pairs."""
    numbers = torch.tensor([0, 1, 2.75, 100.5, 127, 0.25] * 6, dtype=torch.cdouble).view(4, 9)
    numbers[0, 0] = 1j
    x = numbers.to(source).to(device).T
    for target in random.Random(f"{source} {device} {phi.get_flags()['cpu_isa']}").sample(EVERY_DTYPE, 6):
        out, copies = traced("cast", x, dtype=target)
        wide = x.cpu().to(torch.cdouble)
        assert torch.equal(out.cpu().to(torch.cdouble), wide.to(target).to(torch.cdouble)), target
        assert (out.dtype, out.stride(), copies) == (target, x.stride(), [])


@pytest.mark.parametrize(
    ("source", "numbers", "target", "expected"),
    [
        (torch.float32, [-1.9, -0.5, 300.7], torch.int32, [-1, 0, 300]),
        (torch.float32, [-0.0, float("nan"), 1e-45], torch.bool, [False, True, True]),
        (torch.int64, [-1, 2**40 + 5], torch.uint8, [255, 5]),
        (torch.uint8, [200, 255], torch.int32, [200, 255]),
        (torch.uint32, [2**32 - 1, 1], torch.float64, [2**32 - 1, 1]),
        (torch.uint64, [2**63 + 2**40, 1], torch.float32, [2**63 + 2**40, 1]),
        (torch.float64, [2.0**63 + 2**40, 1], torch.uint64, [2**63 + 2**40, 1]),
        (torch.int64, [2**53 + 1, -1], torch.uint64, [2**53 + 1, 2**64 - 1]),
        (torch.float64, [1 + 2**-8 + 2**-40, 1e300], torch.bfloat16, [1 + 2**-7, float("inf")]),
        (torch.float64, [1 + 2**-11 + 2**-40, 1], torch.float16, [1 + 2**-10, 1]),
    ],
    ids=str,
)
def test_cast_at_the_edges(device, source, numbers, target, expected):
    assert phi.run("cast", torch.tensor(numbers, dtype=source, device=device), dtype=target).tolist() == expected


@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=str)
def test_contiguous_keeps_every_bit(device, dtype):
    bits = torch.randint(2 if dtype == torch.bool else 256, (19, 11, dtype.itemsize), dtype=torch.uint8, device=device)
    out = phi.run("contiguous", bits.view(dtype)[..., 0].T)
    assert out.is_contiguous()
    assert torch.equal(out[..., None].view(torch.uint8), bits.transpose(0, 1))


def test_copies_are_new_and_resolve_lazy_signs(device):
    x = values((3, 4), torch.cfloat, device)
    for view in (x, x.conj(), x.conj().imag, torch._neg_view(x.real.int())):
        for out in (phi.run("contiguous", view), phi.run("cast", view, dtype=view.dtype)):
            assert torch.equal(out, view)
            assert (out.is_conj(), out.is_neg(), phi.DenseTensor(out).shares_buffer_with(view)) == (False,) * 3
