import json

import numpy as np
import pytest
import torch

import phi
from tests.support import ROOT, traced

ORACLE = ROOT / "tests" / "oracle"
RECORDED = json.loads((ORACLE / "cases.json").read_text())
CASES = [case for case in RECORDED if case["op"] in ("adam", "adamw", "radam")]
BINARY_CASES = [case for case in RECORDED if case["op"].removesuffix("_grad") in ("add", "subtract", "multiply")]
DROPOUT_CASES = [case for case in RECORDED if case["op"].startswith("fused_dropout_act_bias")]


@pytest.fixture(scope="module")
def arrays():
    with np.load(ORACLE / "arrays.npz") as loaded:
        yield loaded


def inputs_of(case, arrays, device):
    inputs = {name: key and torch.from_numpy(arrays[key]).to(device) for name, key in case["inputs"].items()}
    for name, view in case.get("views", {}).items():
        inputs[name] = inputs[name].as_strided(view["shape"], view["strides"], view["offset"])
    return inputs


def test_every_recorded_case_is_run():
    assert len(CASES) + len(BINARY_CASES) + len(DROPOUT_CASES) == len(RECORDED) == 282


@pytest.mark.parametrize("suffix", [pytest.param("", marks=pytest.mark.slow), "_"], ids=["out_of_place", "in_place"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_matches_paddle(case, suffix, device, arrays):
    inputs = inputs_of(case, arrays, device)
    for grad in inputs["grad"] if case.get("steps") else [inputs["grad"]]:
        result = phi.run(case["op"] + suffix, **inputs | {"grad": grad}, **case["attrs"])
        if not suffix:
            inputs |= {name.removesuffix("_out"): value for name, value in result._asdict().items()}

    for name, key in case["outputs"].items():
        got, want = inputs[name.removesuffix("_out")], arrays[key]
        assert got is getattr(result, name)
        np.testing.assert_allclose(got.cpu().numpy(), want, rtol=case["rtol"], atol=case["atol"], strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", BINARY_CASES, ids=lambda case: case["id"])
def test_binary_ops_match_paddle_with_the_stride_flags_on_and_off(case, device, arrays):
    inputs = inputs_of(case, arrays, device)
    read = ["dout"] if case["op"] in ("add_grad", "subtract_grad") else inputs
    views = [(name, "layout") for name in ("x", "y", "dout") if name in read and not inputs[name].is_contiguous()]
    for flags in ({}, {"use_stride_kernel": False}, {"use_stride_compute_kernel": False}):
        with phi.flags(flags):
            result, copies = traced(case["op"], **inputs, **case["attrs"])
        assert copies == (views if flags else [])
        for name, key in case["outputs"].items():
            got = result if name == "out" else getattr(result, name)
            np.testing.assert_allclose(got.cpu().numpy(), arrays[key], case["rtol"], case["atol"], strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", DROPOUT_CASES, ids=lambda case: case["id"])
def test_dropout_matches_paddle(case, device, arrays):
    result = phi.run(case["op"], **inputs_of(case, arrays, device), **case["attrs"])
    for name, key in case["outputs"].items():
        got = getattr(result, name).cpu().numpy()
        np.testing.assert_allclose(got, arrays[key], case["rtol"], case["atol"], strict=True)
