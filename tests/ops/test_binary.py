"""`add`, `subtract`, `multiply` and their gradients: dtypes, numbers, lazy signs, aliasing and flags."""

import itertools
import math

import numpy as np
import pytest
import torch

import phi
from tests.support import on_host, same_bits, traced
from tests.view_support import BINARY, NUMERIC, assert_gradients, assert_rounds, same_order, values, widened

FLAGS = ["use_stride_kernel", "use_stride_compute_kernel"]


@pytest.mark.parametrize("dtype", NUMERIC, ids=str)
def test_every_dtype_has_torchs_bits(device, dtype):
    x, y = values((7, 37), dtype, device), values((37, 7), dtype, device).T
    for op, reference in BINARY.items():
        if op == "multiply" and dtype.is_complex:  # torch may fuse a multiply and an add
            torch.testing.assert_close(phi.run(op, x, y), x * y)
        else:
            assert same_bits(phi.run(op, x, y), reference(x, y))
    assert phi.explain("add", x, y).kernel.layout == "STRIDED"
    assert not phi.explain("add", x, y).fallback


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float16, torch.bfloat16),
        (torch.bfloat16, torch.float64),
        (torch.int64, torch.float16),
        (torch.int32, torch.int64),
        (torch.uint8, torch.int32),
        (torch.bool, torch.int32),
        (torch.int8, torch.float32),
        (torch.float64, torch.cfloat),
        (torch.cfloat, torch.bool),
    ],
    ids=str,
)
def test_mixed_dtypes_promote_without_copies(device, dtypes):
    x, y = values((5, 9), dtypes[0], device), values((9,), dtypes[1], device)
    out, copies = traced("multiply", x, y)
    assert_rounds(out, widened(x) * widened(y), (x * y).dtype)
    assert copies == []


def test_each_gradient_has_its_inputs_dtype(device):
    for dtypes in ((torch.bfloat16, torch.float32), (torch.cfloat, torch.float64)):
        x, y = values((4, 9), dtypes[0], device), values((9,), dtypes[1], device)
        dout = values((4, 9), (x * y).dtype, device)
        for op in BINARY:
            assert_gradients(phi.run(f"{op}_grad", x, y, dout), op, x, y, dout)


def test_a_narrow_dout_does_not_truncate_the_operands(device):
    x, dout = values((6,), torch.float32, device), values((6,), torch.int32, device)
    assert torch.equal(phi.run("multiply_grad", x, x + 1, dout).dx, dout * (x + 1))


def test_a_0_d_tensor_does_not_widen(device):
    out = phi.run("add", torch.ones(3, device=device), torch.tensor(2.0, dtype=torch.float64, device=device))
    assert (out.dtype, out.tolist()) == (torch.float32, [3, 3, 3])


def test_integers_wrap(device):
    for dtype in (torch.int32, torch.int64):
        x = torch.tensor([torch.iinfo(dtype).max, torch.iinfo(dtype).min, 3], dtype=dtype, device=device)
        for op, reference in BINARY.items():
            assert torch.equal(phi.run(op, x, x.roll(1)), reference(x, x.roll(1)))


def test_nan_inf_and_the_sign_of_zero(device):
    special = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-45, 3e38], device=device)
    for op, reference in BINARY.items():
        got, want = phi.run(op, special[:, None], special), reference(special[:, None], special)
        assert torch.equal(got.isnan(), want.isnan())
        assert same_bits(got.nan_to_num(), want.nan_to_num())


def test_bools_multiply_by_and_and_sum_by_or(device):
    x, y, dout = (values(dims, torch.bool, device) for dims in ((3, 300), (3, 1), (3, 300)))
    x[0], x[1], dout[1] = False, True, True
    assert torch.equal(phi.run("multiply", x, y), x & y)
    assert torch.equal(phi.run("multiply", x, True), x)
    dx, dy = phi.run("multiply_grad", x, y, dout)
    assert torch.equal(dx, dout & y)
    assert torch.equal(dy, (dout & x).any(1, keepdim=True))


