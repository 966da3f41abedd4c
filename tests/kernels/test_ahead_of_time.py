"""The Triton kernels compile for GPUs that this machine does not have, and the assembly is what it should be."""

import json
import re

import pytest

from tests.support import ROOT, python

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_compiles(target):
    calls = json.loads(python(ROOT / "tests" / "kernels" / "compile_ahead.py", target).stdout)
    launches = [launch for call in calls.values() for launch in call]
    assert all(calls.values()), "each call has a launch"
    assert all(launch["binary_bytes"] > 1000 and target in launch["assembly"] for launch in launches)
    assert not any(re.search(r"\b(atom|red)\.|_atomic_", launch["assembly"]) for launch in launches)
    if target == "gfx942":
        assert re.search(r"_load_dwordx4", calls["float32"][0]["assembly"])
        return

    assert all(launch["plain_parameters"] for launch in launches)
    for launch in launches:
        first = re.search(r"griddepcontrol\.wait|\b(ld|st)\.(volatile\.)?global|$", launch["assembly"])[0]
        assert (first == "griddepcontrol.wait") == (target != "sm_80"), "it may start early, and must wait first"
    for name, followed in {
        "float32": [True, False],
        "one_block": [False],
        "merged": [True, False] * 2 + [False],
    }.items():
        leads = ["griddepcontrol.launch_dependents" in launch["assembly"] for launch in calls[name]]
        assert leads == [each and target != "sm_80" for each in followed], "only a loop of phi's may start early"
    for name in ("float32", "bfloat16", "float16_with_every_option"):
        ptx = calls[name][0]["assembly"]
        assert re.search(r"ld\.global\.v[48]", ptx), name
        assert re.search(r"st\.global\.v[48]", ptx), name
        assert re.search(r"(mul\.wide|shl\.b64)", ptx), "offsets must be 64-bit"
    assert not re.search(r"(ld|st)\.global\.v", calls["unaligned"][0]["assembly"])
    assert "bar.sync" in calls["one_block"][0]["assembly"]

    for name in ("radam", "radam_param_shaped"):
        scalars, elements = (launch["assembly"] for launch in calls[name])
        assert re.search(r"st\.global\.v[48]", elements), name
        assert "div.rn.f64" in scalars
        assert not re.search(r"(add|mul|fma|div)\S*\.f64", elements), "each thread would repeat the scalars' work"

    for name, vectors in {"transposed": 2, "short_rows": 1, "summed": 4}.items():  # of a tensor, in each thread
        ptx = calls[name][0]["assembly"]
        assert len(re.findall(r"ld\.global\.v4", ptx)) >= 2 * vectors, name
        assert len(re.findall(r"st\.global\.v4", ptx)) == vectors, name

    _, norm, _, elements, _ = (launch["assembly"] for launch in calls["merged"])
    assert re.search(r"ld\.global\.v4", norm)
    assert len(re.findall(r"ld\.global\.v4", elements)) * 3 == len(re.findall(r"st\.global\.v4", elements)) * 4 > 0
    assert not re.search(r"(add|mul|fma|div)\S*\.f64", elements)

    coded = calls["small_state"][-2]["assembly"]
    assert len(re.findall(r"ld\.global\.v4", coded)) == 7, "a thread's block of five tensors, of which two are wider"

    dropout = calls["dropout"][0]["assembly"]
    assert len(re.findall(r"st\.global\.v[24]", dropout)) == 4, "dst and the mask, for 16 elements"
    assert len(re.findall(r"mul\.(wide\.u32|lo\.s64)", dropout)) <= 2 * 20 + 4, "two Philox calls"

    for name, tensors in {"rms_norm": 2, "rope": 4}.items():  # x is read once, or with its partners twice
        ptx = calls[name][0]["assembly"]
        loads, stores = (len(re.findall(rf"{kind}\.global\S*\.v[24]", ptx)) for kind in ("ld", "st"))
        assert ptx.count("ld.global") == loads == tensors * stores, name
    assert all("cp.async" in calls[name][0]["assembly"] for name in ("norm_grad", "loss"))

    exact = calls["compatible"][1]["assembly"]
    assert all(instruction in exact for instruction in ("div.rn.f32", "sqrt.rn.f32", "fma.rn.f32"))
    assert not re.search(r"\.ftz|\.approx|div\.full", exact)
