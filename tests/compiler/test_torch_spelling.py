"""A formula in torch's spelling is its own reference: the same function runs on tensors."""

import math

import pytest
import torch
from torch.nn import functional

import phi
from phi import functor as fn

pytestmark = pytest.mark.usefixtures("restored_registry")

OVER_ELEMENTS = [
    lambda x, y: torch.add(x, y, alpha=2).sub(y.neg(), alpha=0.5).mul(y).div(3) + x.abs().pow(3) + torch.pow(2, y),
    lambda x, y: x.addcmul(x, y, value=0.5) + torch.addcdiv(y, x, y.exp(), value=-2) + x.lerp(y, 0.25),
    lambda x, y: x.sin() * y.cos() + torch.erf(x) + x.expm1() + y.exp2() + x.tanh() + torch.sigmoid(y),
    lambda x, y: (z := x.square() + 1).log() + z.log2() + z.log10() + z.log1p() + z.sqrt() + z.rsqrt() + z.reciprocal(),
    lambda x, y: x.floor() * y + x.ceil() + torch.sign(x) * y + x.detach() * y,
    lambda x, y: x.clamp(-0.5, 0.5) + torch.clip(y, max=0.3) + x.clamp_min(0.2) * x.clamp_max(0.1),
    lambda x, y: torch.maximum(x, y) + 2 * x.minimum(y) + 3 * torch.max(x, -y) + x.min(-y),
    lambda x, y: torch.where(x.gt(y), x, 2 * y) + x.where(x.le(0), y) + y.masked_fill(x.eq(0) | x.ge(1), 3),
    lambda x, y: x * x.lt(y).to(x.dtype) + y * x.ne(0) + y * (x / x).isnan() + 2 * y * (1 / x).isfinite(),
    lambda x, y: torch.zeros_like(x) + torch.ones_like(x) * y + torch.full_like(y, 3) * x,
    lambda x, y: torch.full_like(x > 0, 3) * x + (x > 0).masked_fill(y > 0, 2) * y,
    lambda x, y: functional.relu(x) + functional.leaky_relu(x, 0.1) * functional.elu(y, 0.5) + torch.nn.SiLU()(x),
    lambda x, y: functional.gelu(x) + functional.gelu(y, approximate="tanh") + functional.mish(x),
    lambda x, y: functional.softplus(400 * x) + functional.softplus(y, 2, 1) + functional.logsigmoid(400 * x),
]
OVER_ROWS = [
    lambda x, y: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * y,
    lambda x, y: (
        (x * y).sum(-1) + torch.logsumexp(x, dim=-1) + x.amax(-1) * y.amin(dim=(-1,), keepdim=True).squeeze(-1)
    ),
    lambda x, y: x.var(-1) + y.var(-1, False) + torch.std(x, dim=-1, correction=2) + y.std(-1, unbiased=False),
    lambda x, y: x.norm(dim=-1) + torch.norm(y, 1, -1) + torch.linalg.vector_norm(y, math.inf, -1),
    lambda x, y: functional.normalize(y, dim=-1) + functional.normalize(x, 1, -1, eps=0.1),
    lambda x, y: (400 * x).softmax(-1) + functional.softmax(y, dim=-1) * functional.log_softmax(400 * x, -1),
    lambda x, y: x.sum(-1).unsqueeze(-1) * y / x.shape[-1] ** 0.5 + x.size(-1) * y.size()[-1],
]


def made(decorator, formula):
    return decorator("spelled", grad=True)(formula)


def with_gradients(function, *inputs):
    inputs = [each.clone().requires_grad_() for each in inputs]
    result = function(*inputs)
    upstream = torch.linspace(1, 2, result.numel()).view(result.shape).to(result)
    return result, *torch.autograd.grad(result, inputs, upstream, materialize_grads=True)


