import pytest

from tests.support import GPU_DEVICE


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), "cpu"])
def place(request):
    """The torch device for the GPU's kernels, and for the best of the CPU's."""
    return GPU_DEVICE if request.param == "gpu" else "cpu"
