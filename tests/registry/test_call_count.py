"""Host time cannot be tested, but the Python calls that make it up can be counted."""

import pytest
import torch

import phi
from tests.adam_support import adam_arguments
from tests.stress.faults import on_entering_phi


def calls_of(work):
    """The functions of phi's that a warm run of `work` enters."""
    for _ in range(3):
        work()
    entered = []
    with on_entering_phi(lambda code: entered.append(code.co_qualname)):
        work()
    return entered


def add():
    x, y = torch.ones(8, 4), torch.ones(4)
    return lambda: phi.run("add", x, y)


def add_in_place():
    x, y = torch.ones(8), torch.ones(8)
    return lambda: phi.run("add_", x, y)


def adamw():
    arguments = adam_arguments((8,), "cpu")
    return lambda: phi.run("adamw_", **arguments)


def forward_and_backward():
    x, y = torch.ones(8, requires_grad=True), torch.ones(8, requires_grad=True)
    dout = torch.ones(8)
    return lambda: torch.autograd.grad(phi.run("multiply", x, y), (x, y), dout)


def norm_of_a_list():
    tensors = [torch.ones(8) for _ in range(20)]
    return lambda: phi.run("merged_norm", tensors)


@pytest.mark.parametrize(
    ("make", "most"), [(add, 5), (add_in_place, 5), (adamw, 5), (forward_and_backward, 15), (norm_of_a_list, 31)]
)
def test_a_warm_call_enters_few_functions(make, most):
    entered = calls_of(make())
    assert len(entered) <= most, entered
