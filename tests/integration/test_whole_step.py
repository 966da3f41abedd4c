"""The benchmark of a whole step, and examples/finetune_smollm2.py, with no download."""

import math
import re

import pytest
from PIL import Image

from tests.integration.training import DEVICE
from tests.support import ROOT, fresh_python
from tools.bench.results import Results


def test_offline_the_example_trains_random_weights_and_says_so(tmp_path):
    caches = dict.fromkeys(("HF_HOME", "HF_HUB_CACHE"), str(tmp_path / "cache"))
    options = "--steps", 6, "--batch", 1, "--context", 64, "--output", tmp_path / "plot.png"
    output = fresh_python(ROOT / "examples" / "finetune_smollm2.py", *options, **caches, HF_HUB_OFFLINE="1").stdout
    assert "Could not download HuggingFaceTB/SmolLM2-135M" in output
    assert "134,515,008 weights" in output  # as many as SmolLM2-135M has
    with Image.open(tmp_path / "plot.png") as image:
        assert "RANDOM WEIGHTS" in image.info["Title"]

    runs = re.findall(r"(.+): loss (\S+) at the start, (\S+) at the end; median step \S+ ms; peak (\S+) GiB", output)
    assert [name for name, *_ in runs] == ["eager", "phi", *["phi in a CUDA graph"] * (DEVICE != "cpu")]
    for _, first, last, peak in runs:
        assert float(first) == pytest.approx(math.log(49_152), abs=1)
        assert float(last) == pytest.approx(float(runs[0][2]), rel=1e-2)
        assert float(last) < float(first) - 0.5
        assert 0.5 < float(peak) <= float(runs[0][3])


def test_the_benchmark_writes_json(tmp_path):
    options = "--suite=training", "--device=cpu", "--elements=4096", "--rounds=2"
    fresh_python("-m", "tools.bench", *options, "--json", tmp_path / "run.json")
    races = Results.model_validate_json((tmp_path / "run.json").read_bytes()).races
    assert [race.table for race in races] == ["A training step"] * 2 + ["Its peak memory"] * 2
    assert all(each.median > 0 for race in races for each in race.timings)
