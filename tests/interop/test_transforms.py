"""Ops made from functions, under torch.func and on tensors that no loop can read."""

import contextlib
import math
import random

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.autograd.functional import jacobian
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, linearize, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

import phi
from phi import functor as fn
from tests.view_support import random_dims, random_view, values

pytestmark = [pytest.mark.usefixtures("ops"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def ours(x, bias):
    across, up, _ = phi.run("polar", phi.run("gated", x, x.flip(-1), bias, beta=2.0), bias)
    return phi.run("sum", phi.run("subtract", phi.run("multiply", across, up), phi.run("scale", x, scale=3.0)), axis=0)


def theirs(x, bias):
    radius = (x + bias) * x.flip(-1) * (2 * x.flip(-1)).sigmoid()
    return (radius * bias.cos() * radius * bias.sin() - 3 * x).sum(0)


def total(function):
    return lambda *inputs: function(*inputs).square().sum()


def through_vmap(function):
    def gradient(x, bias):
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(vmap(function, (0, None))(leaf, bias).sum(), leaf)

    return gradient


def with_duals(function):
    def tangent(x, bias):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()), bias)).tangent

    return tangent


TRANSFORMS = {
    "vmap": lambda f: vmap(f, (0, None)),
    "vmap_of_a_broadcast_input": lambda f: lambda x, bias: vmap(f, (None, 1))(x, x.T * bias[0]),
    "grad": lambda f: grad(total(f), (0, 1)),
    "per_sample_grad": lambda f: vmap(grad(total(f), 1), (0, None)),
    "backward_through_vmap": through_vmap,
    "jacrev": lambda f: jacrev(f, (0, 1)),
    "jacfwd": lambda f: jacfwd(f, 1),
    "jvp": lambda f: lambda *inputs: jvp(f, inputs, inputs),
    "forward_twice": lambda f: jacfwd(jacfwd(f, 1), 1),
    "hessian": lambda f: hessian(total(f), 1),
    "duals": with_duals,
    "functionalize": functionalize,
    "linearize": lambda f: lambda *inputs: linearize(f, *inputs)[1](*inputs),
    "vectorized_forward": lambda f: lambda *inputs: jacobian(f, inputs, vectorize=True, strategy="forward-mode"),
    "of_a_graph": lambda f: lambda *inputs: vmap(grad(total(make_fx(f)(*inputs)), 1), (None, 0))(inputs[0], inputs[0]),
    "vectorized_jacobian": lambda f: lambda *inputs: jacobian(f, inputs, vectorize=True),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_each_transform_agrees_with_plain_torch(transform, device):
    inputs = [torch.randn(dims, dtype=torch.float64, device=device) for dims in ((3, 4), (4,))]
    ours(*inputs)
    torch.testing.assert_close(TRANSFORMS[transform](ours)(*inputs), TRANSFORMS[transform](theirs)(*inputs))


def test_second_derivatives_run_in_the_loops(place):
    inputs = [torch.randn(dims, dtype=torch.float64, device=place, requires_grad=True) for dims in ((2, 3), (3,))]

    def second(function):
        slopes = torch.autograd.grad(total(function)(*inputs), inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in slopes), inputs)

    with phi.trace() as trace:
        torch.testing.assert_close(second(ours), second(theirs))
    assert "gated_grad_grad" in {event.op for event in trace.events}
    assert not any(event.kernel.name.endswith("torch_ops") for event in trace.events)


@pytest.mark.parametrize(
    "function", [fn.sigmoid, fn.tanh, fn.erf, fn.normal_cdf, fn.sin, fn.cos, fn.expm1, fn.log1p, fn.exp]
)
def test_a_third_derivative_also_at_zero(function):
    op = phi.elementwise("probe", grad=True)(lambda x: function(x))
    reference = torch.special.ndtr if function is fn.normal_cdf else getattr(torch, function.__name__)

    def third(f):
        y = f(x := torch.tensor([-0.5, 0, 0.3, 2], dtype=torch.float64, requires_grad=True))
        for _ in range(3):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y

    with phi.flags(cpu_isa="off"):
        torch.testing.assert_close(third(op), third(reference))


