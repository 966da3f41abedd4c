"""Ops on DTensors, and on results of collectives that have not arrived yet."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.functional import gelu, silu

import phi
from phi import functor as fn
from tests.integration.sharded_model import cpu_mesh
from tests.layer_support import LAYERS, as_tuple


def gate(x, weight):
    return x * fn.sigmoid(x) * weight


def data():
    torch.manual_seed(0)
    return torch.randn(16, 16), torch.randn(16), torch.randn(16, 16)


def gradients(function, x, weight, dout):
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, dout)


def sharded(axis, compiled):
    op, mesh, whole = phi.elementwise(grad=True)(gate), cpu_mesh(), data()
    placements = Shard(axis), Shard(0) if axis else Replicate(), Shard(axis)
    x, weight, dout = (distribute_tensor(each, mesh, [placed]) for each, placed in zip(whole, placements, strict=True))
    for ours, theirs in (
        (op, lambda x, weight: silu(x) * weight),
        (lambda x, weight: phi.run("add", x, weight), torch.add),
        (lambda x, weight: phi.nn.fused_dropout_act_bias(x, weight, training=False), lambda x, bias: gelu(x + bias)),
    ):
        ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
        with CommDebugMode() if not compiled else torch.enable_grad() as traffic:
            found = gradients(ours, x, weight, dout)
        assert compiled or traffic.get_total_counts() == 0
        assert [each.placements[0] for each in found] == [Shard(axis), Shard(axis), Shard(0) if axis else Partial()]
        torch.testing.assert_close([each.full_tensor() for each in found], list(gradients(theirs, *whole)))
    assert phi.run("add_", x, 1).placements == (Shard(axis),)
    assert torch.equal(x.full_tensor(), data()[0] + 1)


@pytest.mark.parametrize(("axis", "compiled"), [(0, False), (1, False), (0, True)])
def test_a_dtensor_keeps_its_placements_and_nothing_is_sent(on_two_ranks, axis, compiled):
    on_two_ranks(sharded, axis, compiled)


def whole_language(x, y):
    smooth = (
        fn.normal_cdf(y)
        + fn.erf(x)
        + fn.tanh(y)
        + fn.sin(x) * fn.cos(y)
        + fn.log1p(x * x)
        + fn.expm1(y)
        + fn.fast_exp2(x)
    )
    roots = fn.sqrt(abs(x)) + fn.log(fn.exp(y) + 1) / fn.sqrt_rounded(2 + x * x) - fn.fma(x, y, fn.sigmoid(x))
    chosen = fn.where((x <= y) & (x != 0) | ~(y >= 1), fn.maximum(x, y), fn.minimum(x, 0.5)) + fn.clamp(x, y, 1)
    return smooth + roots + chosen + fn.floor(x) * fn.sign(y) + fn.round_to(x, y) + (x == y)


def every_primitive():
    op, (x, _, y) = phi.elementwise(grad=True)(whole_language), data()
    found = gradients(op, *(distribute_tensor(each, cpu_mesh(), [Shard(0)]) for each in (x, y, x)))
    assert {each.placements for each in found} == {(Shard(0),)}
    expected = list(gradients(op, x, y, x))
    torch.testing.assert_close([each.full_tensor() for each in found], expected, atol=1e-4, rtol=1e-4)


def test_every_primitive_has_a_rule_for_shards(on_two_ranks):
    on_two_ranks(every_primitive)


def layers_on_rows():
    mesh = cpu_mesh()
    for name, layer in LAYERS.items():
        torch.manual_seed(0)
        whole, labels = layer.tensors(16, 8), torch.arange(16) % 8
        placed = [
            distribute_tensor(x, mesh, [Shard(0) if x.ndim == 2 else Replicate()]).requires_grad_() for x in whole
        ]
        ours, theirs = layer.ours, layer.theirs
        if name == "cross_entropy":
            ours = partial(phi.nn.cross_entropy, target=distribute_tensor(labels, mesh, [Shard(0)]), reduction="none")
            theirs = partial(torch.nn.functional.cross_entropy, target=labels, reduction="none")
        with CommDebugMode() as traffic:
            results = as_tuple(ours(*placed))
            found = *results, *torch.autograd.grad(results, placed, [torch.ones_like(x) + x.detach() for x in results])
        assert traffic.get_total_counts() == 0 or name == "soft_cross_entropy", name  # whose mean is over all rows
        results = as_tuple(theirs(*(each.requires_grad_() for each in whole)))
        expected = *results, *torch.autograd.grad(results, whole, [1 + x.detach() for x in results])
        torch.testing.assert_close([each.full_tensor() for each in found], list(expected), atol=1e-4, rtol=1e-4)


def test_the_layers_keep_rows_on_their_ranks(on_two_ranks):
    on_two_ranks(layers_on_rows)


def whole_rows(axis):
    (x, weight, _), mesh, labels = data(), cpu_mesh(), torch.arange(16).masked_fill(torch.arange(16) < 5, -100)

    def loss(x, weight, labels):
        return phi.nn.cross_entropy(phi.nn.dropout_add_layer_norm(x, x, weight, weight)[0], labels)

    placed = distribute_tensor(x, mesh, [Shard(axis)]), distribute_tensor(weight, mesh), distribute_tensor(labels, mesh)
    torch.manual_seed(dist.get_rank())
    found = loss(*placed)
    torch.manual_seed(0)
    torch.testing.assert_close(found.full_tensor(), loss(x, weight, labels))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_dropout_and_a_mean_give_what_one_process_does(on_two_ranks, axis):
    on_two_ranks(whole_rows, axis)


def partial_sums():
    x = DTensor.from_local(torch.full((4,), 1.0 + dist.get_rank()), cpu_mesh(), [Partial()])
    return [phi.run(op, x, other).full_tensor().tolist() for op, other in (("add", 1), ("add", x), ("multiply", x))]


def test_a_partial_sum_counts_as_its_total(on_two_ranks):
    assert on_two_ranks(partial_sums) == [[[4] * 4, [6] * 4, [9] * 4]] * 2


def dropped(placement):
    (x, bias, dout), mesh = data(), cpu_mesh()
    placed = [distribute_tensor(*each) for each in ((x, mesh, [placement]), (bias, mesh), (dout, mesh, [placement]))]
    torch.manual_seed(dist.get_rank())
    found = gradients(phi.nn.fused_dropout_act_bias, *placed)
    assert found[0].placements == (placement,)
    torch.manual_seed(0)
    expected = gradients(phi.nn.fused_dropout_act_bias, x, bias, dout)
    torch.testing.assert_close([each.full_tensor() for each in found], list(expected))


@pytest.mark.parametrize("placement", [Shard(0), Replicate()], ids=str)
def test_dropout_draws_the_mask_of_one_process(on_two_ranks, placement):
    on_two_ranks(dropped, placement)


def awaited():
    x, bias, _ = data()
    for call in (lambda x: phi.run("add", x, x), lambda x: phi.nn.fused_dropout_act_bias(x, bias)):
        pending = all_reduce(x * (1 + dist.get_rank()), "sum", dist.group.WORLD)
        assert type(pending) is AsyncCollectiveTensor
        results = []
        for given in (pending, x + 2 * x):
            torch.manual_seed(1)
            results.append(call(given))
        assert torch.equal(*results)


def test_a_collectives_result_is_waited_for(on_two_ranks):
    on_two_ranks(awaited)
