import contextlib
import math
import pickle
from typing import Annotated, Literal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field
from torch.autograd import forward_ad

import phi
from phi import TensorMeta
from tests.support import add_axpy_kernel, traced

CPU = {"backend": "CPU", "dtypes": ["float32"]}


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (torch.from_numpy, torch.Tensor),
        (np.asarray, np.ndarray),
        (phi.DenseTensor, phi.DenseTensor),
        (lambda array: torch.from_numpy(array).as_subclass(type("Mine", (torch.Tensor,), {})), torch.Tensor),
    ],
)
def test_results_are_of_the_first_inputs_kind(axpy, make, kind):
    add_axpy_kernel(axpy)
    array = np.ones(2, "float32")
    x = make(array)
    out = phi.run(axpy, y=torch.ones(2), x=x, alpha=3)
    assert isinstance(out, kind)
    assert (np.asarray(out).tolist(), array.tolist()) == ([4, 4], [1, 1])
    assert phi.run(f"{axpy}_", x, torch.ones(2)) is x
    assert array.tolist() == [2, 2]


def test_numpy_cannot_take_a_bfloat16_result(axpy):
    add_axpy_kernel(axpy, outputs={"out": phi.Arg("bfloat16")})
    with pytest.raises(phi.InvalidArgumentError, match="out is bfloat16, which NumPy lacks"):
        phi.run(axpy, np.ones(2, "float32"), torch.ones(2))


@pytest.fixture
def split(define_op):
    """An op with two outputs and an optional input. Its kernel aliases `same` to `x`."""

    @define_op(outputs=("same", "shifted"), inplace={"same": "x"})
    def split(x: TensorMeta, shift: TensorMeta | None):
        return x, x

    @phi.register_kernel(split.name, **CPU, layout="STRIDED")
    def kernel(x, shift, same, shifted):
        if same is not None:
            same.share(x)
        if shifted is not None:
            shifted.data.copy_(x.data + (shift or 0))

    return split.name


def test_wanted_outputs_and_optional_inputs(split):
    x = torch.ones(2)
    assert phi.run(split, x).shifted.tolist() == [1, 1]
    for wanted in (["shifted"], ("shifted",), "shifted", {"shifted"}):
        same, shifted = phi.run(split, x, None, outputs=wanted)
        assert (same, shifted.tolist()) == (None, [1, 1])
    assert phi.run(split, x, outputs=["same"]).shifted is None
    assert phi.run(split, x, outputs=iter(["same"])).shifted is None


def test_numbers_pass_by_value(split):
    for number in (2, 2.0, np.float32(2), np.int8(2)):
        out, made = traced(split, torch.ones(1), number)
        assert (out.shifted.item(), made) == (3, [])


def test_a_shared_output_is_a_view(split):
    x = torch.ones(3, 2).T
    same = phi.run(split, x).same
    x.add_(1)
    assert (same.data_ptr(), same.stride(), same._version) == (x.data_ptr(), (1, 2), 1)
    result = phi.run(f"{split}_", x, 1)
    assert result.same is x
    assert result.shifted.sum() == 18


@pytest.mark.parametrize(
    ("body", "suffix", "message"),
    [
        (lambda x, y, out: None, "", "out of kernel broken was never written"),
        (lambda x, y, out: out.share(x.data[:1]), "", "cannot share"),
        (lambda x, y, out: out.share(y), "_", "only its own target"),
    ],
)
def test_a_broken_kernel_is_caught(axpy, body, suffix, message):
    @phi.register_kernel(axpy, **CPU)
    def broken(x, y, alpha, out):
        body(x, y, out)

    with pytest.raises(phi.InvalidArgumentError, match=message):
        phi.run(axpy + suffix, torch.ones(2), torch.ones(2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda op, x: phi.run("adamww_"), phi.NotFoundError, "did you mean 'adamw_'"),
        (lambda op, x: phi.run(["adam"]), phi.NotFoundError, "unknown op"),
        (lambda op, x: phi.run(op, x), phi.InvalidArgumentError, "input y is missing"),
        (lambda op, x: phi.run(op, x, x, 2.0), phi.InvalidArgumentError, "attributes go by name"),
        (lambda op, x: phi.run(op, x, x, x=x), phi.InvalidArgumentError, "x is given both"),
        (lambda op, x: phi.run(op, x, x[:1]), phi.InvalidArgumentError, r"^axpy\d+: x is \(2,\) but y is \(1,\)"),
        (lambda op, x: phi.run(op, x, TensorMeta((2,), "f32")), phi.InvalidArgumentError, "y: .*not TensorMeta"),
    ],
)
def test_bad_calls(axpy, call, error, message):
    add_axpy_kernel(axpy)
    with pytest.raises(error, match=message):
        call(axpy, torch.ones(2))


def test_an_op_without_an_in_place_form(define_op):
    @define_op()
    def nothing(x):
        return x.dims

    with pytest.raises(phi.NotFoundError, match="no in-place form"):
        phi.run(f"{nothing.name}_", torch.ones(1))
    with pytest.raises(phi.InvalidArgumentError, match="expected a TensorMeta or None for each of: out"):
        phi.run(nothing.name, torch.ones(1))


