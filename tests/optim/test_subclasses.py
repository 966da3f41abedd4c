"""What users build on phi's optimizers keeps working."""

import typing

import pytest
import torch

import phi
from tests.optim_support import assert_same, new_params, train, twins_of


def test_state_that_a_subclass_makes_at_once_stays():
    class Anchored(phi.optim.AdamW):
        def add_param_group(self, group):
            super().add_param_group(group)
            for param in group["params"]:
                self.state[param] |= {"step": 5, "exp_avg": param.data + 1, "exp_avg_sq": param.data**2, "start": 7}

    (state,) = train(Anchored(new_params("cpu", shapes=[(3,)])), [0]).state.values()
    assert (state["step"], state["start"]) == (6, 7)


def test_a_subclass_may_have_its_own_attributes():
    class Watched(phi.optim.AdamW):
        max_grad_norm = property(lambda self: self._limit, lambda self, value: vars(self).update(_limit=value))

        def __setattr__(self, name, value):
            seen.append(name)
            super().__setattr__(name, value)

    seen, params = [], new_params("cpu")
    plain, watched = (kind(twins_of(params), eps=1.0, max_grad_norm=0.01) for kind in (phi.optim.AdamW, Watched))
    watched._rule = "cosine"
    assert_same(train(watched, range(3)), train(plain, range(3)))
    assert seen.count("grad_norm") == 3


@pytest.mark.parametrize(("ours", "base"), [(phi.optim.RAdam, torch.optim.RAdam), (phi.optim.AdamW, phi.optim.Adam)])
def test_a_mixin_is_constructed(ours, base):
    class Logged(base):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.log = []

    assert type("Both", (ours, Logged), {})(new_params("cpu")).log == []


def test_a_constructor_has_type_hints():
    hints = typing.get_type_hints(phi.optim.AdamW.__init__)
    assert (hints["eps"], hints["offload"], hints["max_grad_norm"]) == (float, bool, float | None)
    assert hints["master_weights"] == bool | typing.Literal["compact"]


def test_a_kernels_condition_is_asked_about_each_group():
    register = phi.register_kernel("merged_adamw", backend="CPU", dtypes="float32", when=lambda param: len(param) == 1)
    kernel, params = register(lambda param_out, **_: param_out.data[0].zero_()), new_params("cpu", shapes=[(3,)] * 2)
    try:
        train(phi.optim.AdamW([{"params": [param]} for param in params]), [0])
    finally:
        phi.unregister(kernel)
    assert not torch.cat(params).any()
