from unittest import mock

import torch

import phi
from phi.kernels import cpu, gpu
from phi.kernels.variant import DENSE
from phi.ops import OPTIMIZERS


def test_one_without_a_master_or_an_epsilon_needs_only_its_entry(define_op, device):
    @define_op(outputs="param_out", grad=False)
    def sgd(param: phi.TensorMeta, grad: phi.TensorMeta, learning_rate: phi.TensorMeta):
        return param

    @phi.functor.functor(scalars=["learning_rate"])
    def step(param, grad, learning_rate):
        return {"param_out": param - learning_rate * grad}

    with mock.patch.dict(OPTIMIZERS, {sgd.name: step}, clear=True):
        cpu.optimizers.register_optimizers(DENSE)
        gpu.optimizers.register_optimizers(DENSE)
    ones = torch.ones(3, device=device)
    assert phi.run(sgd.name, ones, ones, 0.25).tolist() == [0.75] * 3
