"""The direct launch against the installed Triton's own, with no GPU."""

import json
import shutil

import pytest
import torch

from tests.support import python


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available() or not shutil.which("cc"), reason="builds a mock of CUDA's driver")
def test_the_driver_is_given_what_triton_would_give_it(tmp_path):
    pytest.importorskip("triton")
    (found,) = json.loads(python("-m", "tests.kernels.mock_driver", tmp_path, TRITON_CACHE_DIR=str(tmp_path)).stdout)
    direct, expected = found["direct"], found["triton"]
    assert (direct["launch"], direct["parameters"]) == (expected["launch"], expected["parameters"])
    assert sum(map(bool, direct["parameters"])) == found["given"]
    assert (direct["attributes"], expected["attributes"]) == ([1, 1], [0, 0])  # only phi's may start early