@pytest.mark.parametrize("dtype", [torch.double, torch.cdouble], ids=str)
def test_built_in_ops_have_second_derivatives(dtype):
    def function(x, y):
        product = phi.run("multiply", phi.run("add", x, y, axis=0), phi.run("contiguous", x).conj())
        return phi.run("sum", phi.run("cast", phi.run("multiply", product, y, axis=0), dtype="complex128"), axis=1)

    inputs = [values(dims, dtype).requires_grad_() for dims in ((2, 3), (2,))]
    with phi.flags(cpu_isa="off"):
        assert gradgradcheck(function, inputs, fast_mode=True)
        assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
        conjugate = inputs[0].detach().conj()
        torch.testing.assert_close(vmap(lambda x: phi.run("multiply", x.conj(), x))(conjugate), conjugate * inputs[0])


def test_the_rules_for_nan_hold_under_a_transform():
    op = phi.elementwise("root", grad=True)(lambda x: fn.where(x > 0, fn.sqrt(x), 0) + fn.sqrt(x * x))
    x = torch.tensor([-4.0, 0, 4, math.nan])
    expected = torch.tensor([-1, 0, 1.25, math.nan])
    for found in (vmap(grad(op))(x), jvp(op, (x,), (torch.ones(4),))[1]):
        torch.testing.assert_close(found, expected, equal_nan=True)


def test_a_batched_input_that_a_result_does_not_use_is_not_counted():
    op = phi.elementwise("apart", grad=True)(lambda w, x: {"square": w * w, "other": x * x})
    inputs = torch.tensor([1.0, 2.0]), torch.ones(3, 2)

    def derivatives(f):
        batched = vmap(lambda w, x: tuple(f(w, x)), (None, 0))
        return jvp(batched, inputs, inputs), hessian(lambda *both: sum(batched(*both)).sum(), (0, 1))(*inputs)

    torch.testing.assert_close(derivatives(op), derivatives(lambda w, x: (w * w, x * x)))


def test_where_torch_differentiates_the_ops_themselves():
    @phi.elementwise(grad=True)
    def stepped(x):
        return {"new": x * x + fn.stop_gradient(x), "old": x}

    def in_place(x):
        new, old = phi.run("stepped_", x.clone())
        return (new + old).sum()

    x = torch.tensor([1.0, 2.0])
    assert vmap(in_place)(x).tolist() == [3, 8]
    for function in (in_place, functionalize(lambda x: sum(stepped(x)).sum())):
        assert grad(function)(x).tolist() == jacfwd(function)(x).tolist() == [3, 5]


def test_in_place_under_vmap():
    x = torch.arange(6.0).view(2, 3)
    vmap(lambda row: phi.run("add_", row, torch.ones(3)))(x)
    assert x.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_what_an_op_cannot_do_names_it_and_what_to_add(ops):
    x = torch.ones(2, 2)
    with pytest.raises(
        phi.InvalidArgumentError, match=r"reverse: x has no storage, as under torch.vmap.*@phi.elementwise"
    ):
        vmap(ops.reverse)(x)
    with pytest.raises(phi.InvalidArgumentError, match=r"reverse: x is a Wrapper.*@phi.elementwise"):
        ops.reverse(Wrapper(x))
    plain = phi.elementwise("plain")(lambda x: 2 * x)
    assert vmap(plain)(x).tolist() == [[2, 2], [2, 2]]
    for transform in (lambda: grad(lambda x: vmap(plain)(x).sum())(x), lambda: jvp(plain, (x,), (x,))):
        with pytest.raises(
            phi.InvalidArgumentError, match=r"plain: x requires grad, but the op has no gradient \(its grad="
        ):
            transform()


class Wrapper(torch.Tensor):
    """It knows only torch's own ops, and may claim to be on any device."""

    @staticmethod
    def __new__(cls, inner, device=None):
        options = {"strides": inner.stride(), "dtype": inner.dtype, "device": device or inner.device}
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, **options)

    def __init__(self, inner, device=None):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        assert function.namespace == "aten"
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, function(*args, **kwargs))


