import pytest
import torch

from tests.interop.user_ops import define


@pytest.fixture
def ops(restored_registry):
    return define()


@pytest.fixture(
    params=[
        pytest.param(("cpu", "aot_eager"), id="aot_eager"),
        pytest.param(("cuda", "inductor"), id="inductor", marks=pytest.mark.cuda),
    ]
)
def compiler(request):
    """A device, and `torch.compile` for it as one graph. On a CPU Inductor's C++ takes too long for every test."""
    device, backend = request.param
    torch.compiler.reset()
    return device, lambda function, **options: torch.compile(function, fullgraph=True, backend=backend, **options)