@pytest.mark.parametrize(
    ("dtype", "number"),
    [
        (torch.float32, 0.1),
        (torch.float64, 0.1),
        (torch.bfloat16, 3),
        (torch.int32, -7),
        (torch.int32, 2.5),
        (torch.int64, 2**62 + 1),
        (torch.int64, -(2**63)),
        (torch.float32, 1 - 2j),
        (torch.cdouble, 0.1),
        (torch.float32, np.float32(1.5)),
    ],
    ids=str,
)
def test_python_numbers_on_either_side(device, dtype, number):
    x = values((3, 5), dtype, device).T
    exact = torch.tensor(np.asarray(number))
    for op, reference in BINARY.items():
        result_type = torch.result_type(x, exact.item())
        (left, copies), right = traced(op, x, number), phi.run(op, number, x)
        assert_rounds(left, reference(widened(x), exact), result_type, widened(x).abs() * 3 + 3)
        assert_rounds(right, reference(exact, widened(x)), result_type, widened(x).abs() * 3 + 3)
        assert copies == []


def test_two_numbers_give_a_0_d_tensor():
    assert same_bits(phi.run("multiply", 6, 7), torch.tensor(42))
    assert same_bits(phi.run("add", 0.5, 1j), torch.tensor(0.5 + 1j))


def test_a_number_has_no_gradient(device):
    x, dout = values((2, 5), device=device), values((2, 5), device=device)
    dx, dy = phi.run("multiply_grad", x, 2.0, dout)
    assert (dx.tolist(), dy) == ((2 * dout).tolist(), None)


def test_axis_lines_up_the_lower_rank(device):
    x, y, dout = (values(dims, device=device) for dims in ((2, 3, 4, 5), (3, 4), (2, 3, 4, 5)))
    assert torch.equal(phi.run("subtract", x, y, axis=1), x - y[:, :, None])
    assert torch.equal(phi.run("subtract", y.T.contiguous().T, x, axis=1), y[:, :, None] - x)
    torch.testing.assert_close(phi.run("multiply_grad", x, y, dout, axis=1).dy, (x * dout).sum((0, 3)))


SIGNS = {"conj": torch.conj, "neg": torch._neg_view, "both": lambda x: torch._neg_view(x.conj())}


@pytest.mark.parametrize("sign", SIGNS)
def test_lazy_signs_are_read_and_written_in_place(device, sign):
    x, y, dout = (SIGNS[sign](values(dims, torch.cfloat, device)) for dims in ((4, 6), (6,), (4, 6)))
    plain = values((4, 6), torch.cfloat, device)
    for flags in ({}, {"use_stride_kernel": False}):
        with phi.flags(flags):
            out, copies = traced("multiply", plain, y)
            torch.testing.assert_close(out, plain * y)
            assert copies == ([("y", "layout")] if flags else [])
            assert_gradients(phi.run("multiply_grad", x, y, dout), "multiply", x, y, dout)
            assert torch.equal(phi.run("subtract_grad", x, y, dout).dx, dout)
            expected = x - plain
            assert len(traced("subtract_", x, plain)[1]) == (2 if flags else 0)
            assert torch.equal(x, expected)
    imaginary = plain.conj().imag
    assert imaginary.is_neg()
    assert torch.equal(phi.run("add", imaginary, 1), imaginary + 1)


def test_results_of_numpy_inputs_are_arrays():
    x, y = np.arange(6.0).reshape(2, 3)[:, ::-1], np.arange(3.0)
    np.testing.assert_array_equal(phi.run("subtract", x, y), x - y, strict=True)
    np.testing.assert_array_equal(phi.run("subtract", 1, x), 1 - x, strict=True)
    dout = torch.randn(3, dtype=torch.cdouble).conj()
    np.testing.assert_array_equal(phi.run("subtract_grad", y + 0j, y, dout).dx, dout.resolve_conj().numpy())