@pytest.mark.parametrize(
    ("decorator", "formula"), [*((phi.elementwise, x) for x in OVER_ELEMENTS), *((phi.rowwise, x) for x in OVER_ROWS)]
)
def test_values_and_gradients_are_torchs(decorator, formula):
    x, y = torch.randn(2, 4, 9, dtype=torch.float64)
    x[0], x[1, :3] = 0, y[1, :3]  # kinks and ties
    with phi.flags(cpu_isa="off"):  # what is tested is the trace, which all backends share
        found = with_gradients(made(decorator, formula), x, y)
    torch.testing.assert_close(found, with_gradients(formula, x, y), rtol=1e-10, atol=1e-10)


def test_a_norm_as_transformers_writes_it_keeps_its_dtypes(place):
    def norm(x, weight):
        dtype, x = x.dtype, x.to(torch.float32)
        return (weight.float() * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).to(dtype)).to(dtype)

    x, weight = torch.randn(3, 16, dtype=torch.bfloat16, device=place), torch.randn(16, device=place)
    torch.testing.assert_close(made(phi.rowwise, norm)(x, weight), norm(x, weight))


def test_an_optimizers_reductions_are_over_the_param():
    def rule(param, grad, mean, *, lr=0.1):
        mean = mean.lerp(grad, 0.5)
        size = param.norm() / (mean.abs().max() + grad.std() + torch.mean(mean**2)) / param.numel()
        return {"param": torch.addcmul(param, mean.sign(), size, value=-lr), "mean": mean}

    param = torch.randn(3, 5, dtype=torch.float64)
    expected, optimizer = {"param": param.clone(), "mean": 0 * param}, phi.optimizer(op="merged_spelled")(rule)([param])
    for _ in range(2):
        param.grad = torch.randn_like(param)
        expected = rule(grad=param.grad, **expected)
        optimizer.step()
    torch.testing.assert_close({"param": param, "mean": optimizer.state[param]["mean"]}, expected)


@pytest.mark.parametrize(
    ("decorator", "formula", "advice"),
    [
        (phi.rowwise, lambda x: x / x.mean(), "over the whole tensor.*Give it dim=-1"),
        (phi.rowwise, lambda x: x / x.std(True), "over the whole tensor"),
        (phi.rowwise, lambda x: x / x.sum(0), "dim=0.*Give it dim=-1"),
        (phi.rowwise, lambda x: x / x.shape[0], "dim=0"),
        (phi.rowwise, lambda x: functional.normalize(x), "dim=1"),
        (phi.rowwise, lambda x: functional.softmax(x), "needs dim=-1"),
        (phi.rowwise, lambda x: x.sum(-1).sum(-1), "is given one number"),
        (phi.rowwise, lambda x: x.sum(-1, keepdim=True) + 1, r"End it with .squeeze\(-1\)"),
        (phi.rowwise, lambda x: x - x.mean(-1), "Give it keepdim=True"),
        (phi.rowwise, lambda x: x / (x.std(-1) + fn.mean(x)).clamp(min=1), "Give it keepdim=True"),
        (phi.rowwise, lambda x: (x.sum(-1) * x.amax(-1, keepdim=True)).squeeze(-1), "Give it keepdim=True"),
        (phi.rowwise, lambda x, y: x.logsumexp(-1) - y, "annotate it phi.PerRow"),
        (phi.rowwise, lambda x: x - x.max(-1, keepdim=True).values, r"Write x.amax\(-1"),
        (phi.rowwise, lambda x: x.norm(-1), "p of 1, 2 or inf"),
        (phi.rowwise, lambda x: x / x.numel(), r"x.size\(-1\)"),
        (phi.rowwise, lambda x: x.unsqueeze(-1), "one number for each row"),
        (phi.rowwise, lambda x: x.sum(-1, dtype=torch.float64), "unexpected keyword argument 'dtype'"),
        (phi.rowwise, lambda x: x - fn.mean(x, dim=-1), r"as in phi.functor.mean\(x\)"),
        (phi.elementwise, lambda x: x - x.mean(-1), "@phi.rowwise"),
        (phi.elementwise, lambda x: x.mul_(2), r"Write x = x.mul\("),
        (phi.elementwise, lambda x: functional.relu(x, inplace=True), "inplace=True"),
        (phi.elementwise, lambda x: x.to(torch.int32), "only to a float dtype"),
        (phi.elementwise, lambda x: x.to(torch.float8_e4m3fn) * x, "16 bits or more"),
        (phi.elementwise, lambda x: torch.add(x > 0, x > 1) * x, r"a \| b"),
        (phi.elementwise, lambda x, y: x if x.shape == y.shape else y, "cannot compare"),
        (phi.rowwise, lambda x, y: x if x.size() != y.size() else y, "cannot compare"),
        (phi.elementwise, lambda x: x.type_as(x + 1), "Take an input's"),
        (phi.elementwise, lambda x: x * torch.ones(3), "Make that one of its inputs"),
        (phi.elementwise, lambda x: torch.ones(3) * x, "Make that one of its inputs"),
        (phi.optimizer, lambda param, grad: param - grad.mean(-1), "takes no dim"),
        (phi.optimizer, lambda param, grad: param - grad / grad.shape[0], r"numel\(\) counts"),
        (phi.optimizer, lambda param, grad, *, decay=0.1: param if decay else grad, "phi.NoneIfZero"),
        (phi.optimizer, lambda param, grad, mean: (param, mean), '{"param": ..., "mean": ...}'),
    ],
)
def test_what_would_mean_something_else_says_what_to_write(decorator, formula, advice):
    with pytest.raises(phi.InvalidArgumentError, match=advice):
        decorator(**{"op" if decorator is phi.optimizer else "name": "refused"})(formula)


