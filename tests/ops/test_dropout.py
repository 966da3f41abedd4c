import math
import random

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck

import phi
from phi.kernels.cpu.jit.kernel import compile_kernel
from tests.dropout_support import (
    ACTIVATIONS,
    FORWARD,
    GRADIENT,
    assert_column_sums,
    assert_near,
    exact_results,
    expected_mask,
)
from tests.kernels.compile_ahead import launches_of
from tests.support import FLOATS, same_bits, threads, traced
from tests.view_support import as_if_large, random_dims, random_view, same_order, values, widened


def check_both_ways(src, bias, dout, rate=0.25, activation="gelu", seed=7):
    """With no copy, from the seed and from the mask alike."""
    options = {"dropout_prob": rate, "act_method": activation}
    (dst, mask, pair), copies = traced(FORWARD, src, bias, seed=seed, offset=3, **options)
    assert torch.equal(mask.cpu(), expected_mask(src.shape, rate, seed, 3))
    exact_dst, exact_dx = exact_results(src, bias, dout, widened(mask).double() / (1 - rate), activation)
    assert_near(dst, exact_dst, src.dtype)
    assert same_order(dst, torch.empty_like(src))
    for source in ({"seed_offset": pair}, {"mask": mask}):
        (dx, dbias), more = traced(GRADIENT, dout, src, bias, **source, **options)
        copies += more
        assert_near(dx, exact_dx, src.dtype)
        if bias is None:
            assert dbias is None
        else:
            assert_column_sums(dbias, exact_dx, bias)
    assert copies == []


@pytest.mark.parametrize(("dtype", "activation"), list(zip(FLOATS, ["fast_gelu", "gelu", "relu", "gelu"], strict=True)))
def test_each_dtype_against_float64(dtype, activation, device):
    src, dout = values((2, 3, 5, 37), dtype, device)
    check_both_ways(src, values((1, 37), dtype, device), dout, activation=activation)


@pytest.mark.parametrize("seed", range(5))
def test_random_views(seed, device):
    rng = random.Random(seed)
    dims, dtype = random_dims(rng, most=1500), rng.choice(FLOATS)
    src, dout = (random_view(rng, dims, dtype, device)[0] for _ in range(2))
    bias = random_view(rng, dims[-1:] or (1,), rng.choice((dtype, torch.float32)), device)[0]
    with as_if_large():
        check_both_ways(src, bias if seed % 4 else None, dout, rng.random() / 2, rng.choice(list(ACTIVATIONS)), seed)


@pytest.mark.parametrize(
    ("dims", "dtype", "transposed"),
    [
        ((70, 264), torch.bfloat16, False),
        ((40, 132), torch.float32, False),
        ((20, 275), torch.float16, False),
        ((72, 80), torch.bfloat16, True),
        ((67, 83), torch.float32, True),
        ((300, 3), torch.float32, False),
    ],
    ids=str,
)
@pytest.mark.slow
def test_rows_that_do_and_do_not_start_a_philox_block(dims, dtype, transposed, device):
    src = values(dims[::-1], dtype, device).T if transposed else values(dims, dtype, device)
    with as_if_large():
        check_both_ways(src, values(dims[-1:], torch.float32, device), values(dims, dtype, device))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [24, 768, 1000, 1028, 4097])
