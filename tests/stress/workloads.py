"""A small job for each way into phi. Its results depend on its arguments alone, and on no default of torch's."""

import torch

import phi
from tests.optim_support import everything_of
from tests.support import same_bits


def values(place, *dims, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(dims, generator=generator, dtype=torch.float32, device="cpu").to(place)


def new_optimizer(place, size=8, seed=0, **options):
    """Two groups that take a call each, with grads."""
    params = [torch.nn.Parameter(values(place, size + index, seed=seed)) for index in range(3)]
    for param in params:
        param.grad = values(place, len(param), seed=seed + 1)
    return phi.optim.AdamW([{"params": params[:2]}, {"params": params[2:], "maximize": True}], lr=0.1, **options)


def arithmetic(place, size, seed):
    x = values(place, size, 4, seed=seed)
    return [phi.run("add", x, x), phi.run("scale_", x, scale=seed + 2.0)]


def sums(place, size, seed):
    x = values(place, size, 4, seed=seed)
    return [phi.run("sum", x), phi.run("merged_norm", [x, x.flatten()])]


def steps(place, size, seed):
    """The second is a replay, with a grad at a new address."""
    optimizer = new_optimizer(place, size, seed, max_grad_norm=1.0)
    optimizer.step()
    param = optimizer.param_groups[0]["params"][0]
    param.grad = param.grad * 2
    optimizer.step()
    return [optimizer.grad_norm, *everything_of(optimizer).values()]


def dropout(place, size, seed):
    x, bias = values(place, size, 4, seed=seed).requires_grad_(), values(place, 4).requires_grad_()
    masked = phi.run("fused_dropout_act_bias", x, bias, seed=seed, dropout_prob=0.5, outputs="dst").dst
    result = phi.nn.fused_dropout_act_bias(masked, bias, training=False)
    return [result, *(torch.autograd.grad(result, (x, bias), x.detach()) if result.requires_grad else ())]


WORKLOADS = [arithmetic, sums, steps, dropout]


def assert_equal(found, expected):
    assert [same_bits(*pair) for pair in zip(found, expected, strict=True)] == [True] * len(expected)