def test_attributes_are_validated_from_their_annotations(define_op):
    @define_op()
    def op(x: TensorMeta, *, dtype: phi.DataType, mode: Literal["up", "down"] = "up", axes: list[int] | None = None):
        return TensorMeta(x.dims, dtype)

    seen = []
    phi.register_kernel(op.name, **CPU)(lambda out, **named: seen.append((out.data.dtype, named["axes"])))
    axes = [0]
    phi.run(op.name, torch.ones(1), dtype=torch.int8, axes=axes)
    axes.append(1)
    phi.run(op.name, torch.ones(1), dtype=torch.int8, axes=axes)
    phi.run(op.name, torch.ones(1), dtype="FP16")
    assert seen == [(torch.int8, [0]), (torch.int8, [0, 1]), (torch.float16, None)]
    with pytest.raises(phi.InvalidArgumentError, match="attribute dtype is missing"):
        phi.run(op.name, torch.ones(1))
    with pytest.raises(phi.InvalidArgumentError, match="mode is 'left': input should be 'up' or 'down'"):
        phi.run(op.name, torch.ones(1), dtype="int8", mode="left")


def test_runtime_attributes_are_checked_each_time_and_never_planned(define_op):
    inferred, seen = [], []

    @define_op()
    def op(
        x: TensorMeta, *, rate: Annotated[phi.Runtime[float], Field(le=1)] = 0.5, seed: phi.Runtime[int] | None = None
    ):
        inferred.append((rate, seed))
        return x

    with pytest.raises(phi.InvalidArgumentError, match="Runtime attribute"):
        phi.register_kernel(op.name, **CPU, when=lambda rate: True)(lambda **_: 0)
    phi.register_kernel(op.name, **CPU)(lambda x, rate, seed, out: (seen.append((rate, seed)), out.share(x)))
    for step in range(3):
        phi.run(op.name, torch.ones(1), rate=step / 2, seed=step)
    with pytest.raises(phi.InvalidArgumentError, match="rate is 1.5"):
        phi.run(op.name, torch.ones(1), rate=1.5, seed=0)
    assert (inferred, seen) == ([(None, None)], [(0, 0), (0.5, 1), (1, 2)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # torch's own, from forward-mode AD
def test_a_gradient_is_never_dropped_silently(axpy):
    add_axpy_kernel(axpy)
    x, y = torch.ones(2), torch.ones(2)
    phi.run(axpy, x, y)
    with pytest.raises(phi.InvalidArgumentError, match="y requires grad"):
        phi.run(axpy, x, y.requires_grad_())
    with torch.no_grad():
        assert phi.run(axpy, x, y).tolist() == [2, 2]
    with forward_ad.dual_level(), pytest.raises(phi.InvalidArgumentError, match="y carries a forward-mode tangent"):
        phi.run(axpy, x, forward_ad.make_dual(torch.ones(2), torch.ones(2)))


def test_an_op_that_never_records_may_write_a_leaf(define_op):
    @define_op(inplace={"out": "x"}, grad=False)
    def step(x: TensorMeta, y: TensorMeta, *, alpha: float = 1.0):
        return x

    add_axpy_kernel(step.name)
    x = torch.nn.Parameter(torch.ones(2))
    assert not phi.run(step.name, x, x).requires_grad
    assert phi.run(f"{step.name}_", x, torch.ones(2)).tolist() == [2, 2]
    assert x.is_leaf
    assert torch.is_grad_enabled()


def test_version_rises_when_torch_does_not_see_the_write(axpy):
    phi.register_kernel(axpy, **CPU)(lambda out, **_: out.numpy().fill(7))
    x, y = torch.ones(2), torch.ones(2)
    phi.run(f"{axpy}_", phi.DenseTensor(x), y)
    assert (x.tolist(), x._version, y._version) == ([7, 7], 1, 0)


def test_check_nan_inf(axpy):
    add_axpy_kernel(axpy)
    x = torch.tensor([1.0, math.inf])
    assert phi.run(axpy, x, x).isinf().any()
    with phi.flags(check_nan_inf=True):
        assert phi.run(axpy, x[:1], x[:1]).item() == 2
        with pytest.raises(phi.NonFiniteError, match=f"{axpy}: out holds NaN or inf.*test_run.py"):
            phi.run(axpy, x, x)


def test_results_can_be_pickled(split):
    result = pickle.loads(pickle.dumps(phi.run(split, torch.ones(1), 2)))
    assert (result.same.item(), result.shifted.item()) == (1, 3)
    stored = b"cphi.registry.result\nrestore\n(Vop\n(Va\nVb\nt(I1\nNttR."
    assert pickle.loads(stored)._asdict() == {"a": 1, "b": None}


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 4)), min_size=4, max_size=4))
def test_a_target_is_refused_exactly_when_it_overlaps(define_op, ranges):
    @define_op(inplace={"out": "a"})
    def op(a, b, c, d):
        return a

    phi.register_kernel(op.name, **CPU)(lambda **_: None)
    buffer = torch.zeros(16)
    target, *others = (set(range(start, start + length)) for start, length in ranges)
    overlaps = any(target & other for other in others)
    with pytest.raises(phi.InvalidArgumentError, match="overlaps") if overlaps else contextlib.nullcontext():
        phi.run(f"{op.name}_", *(buffer[start : start + length] for start, length in ranges))