def test_large_tensors(width, dtype, gpu):
    src, dout = values((2, 2**23 // width + 1, width), dtype, gpu)
    check_both_ways(src, values((width,), dtype, gpu), dout)


@pytest.mark.parametrize("dims", [(), (1,), (9,), (1, 1), (5, 1), (0, 4), (3, 0)], ids=str)
def test_degenerate_shapes(dims, device):
    check_both_ways(values(dims, device=device), values(dims[-1:] or (1,), device=device), values(dims, device=device))


@pytest.mark.parametrize("rate", [0, 0.3, 1 - 5e-6, 1])
@pytest.mark.parametrize("upscales", [True, False])
@pytest.mark.parametrize("is_test", [True, False])
def test_modes(is_test, upscales, rate, device):
    (src, dout), bias = values((2, 6, 11), device=device), values((11,), device=device)
    options = {"dropout_prob": rate, "is_upscale_in_train": upscales, "is_test": is_test}
    dst, mask, pair = phi.run(FORWARD, src, bias, **options)
    if is_test:
        assert (mask, pair) == (None, None)
        factors = 1 if upscales else 1 - rate
    elif rate > 0.5:
        assert not mask.any()
        factors = 0
    else:
        assert mask.all() == (rate == 0)
        factors = widened(mask).double() / (1 - rate if upscales else 1)
    exact_dst, exact_dx = exact_results(src, bias, dout, factors)
    dx, dbias = phi.run(GRADIENT, dout, src, bias, seed_offset=pair, **options)
    assert_near(dst, exact_dst, src.dtype)
    assert_near(dx, exact_dx, src.dtype)
    assert_column_sums(dbias, exact_dx, bias)


def test_a_dropped_nan_shows_unless_everything_is_dropped(device):
    src, bias = torch.full((4, 8), math.nan, device=device), torch.zeros(8, device=device)
    dst, mask, _ = phi.run(FORWARD, src, bias, seed=1)
    assert not mask.all()
    assert dst.isnan().all()
    assert phi.run(GRADIENT, src, bias.expand(4, 8), bias, mask).dx.isnan().all()
    everything = (
        *phi.run(FORWARD, src, bias, dropout_prob=1)[:2],
        *phi.run(GRADIENT, src, src, bias, mask, dropout_prob=1),
    )
    assert all((each == 0).all() for each in everything)


def test_each_output_alone_is_as_among_the_others(device):
    (src, dout), bias = values((2, 5, 24), device=device), values((24,), device=device)
    forward = phi.run(FORWARD, src, bias, seed=5)
    calls = {FORWARD: ((src, bias), {"seed": 5}), GRADIENT: ((dout, src, bias), {"mask": forward.mask.bool()})}
    for op, (inputs, options) in calls.items():
        for name, expected in phi.run(op, *inputs, **options)._asdict().items():
            alone = phi.run(op, *inputs, **options, outputs=name)
            assert same_bits(getattr(alone, name), expected)
            assert sum(each is not None for each in alone) == 1


def test_dbias_has_the_same_bits_on_every_run_and_thread_count(device):
    (src, dout), bias = values((2, 300, 64), device=device), values((64,), device=device)
    pair, results = torch.tensor([1, 2], device=device), []
    for count in (1, 3):
        with threads(count), as_if_large():
            results.append(phi.run(GRADIENT, dout, src, bias, seed_offset=pair).dbias)
    assert same_bits(*results)


def test_the_dense_kernels_and_numpy_arrays_give_the_same():
    src, bias = values((9, 7)).T, values((9,))
    expected = phi.run(FORWARD, src, bias, seed=1)
    with phi.flags(use_stride_kernel=False):
        dense, copies = traced(FORWARD, src, bias, seed=1)
    assert copies == [("src", "layout")]
    from_numpy = phi.run(FORWARD, src.numpy(), bias.numpy(), seed=np.int64(1))
    assert all(isinstance(each, np.ndarray) for each in from_numpy)
    assert all(map(same_bits, (*dense, *from_numpy), expected * 2))


@pytest.mark.parametrize("bias_type", [None, torch.float16, torch.float64])
def test_int32_in(bias_type, device):
    src = torch.randint(-(10**6), 10**6, (17, 6), dtype=torch.int32, device=device).T
    scale, bias = 4e-6 * torch.rand(17, device=device), bias_type and values((17,), bias_type, device)
    dst, mask, _ = phi.run(FORWARD, src, bias, scale, quant_last_in_scale=9)
    exact, _ = exact_results(widened(src) * widened(scale), bias, dst, 2 * widened(mask))
    assert_near(dst, exact, bias_type or torch.float32)


@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16, torch.float64])
def test_int8_out(dtype, device):
    src, bias = values((20, 33), dtype, device), values((33,), device=device)
    scale = torch.full((33,), 1 / 16, device=device) if dtype == torch.int32 else None
    options = {"quant_next_in_scale": 0.3, "quant_max_bound": 100, "quant_min_bound": -7}
    dst, mask, _ = phi.run(FORWARD, src, bias, scale, **options)
    exact, _ = exact_results(src / 16 if dtype == torch.int32 else src, bias, dst.double(), 2 * widened(mask))
    assert (dst.dtype, dst.min(), dst.max()) == (torch.int8, -7, 100)
    assert ((widened(dst) - (30 * exact).clamp(-7, 100)).abs() <= 0.5001).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_int8_ties_and_extremes(dtype, device):
    below_a_half = 0.5 - torch.finfo(dtype).eps / 4
    src = torch.tensor([0.5, 1.5, 2.5, -0.5, -2.5, below_a_half, 1e30, -math.inf, math.nan], dtype=dtype, device=device)
    options = {"quant_next_in_scale": 1 / 64, "quant_max_bound": 64, "quant_min_bound": -128, "is_test": True}
    rounded = [phi.run(FORWARD, src, act_method="identity", quant_round_type=kind, **options).dst for kind in (0, 1)]
    assert [each.tolist() for each in rounded] == [[0, 2, 2, 0, -2, 0, 64, -128, 0], [1, 2, 3, -1, -3, 0, 64, -128, 0]]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    "options", [{"seed": 3}, {"is_test": True, "is_upscale_in_train": False}], ids=["train", "test"]
)
def test_gradcheck(options, activation):
    def function(src, bias):
        return phi.run(FORWARD, src, bias, act_method=activation, dropout_prob=0.3, **options).dst

    assert gradcheck(function, [values(dims, torch.float64).requires_grad_() for dims in ((2, 2, 3), (1, 3))])


def test_autograd_needs_neither_the_mask_nor_the_seed_to_be_asked_for(device):
    src = values((4, 9), device=device).requires_grad_()
    dst, mask, pair = phi.run(FORWARD, src, act_method="identity", outputs="dst")
    assert (mask, pair) == (None, None)
    dst.backward(torch.ones_like(dst))
    assert torch.equal(src.grad, 2.0 * (dst != 0))


def test_row_counts_rates_and_scales_rarely_compile():
    specs, bias, pair = set(), phi.TensorMeta((1024,), "bfloat16", "gpu"), phi.TensorMeta((2,), "int64", "gpu")
    compile_kernel.cache_clear()
    for count in range(1, 51):
        src = torch.ones(count + 1, 64, requires_grad=True)
        phi.run(FORWARD, src, torch.ones(64), dropout_prob=count / 51, seed=count).dst.sum().backward()
        phi.run(FORWARD, src.detach(), quant_next_in_scale=count / 7, is_test=True)
        src = phi.TensorMeta((7 * count**2, 1024), "bfloat16", "gpu")
        specs.update(launches_of(FORWARD, {"src": src, "bias": bias, "dropout_prob": count / 51}))
        specs.update(launches_of(GRADIENT, {"dout": src, "src": src, "bias": bias, "seed_offset": pair}))
    assert compile_kernel.cache_info().misses == 4
    assert len(specs) <= 8
