"""A trace of all copies on real architectures, against torch's profiler and against `phi.patch` itself."""

from functools import partial

import pytest
import torch

import phi
from tools.bench.training import ways
from tools.bench.training.debugger import language_step, resnet_step
from tools.bench.training.profiled import copied_and_reported

PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def _small_models(monkeypatch):
    for family in ("llama", "qwen3"):
        monkeypatch.setitem(ways.MODELS, family, (family, 512, 64, 128, 3, 4, 2, 16))


def traced(step):
    step()
    with phi.trace(torch_copies="all") as trace:
        step()
    return trace


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize(
    "make",
    [
        *(
            pytest.param(partial(language_step, ways.Job(family, 2, 32, dtype=dtype)), id=f"{family}, {dtype}")
            for family in ("llama", "qwen3")
            for dtype in (torch.float32, torch.bfloat16)
        ),
        pytest.param(partial(language_step, ways.Job("llama", 2, 32, lora=True)), id="LoRA"),
        pytest.param(partial(resnet_step, 2, 32), id="ResNet-50 under autocast"),
    ],
)
def test_the_bytes_that_the_profiler_shows_are_reported_at_a_forward_line(make, where):
    trace = traced(step := make(torch.device(where)))
    copied, reported = copied_and_reported(step, trace.torch_copies)
    assert reported >= 0.98 * copied > 0
    in_backward = {copy.caller.rpartition(":")[0] for copy in trace.torch_copies if copy.node}
    assert in_backward
    assert all("transformers" in file or "peft" in file for file in in_backward)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_what_is_said_of_phi_patch_comes_true(family):
    job, device = ways.Job(family, 2, 32), torch.device("cpu")
    before, after = (traced(language_step(job, device, way)).summary() for way in (ways.EAGER, ways.PHI))
    promised = [row for row in before.copies if "phi.patch" in row.advice]
    left = {(row.caller, row.kind): row.nbytes for row in after.copies}
    assert [row.caller for row in promised if left.get((row.caller, row.kind), 0) >= row.nbytes] == []
    assert sum(row.nbytes for row in promised) > 0.8 * (before.copied_bytes - after.copied_bytes) > 0
    assert any(row.module == f"model.layers.*.self_attn (3 {family.title()}Attention)" for row in promised)
    assert not any("did not see" in row.caller for row in (*after.step.lines, *after.copies))


def test_the_advice_on_a_cache_and_on_grouped_heads_fits_transformers():
    model = ways.build(ways.Job("llama", 2, 32), torch.device("cpu"))
    model.set_attn_implementation("eager")
    copies = traced(lambda: model(torch.ones(2, 32, dtype=torch.long), use_cache=True)).summary().copies
    assert any("use_cache=False" in row.advice for row in copies)
    grouped = [(row.kind, row.nbytes) for row in copies if "enable_gqa=True" in row.advice]
    assert grouped == [("expand", 3 * 2 * (2 * 4 * 32 * 16) * 2)]  # layers, keys and values, their dims, bfloat16