def is_alias(result, dout):
    return phi.DenseTensor(result).shares_buffer_with(dout)


@pytest.mark.parametrize(
    ("op", "wanted", "y_dims", "y_dtype", "aliased"),
    [
        ("add_grad", ["dx"], (4,), torch.float32, ["dx"]),
        ("add_grad", ["dy"], (3, 4), torch.float32, ["dy"]),
        ("add_grad", ["dy"], (4,), torch.float32, []),
        ("add_grad", ["dx"], (3, 4), torch.float16, []),
        ("add_grad", ["dx", "dy"], (3, 4), torch.float32, []),
        ("subtract_grad", ["dx"], (3, 4), torch.float16, ["dx"]),
        ("subtract_grad", ["dx", "dy"], (3, 4), torch.float32, ["dx"]),
        ("subtract_grad", ["dy"], (3, 4), torch.float32, []),
        ("multiply_grad", ["dx"], (3, 4), torch.float32, []),
    ],
)
@pytest.mark.parametrize("off", [None, *FLAGS])
def test_aliasing_table(device, op, wanted, y_dims, y_dtype, aliased, off):
    x, y, dout = values((3, 4), device=device), values(y_dims, y_dtype, device), values((4, 3), device=device).T
    with phi.flags({off: False} if off else {}):
        result, planned = (call(op, x, y, dout, outputs=wanted) for call in (phi.run, phi.explain))
        whole = phi.run(op, x, y, dout)
    assert_gradients(whole, op.removesuffix("_grad"), x, y, dout)
    assert not is_alias(whole.dx, whole.dy)
    for name, gradient in result._asdict().items():
        assert (gradient is None) == (name not in wanted)
        if gradient is not None:
            assert same_bits(gradient, getattr(whole, name))
            assert is_alias(gradient, dout) == (name in aliased and not off)
            assert gradient.stride() == planned.outputs[name].strides


def test_an_alias_has_douts_strides_and_version(device):
    x, dout = values((3, 4), device=device), torch.ones((), device=device)
    dx, dy = phi.run("subtract_grad", x, x, dout.expand(3, 4))
    assert (dx.stride(), dy.stride()) == ((0, 0), (4, 1))
    dout.add_(1)
    assert dx._version == dout._version == 1


def test_a_gradient_takes_its_inputs_order(device):
    x, dout = values((2, 3, 4, 5), device=device).contiguous(memory_format=torch.channels_last), values((2, 3, 4, 5))
    dx, dy = phi.run("multiply_grad", x, dout.to(device), dout.to(device))
    assert (dx.stride(), dy.stride()) == (x.stride(), dout.stride())


@pytest.mark.parametrize("off", [None, *FLAGS])
def test_add_grad_never_moves_x_or_y(gpu, off):
    x, y, dout = on_host(values((4, 3)).T), on_host(values((8,))[::2]), values((3, 4), device=gpu)
    with phi.flags({off: False} if off else {}):
        plan = phi.explain("add_grad", x, y, dout)
        result = phi.run("add_grad", phi.DenseTensor(x), y, dout)
    assert [copy.argument for copy in plan.transforms if copy.argument in "xy"] == []
    torch.testing.assert_close(result.dy.data, dout.sum(0))


@pytest.mark.parametrize(("op", "off"), list(itertools.product(["add_grad_", "subtract_grad_"], [None, FLAGS[0]])))
def test_gradients_in_place(device, op, off):
    x, y, dout = values((3, 4), device=device), values((4,), device=device), values((4, 3), device=device).T
    before = dout.clone()
    with phi.flags({off: False} if off else {}):
        result = phi.run(op, x, y, dout)
    assert result.dx is dout
    assert_gradients(result, op.removesuffix("_grad_"), x, y, before)


def test_in_place_on_itself(device):
    x = values((5, 6), device=device).T
    expected = x * x
    assert phi.run("multiply_", x, x) is x
    assert torch.equal(x, expected)
    assert x._version == 1


