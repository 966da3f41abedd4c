"""What a step warns of, once."""

import warnings

import pytest
import torch

import phi
from tests.optim_support import NAMES, new_params, train


def warned_by(optimizer):
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(optimizer, range(2))
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"][0].detach().clone()]})
        train(optimizer, range(2))
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("name", NAMES)
def test_float16_moments(name):
    (message,) = warned_by(getattr(phi.optim, name)(new_params("cpu", torch.float16, [(3,)])))
    assert "Pass master_weights=True" in message


@pytest.mark.parametrize("remedy", [{"master_weights": True}, {"moment_dtype": torch.float32}], ids=str)
def test_its_remedies_keep_a_small_grads_square(remedy):
    param = torch.ones(1, dtype=torch.float16)
    optimizer = phi.optim.AdamW([param], lr=1e-3, weight_decay=0, **remedy)
    for grad in (1e-3, 0):
        param.grad = torch.full_like(param, grad)
        with warnings.catch_warnings(action="error"):
            optimizer.step()
    assert param.item() == pytest.approx(0.998, abs=6e-4)


@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_that_the_step_does_not_use(name):
    op, kind = name.lower(), getattr(phi.optim, name)
    running = train(kind(new_params("cpu", shapes=[(3,)])), range(2))
    kernel = phi.register_kernel(op, backend="CPU", dtypes="float32")(lambda **_: None)
    try:
        (message,) = warned_by(running)
        assert message.endswith(f"your kernel for {op} does not run. Register one for merged_{op}")
        other = phi.optim.Adam if name == "AdamW" else phi.optim.AdamW
        assert warned_by(other(new_params("cpu", shapes=[(3,)]))) == []
    finally:
        phi.unregister(kernel)