def test_a_subclass_stays_one_and_the_trace_shows_the_kernel():
    inputs = [torch.randn(dims, requires_grad=True) for dims in ((3, 4), (4,))]
    wrapped = [Wrapper(each.detach()).requires_grad_() for each in inputs]
    with phi.trace() as trace:
        result = ours(*wrapped)
        gradients = torch.autograd.grad(result.sum(), wrapped)
    expected = theirs(*inputs)
    torch.testing.assert_close(
        [each.inner for each in (result, *gradients)], [expected, *torch.autograd.grad(expected.sum(), inputs)]
    )
    assert {event.kernel.name for event in trace.events} >= {
        "gated_torch_ops",
        "gated_grad_torch_ops",
        "sum_grad_torch_ops",
    }
    plan = phi.explain("gated", *wrapped)
    assert plan.kernel.name == "gated_torch_ops"
    assert "x is a Wrapper" in plan.candidates[1].reason


class Tagged(torch.Tensor):
    pass


class Counting(torch.Tensor):
    seen = frozenset()

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.seen |= {function}
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize("kind", [Tagged, Counting])
def test_a_subclass_with_memory_stays_one_and_runs_in_the_loops(kind, ops):
    x, bias = torch.randn(3, 4, requires_grad=True), torch.randn(4)
    with phi.trace() as trace, torch.device("cpu"):
        result = ours(x.as_subclass(kind), bias)
    assert type(result) is type(ops.reverse(bias.as_subclass(kind))) is kind
    assert not any(event.kernel.name.endswith("torch_ops") for event in trace.events)
    assert kind is Tagged or "phi_op" in {function.__name__ for function in kind.seen}
    found, expected = (torch.autograd.grad(y.sum(), x)[0] for y in (result, theirs(x, bias)))
    torch.testing.assert_close(found.as_subclass(torch.Tensor), expected)

    target = torch.ones(4).as_subclass(kind)
    assert phi.run("add_", target, 1) is target
    assert (target.tolist(), target._version) == ([2] * 4, 1)
    torch.compiler.reset()
    assert torch.compile(lambda x: phi.run("add", x, x), backend="aot_eager")(target).tolist() == [4] * 4


def test_a_device_without_loops():
    from torch._lazy import ts_backend

    with contextlib.suppress(RuntimeError):  # it has been already
        ts_backend.init()
    x, bias = torch.randn(3, 4), torch.randn(4)
    leaf = x.to("lazy").requires_grad_()
    with phi.trace() as trace:
        result = phi.run("gated", leaf, leaf, bias.to("lazy"))
    assert (result.device.type, trace.events[0].kernel.name) == ("lazy", "gated_torch_ops")
    torch.testing.assert_close(result.cpu(), (x + bias) * x * x.sigmoid())
    assert "lazy:0" in phi.explain("gated", leaf, leaf).model_dump_json()


CALLS = [
    *((op, 2, {}) for op in ("add", "subtract", "multiply", "gated", "polar")),
    *((op, 3, {}) for op in ("add_grad", "multiply_grad", "gated")),
    ("scale", 1, {"scale": 3, "bias": 2}),
    ("sum", 1, {}),
    ("contiguous", 1, {}),
    *(("cast", 1, {"dtype": dtype}) for dtype in ("bool", "bfloat16", "complex128")),
    ("fused_dropout_act_bias", 1, {"seed": 2**63 + 5, "offset": 7, "dropout_prob": 0.3}),
    ("fused_dropout_act_bias", 1, {"seed": 1, "dropout_prob": 1.0}),
]


@pytest.mark.parametrize(("op", "count", "attributes"), CALLS, ids=str)
def test_torchs_ops_give_what_the_reference_loop_gives(op, count, attributes):
    rng, compared = random.Random(op), 0
    for _ in range(25):
        dims = random_dims(rng)
        dtype = rng.choice([torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.complex64, torch.bool])
        shapes = [tuple(rng.choice([size, size, 1]) for size in dims)] * (count > 1) + [dims] * max(count - 1, 1)
        tensors = [random_view(rng, shape)[0].mul(2).to(dtype) for shape in shapes]
        try:
            with phi.flags(cpu_isa="off"):
                expected = phi.run(op, *tensors, **attributes)
        except phi.PhiError:
            continue
        found = phi.run(op, *map(Wrapper, tensors), **attributes)
        found = tree_map_only(Wrapper, lambda each: each.inner, list(found) if isinstance(found, tuple) else [found])
        bound = 2e-2 if dtype is torch.bfloat16 else 1e-4
        torch.testing.assert_close(
            found, list(expected) if isinstance(expected, tuple) else [expected], rtol=bound, atol=bound
        )
        compared += 1
    assert compared >= 5
