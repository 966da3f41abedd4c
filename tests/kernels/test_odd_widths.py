"""Rows whose width is no multiple of a vector, which the GPU's tile loop takes a few at a time."""

import pytest
import torch

import phi
from tests.dropout_support import FORWARD, GRADIENT, assert_column_sums, assert_near, exact_results, expected_mask
from tests.kernels.compile_ahead import launches_of
from tests.support import EMULATED
from tests.view_support import assert_gradients, assert_rounds, values, widened

# Folds of 8 rows, of 4 with half a vector, and of 2; with layers; and a number of rows that allows none.
SHAPES = [(2056, 33), (68, 1025), (520, 132), (2, 1032, 33), (1999, 35)]
if not EMULATED:
    SHAPES += [(4104, 1027), (4100, 1027), (1030, 4098), (16, 50257), (1030, 1000), (3, 500, 2008)]


@pytest.mark.parametrize("dims", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32] if EMULATED else [torch.float32, torch.bfloat16], ids=str)
def test_a_row_and_its_gradient(gpu, dims, dtype):
    x, dout = values(dims, dtype, gpu), values(dims, dtype, gpu)
    y = values((*dims[:-2], 1, dims[-1]), dtype, gpu)
    assert_rounds(phi.run("multiply", x, y), widened(x) * widened(y), dtype)
    assert_gradients(phi.run("multiply_grad", x, y, dout), "multiply", x, y, dout)


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("dims", SHAPES[:1] if EMULATED else SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float16] if EMULATED else [torch.float32, torch.bfloat16], ids=str)
def test_dropout_draws_the_same_mask(gpu, dims, dtype):
    src, dout, bias = values(dims, dtype, gpu), values(dims, dtype, gpu), values(dims[-1:], dtype, gpu)
    dst, mask, pair = phi.run(FORWARD, src, bias, dropout_prob=0.25, seed=5, offset=9)
    dx, dbias = phi.run(GRADIENT, dout, src, bias, seed_offset=pair, dropout_prob=0.25)
    assert torch.equal(mask.cpu(), expected_mask(dims, 0.25, 5, 9))
    exact_dst, exact_dx = exact_results(src, bias, dout, mask.cpu().double() / 0.75)
    assert_near(dst, exact_dst, dtype)
    assert_near(dx, exact_dx, dtype)
    assert_column_sums(dbias, exact_dx, bias)


@pytest.mark.parametrize(("rows", "vector"), [(4096, 8), (4100, 4), (4099, 1)])
def test_full_size_tensors_get_vectors(rows, vector):
    full, row = phi.TensorMeta((rows, 4097), "bfloat16", "gpu"), phi.TensorMeta((4097,), "bfloat16", "gpu")
    first, *_ = launches_of("multiply_grad", {"x": full, "y": row, "dout": full})
    assert sorted(access.vector for access in first.shape.reads) == [1, vector, vector]
