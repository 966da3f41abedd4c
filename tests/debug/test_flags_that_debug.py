"""Each error names the op, the argument and the caller's line, on every call and not just the first."""

import inspect

import pytest
import torch

import phi


def message_of(error, call):
    messages = []
    for _ in range(2):
        with pytest.raises(error) as caught:
            call()
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    assert f"{__file__}:{inspect.getsourcelines(call)[1]}" in messages[0]
    return messages[0]


def test_forbid_copies(device):
    x = torch.ones(2, 3, device=device)
    with phi.flags(forbid_copies=True, use_stride_kernel=False):
        message = message_of(phi.CopyForbiddenError, lambda: phi.run("add", x.T.contiguous(), x.T))
    assert message.startswith("add: ")
    assert "\n  y: layout, 24 bytes" in message
    assert "use_stride_kernel is off" in message


def test_disabled_kernels():
    x = torch.ones(2, 3)
    with phi.flags(disabled_kernels="multiply_*"):
        message = message_of(phi.NotFoundError, lambda: phi.run("multiply", x, 2))
    assert message.startswith("multiply: ")
    assert "disabled_kernels has the pattern 'multiply_*'" in message
    assert "x: TensorMeta((2, 3), 'float32', 'cpu')" in message


def test_check_nan_inf(device):
    x, y = torch.ones(2, 2, 3, device=device)
    y[1, 2] = torch.nan
    with phi.flags(check_nan_inf=True):
        passed_on = message_of(phi.NonFiniteError, lambda: phi.run("add", x, y))
        made = message_of(phi.NonFiniteError, lambda: phi.run("multiply", x * 1e30, 1e30))
    assert passed_on.startswith("add: out holds NaN or inf")
    assert passed_on.endswith("the first at (1, 2); so does the input y")
    assert "6 of its 6 elements" in made
    assert "input" not in made


def test_in_a_backward_pass_and_an_optimizer(device):
    param = torch.ones(3, device=device, requires_grad=True)
    loss = (phi.run("multiply", param, 2) * torch.inf).sum()
    param.grad = torch.full_like(param, torch.nan)
    with phi.flags(check_nan_inf=True):
        assert "multiply_grad: dx" in message_of(phi.NonFiniteError, lambda: loss.backward(retain_graph=True))
        assert "the input grad[0]" in message_of(phi.NonFiniteError, lambda: phi.optim.AdamW([param]).step())