@pytest.mark.parametrize("flag", FLAGS)
def test_with_a_flag_off_views_are_copied_for_the_dense_kernel(device, flag):
    x, y = values((4, 3), device=device).T, values((1, 4), device=device).expand(3, 4)
    expected = x + y
    with phi.flags({flag: False}):
        plan = phi.explain("add", x, y)
        assert traced("add_", x, y)[1] == [("x", "layout"), ("y", "layout"), ("x", "write_back")]
        assert traced("contiguous", x)[1] == ([("x", "layout")] if flag == "use_stride_kernel" else [])
    assert torch.equal(x, expected)
    assert plan.kernel.layout == "ALL_LAYOUT"
    assert any(flag in reason for kernel, reason in plan.candidates if kernel.layout == "STRIDED")


@pytest.mark.parametrize("after", ["sum", "cat"])
def test_the_douts_that_autograd_hands_over(device, after):
    x, y = (values(dims, device=device).requires_grad_() for dims in ((5, 7), (7,)))
    weights = values((5, 10), device=device)

    def gradients(product):
        loss = product.sum() if after == "sum" else (torch.cat([product, weights[:, :3]], 1) * weights).sum()
        return torch.autograd.grad(loss, (x, y))

    got = gradients(phi.run("multiply", x, y))
    torch.testing.assert_close(got, gradients(x * y))
    assert got[0].is_contiguous()


def test_kernels_stay_callable():
    x, y, out = torch.randn(3, 4).T, torch.randn(3), torch.empty(4, 6)[:, ::2]
    kernel = phi.explain("add", x, y).kernel
    kernel(*map(phi.DenseTensor, (x, y)), out=phi.DenseTensor(out))
    assert torch.equal(out, x + y)
    target = torch.zeros(2, 20)
    kernel(phi.DenseTensor(target), phi.DenseTensor(torch.ones(20)), out=phi.DenseTensor(target))
    assert (target == 1).all()
    with pytest.raises(phi.InvalidArgumentError, match="out overlaps y"):
        kernel(1.0, phi.DenseTensor(target), out=phi.DenseTensor(target))
    with pytest.raises(phi.InvalidArgumentError, match="overlaps itself"):
        kernel(phi.DenseTensor(x), 1.0, out=phi.DenseTensor(y.expand(4, 3)))


def test_a_plan_for_one_tensor_twice_does_not_serve_two():
    x, y = torch.randn(4, 4), torch.randn(4, 4).T
    for other in (x, x, y, x, y.double()):
        assert torch.equal(phi.run("multiply", x, other), x * other)


def test_a_dimension_of_size_1_can_decide_the_order_as_in_torch():
    x, y = torch.empty_strided((1, 8, 24), (72, 219, 1)), torch.empty_strided((24, 1, 1, 24), (24, 576, 577, 1))
    assert same_order(phi.run("add", x, y), x + y)


def test_a_number_beside_integers_follows_the_default_dtype():
    x = torch.tensor([2**24 + 1])
    assert phi.run("add", x, 0.5).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert phi.run("add", x, 0.5).item() == 2**24 + 1.5
    finally:
        torch.set_default_dtype(torch.float32)


def test_odd_promotions():
    assert phi.run("multiply", torch.tensor(3, dtype=torch.uint16), torch.tensor(0.5)).item() == 1.5
    assert phi.run("multiply", torch.ones(1, dtype=torch.float64), 10**20).item() == 1e20


def test_a_target_of_rank_16_is_not_taken_to_overlap_itself():
    dims = (3, 2, 3, 2, 2, 3, 1, 1, 2, 3, 2, 2, 3, 1, 2, 2)
    strides = (1193672, 18, 3, 460, 10743051, 37, 3581017, 3581016, 149205, 16578, 230, 596836, 921, 8289, 111, 9)
    x = torch.empty_strided(dims, strides).fill_(1)
    assert (phi.run("add_", x, 1) == 2).all()