@pytest.mark.parametrize("dims", [(4, 1), (1,), ()])
@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: x * (2 * y).sum(-1, keepdim=True),
        lambda x, y: x * y.softmax(-1),
        lambda x, y: x / y.shape[-1],
        lambda x, y: x * torch.ones_like(y).sum(-1, keepdim=True),
        lambda x, y: x * (y - x.mean(-1, keepdim=True)).norm(dim=-1, keepdim=True),
    ],
)
def test_a_reduction_of_an_input_that_is_broadcast_along_the_row_is_refused(formula, dims):
    op, x, y = made(phi.rowwise, formula), torch.randn(4, 9), torch.randn(dims)
    with phi.flags(cpu_isa="off"):
        for fitting in ((x, y.expand_as(x)), (x[:, :1], y.expand(4, 1))):
            torch.testing.assert_close(op(*fitting), formula(*fitting))
        for given in (x, x.clone().requires_grad_()):
            with pytest.raises(phi.InvalidArgumentError, match="Expand that input"):
                op(given, y)


def test_an_input_that_is_broadcast_may_be_part_of_what_is_reduced():
    def formula(x, y):
        return x / (x * y).exp().sum(-1, keepdim=True) * y

    x, y = torch.randn(4, 9), torch.randn(4, 1)
    torch.testing.assert_close(with_gradients(made(phi.rowwise, formula), x, y), with_gradients(formula, x, y))


def test_a_reduction_without_keepdim_is_an_input_for_each_row():
    @phi.rowwise
    def shifted(x, shift: phi.PerRow):
        return x - shift

    def formula(x):
        return shifted(x, x.mean(-1)) * shifted(x, shift=x.amax(-1))

    x = torch.randn(4, 4)
    expected = (x - x.mean(-1, keepdim=True)) * (x - x.amax(-1, keepdim=True))
    torch.testing.assert_close(made(phi.rowwise, formula)(x), expected)


def test_a_missing_gradient_says_what_to_write():
    op = phi.elementwise("gradless")(lambda x: x.exp())
    with pytest.raises(phi.InvalidArgumentError, match="write grad=True in its decorator"):
        op(torch.ones(2, requires_grad=True))


def test_the_name_of_an_unregistered_op_is_free_with_its_gradients():
    phi.unregister(made(phi.elementwise, lambda x: x.exp()))
    _, gradient = with_gradients(made(phi.elementwise, lambda x: 3 * x), torch.zeros(2))
    assert gradient.tolist() == [3, 6]
