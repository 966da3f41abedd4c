import json

import numpy as np
import pytest
import torch

import phi
from tests.support import ROOT

ORACLE = ROOT / "tests" / "oracle"
CASES = [case for case in json.loads((ORACLE / "cases.json").read_text()) if case["op"] in ("adam", "adamw", "radam")]


@pytest.fixture(scope="module")
def arrays():
    with np.load(ORACLE / "arrays.npz") as loaded:
        yield loaded


def test_every_recorded_optimizer_case_is_run():
    assert len(CASES) == 96


@pytest.mark.parametrize("suffix", ["", "_"], ids=["out_of_place", "in_place"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_matches_paddle(case, suffix, device, arrays):
    inputs = {name: key and torch.from_numpy(arrays[key]).to(device) for name, key in case["inputs"].items()}
    for name, view in case.get("views", {}).items():
        inputs[name] = inputs[name].as_strided(view["shape"], view["strides"], view["offset"])

    for grad in inputs["grad"] if case.get("steps") else [inputs["grad"]]:
        result = phi.run(case["op"] + suffix, **inputs | {"grad": grad}, **case["attrs"])
        if not suffix:
            inputs |= {name.removesuffix("_out"): value for name, value in result._asdict().items()}

    for name, key in case["outputs"].items():
        got, want = inputs[name.removesuffix("_out")], arrays[key]
        assert got is getattr(result, name)
        np.testing.assert_allclose(got.cpu().numpy(), want, rtol=case["rtol"], atol=case["atol"], strict=True)
