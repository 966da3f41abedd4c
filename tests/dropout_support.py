"""Independent references for the dropout tests."""

import math

import numpy as np
import torch
from torch.nn import functional

from tests.view_support import values, widened

FORWARD, GRADIENT = "fused_dropout_act_bias", "fused_dropout_act_bias_grad"
ACTIVATIONS = {
    "gelu": functional.gelu,
    "fast_gelu": lambda z: functional.gelu(z, approximate="tanh"),
    "relu": functional.relu,
    "identity": lambda z: z,
}


def philox_words(counter, key):
    """Philox 4x32-10 as its authors state it, on Python integers or uint64 arrays."""
    (a, b, c, d), (first, second) = counter, key
    for _ in range(10):
        (high_a, low_a), (high_c, low_c) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = high_c ^ b ^ first, low_c, high_a ^ d ^ second, low_a
        first, second = (first + 0x9E3779B9) % 2**32, (second + 0xBB67AE85) % 2**32
    return a, b, c, d


def expected_mask(dims, rate, seed, offset=0, start=0):
    """By the manual. `start` is the first element's index."""
    index = np.arange(start, start + math.prod(dims), dtype=np.uint64)
    (seed_high, seed_low), (offset_high, offset_low) = (divmod(each % 2**64, 2**32) for each in (seed, offset))
    words = philox_words((index // 8 % 2**32, index // 2**35, offset_low, offset_high), (seed_low, seed_high))
    draws = np.choose((index // 2 % 4).astype(int), words) >> index % 2 * 16 & 0xFFFF
    return torch.from_numpy(draws >= round(rate * 2**16)).reshape(dims).to(torch.uint8)


def exact_results(src, bias, dout, factors, activation="gelu"):
    """`dst` and `dx` in float64, by autograd. `factors` is the mask times its scale."""
    z = widened(src) + (0 if bias is None else widened(bias).reshape(src.shape[-1:]))
    dst = ACTIVATIONS[activation](z.requires_grad_()) * factors
    return dst.detach(), torch.autograd.grad(dst, z, widened(dout))[0]


def assert_near(got, exact, dtype, terms=None):
    """Within one unit in the last place, and what the compute type loses on `terms`: by default, values near 1."""
    assert (got.dtype, got.shape) == (dtype, exact.shape)
    eps = torch.finfo(dtype).eps
    allowed = eps * exact.abs() + 16 * min(eps, 2**-23) * (1 + exact.abs() if terms is None else terms)
    error = (widened(got) - exact).abs()
    assert (error <= allowed).all(), f"off by {(error / allowed).max()} times what is allowed"


def assert_column_sums(got, exact, bias):
    """A half type's terms are each off by up to 2^-12."""
    rows = exact.reshape(math.prod(exact.shape[:-1]), bias.numel())
    terms = (1 + rows.abs()).sum(0) * (128 if bias.dtype.itemsize == 2 else 1)
    assert_near(got, rows.sum(0).reshape(bias.shape), bias.dtype, terms.reshape(bias.shape))


def leaves(device, dims=(6, 20), dtype=torch.float32):
    return values(dims, dtype, device).requires_grad_(), values(dims[-1:], device=device).requires_grad_()


def assert_backward_had_the_same_mask(out, x, bias, dout, rate=0.5):
    exact_out, exact_dx = exact_results(x, bias, dout, (widened(out) != 0).double() / (1 - rate))
    assert 0 < out.count_nonzero() < out.numel()
    assert_near(out, exact_out, x.dtype)
    assert_near(x.grad, exact_dx, x.dtype)
    assert_column_sums(bias.grad, exact_dx, bias)
    x.grad = bias.grad = None
