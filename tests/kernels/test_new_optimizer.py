import torch

import phi
from phi.kernels.define.optimizers import register_optimizer


def test_one_without_a_master_or_an_epsilon_needs_only_its_functor(define_op, device):
    @define_op(outputs="param_out", grad=False)
    def sgd(param: phi.TensorMeta, grad: phi.TensorMeta, learning_rate: phi.TensorMeta):
        return param

    @phi.functor.functor(scalars=["learning_rate"])
    def step(param, grad, learning_rate):
        return {"param_out": param - learning_rate * grad}

    register_optimizer(sgd.name, step)
    ones = torch.ones(3, device=device)
    assert phi.run(sgd.name, ones, ones, 0.25).tolist() == [0.75] * 3
