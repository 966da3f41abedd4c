"""A program may give its own op the name of a built-in one. phi's layers, patch and optimizers must not run that."""

import contextlib

import pytest
import torch

import phi
from phi.registry.define.table import all_or_nothing, registered
from tests import layer_support
from tests.optim_support import MODES, NAMES, everything_of, new_params, train
from tests.patching import models
from tests.stress.workloads import assert_equal

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def every_name_taken():
    with contextlib.suppress(StopIteration), all_or_nothing():
        for name in [op.name for op in registered() if op.yields]:
            phi.register_op(name)(lambda x: x)
        yield
        raise StopIteration  # which puts the table back


def layers():
    each = layer_support.LAYERS.values()
    return [x for layer in each for x in layer_support.both_ways(layer.ours, layer.tensors(3, 8))]


def dropout():
    return layer_support.both_ways(phi.nn.fused_dropout_act_bias, [torch.randn(3, 8), torch.randn(8)])


def patched_model():
    ids = models.tokens(length=140)
    return models.both_ways(models.patched_copy(models.Model(blocks=1))[0], ids, ids)[0]


def optimizers():
    made = [getattr(phi.optim, name)(new_params("cpu", x), **own) for name in NAMES for x, own in MODES.values()]
    made += [phi.optim.Lamb(new_params("cpu")), phi.optim.Muon(new_params("cpu", shapes=[(4, 6)]))]
    return [x for each in made for x in everything_of(train(each, range(2))).values()]


def conjugated_gradient():
    param = torch.nn.Parameter(torch.randn(5, dtype=torch.cfloat))
    param.grad = torch.randn_like(param).conj()
    phi.optim.SGD([param], lr=0.5).step()
    return [param.detach()]


def clipping():
    params = new_params("cpu")
    for param in params:
        param.grad = torch.randn_like(param)
    return [phi.optim.clip_grad_norm_(params, 0.5), *(param.grad for param in params)]


@pytest.mark.parametrize("work", [layers, dropout, patched_model, optimizers, conjugated_gradient, clipping])
def test_the_same_bits_once_every_name_is_taken(work):
    torch.manual_seed(0)
    expected = work()
    torch.manual_seed(0)
    with every_name_taken():
        assert_equal(work(), expected)
