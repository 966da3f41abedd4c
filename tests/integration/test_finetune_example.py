"""examples/finetune.py, with no download."""

import http.server
import math
import re
import sys
import threading

import pytest
import tokenizers
import transformers
from PIL import Image

from examples import finetune
from tests.integration.training import DEVICE
from tests.support import ROOT, fresh_python

TINY_RUN = ("--steps", 6, "--batch", 1, "--context", 16)
WORDS = ["the", "quick", "brown", "fox", "jumps"]


@pytest.fixture
def failing_hub():
    """The address of a hub that is down, and the paths that it was asked for."""
    requests = []

    class Unavailable(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            self.send_error(503)

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Unavailable) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


@pytest.fixture
def run_on_tiny_model(tmp_path, monkeypatch):
    """Runs the example in this process, in a folder with a model and a text of 50 tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "tiny")
    sizes = {"vocab_size": len(WORDS), "n_positions": 64, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    (tmp_path / "text.txt").write_text(" ".join(WORDS * 10))
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        arguments = ("--model", "tiny", "--text", "text.txt", *TINY_RUN, *arguments)
        monkeypatch.setattr(sys, "argv", ["finetune.py", *map(str, arguments)])
        finetune.main()

    return run


def run_without_cache(folder, **variables):
    caches = dict.fromkeys(("HF_HOME", "HF_HUB_CACHE"), str(folder / "cache"))
    script = ROOT / "examples" / "finetune.py"
    return fresh_python(
        script, *TINY_RUN, "--context", 64, "--output", folder / "plot.png", **caches, **variables
    ).stdout


def runs_in(output):
    """The first loss, the last, and the peak of each."""
    runs = re.findall(r"(.+): loss (\S+) at the start, (\S+) at the end; median step \S+ ms; peak (\S+) GiB", output)
    assert [name for name, *_ in runs] == ["torch", "phi", *["phi in a CUDA graph"] * (DEVICE != "cpu")]
    return [tuple(map(float, figures)) for _, *figures in runs]


def title_of(path):
    with Image.open(path) as image:
        assert image.format == "PNG"
        return image.info["Title"]


def test_without_a_hub_it_asks_once_then_trains_random_weights_and_says_so(tmp_path, failing_hub):
    address, requests = failing_hub
    output = run_without_cache(tmp_path, HF_ENDPOINT=address, HF_HUB_OFFLINE="0", no_proxy="127.0.0.1")
    assert len([path for path in requests if "SmolLM2" in path]) == 1
    assert "Could not download HuggingFaceTB/SmolLM2-135M" in output
    assert "134,515,008 weights" in output  # as many as SmolLM2-135M has
    assert "RANDOM WEIGHTS" in title_of(tmp_path / "plot.png")

    runs = runs_in(output)
    for first, last, _ in runs:
        assert first == pytest.approx(math.log(49_152), abs=1)
        assert last == pytest.approx(runs[0][1], rel=1e-2)
        assert last < first - 0.5
    assert 0.5 < runs[1][2] <= runs[0][2]


def test_it_takes_a_folder_and_a_text(run_on_tiny_model, tmp_path, capsys):
    run_on_tiny_model()
    output = capsys.readouterr().out
    assert "50 tokens of text" in output
    assert "RANDOM" not in output
    plain, patched, *_ = runs_in(output)
    assert patched[:2] == pytest.approx(plain[:2], abs=2e-4 if DEVICE == "cpu" else 2e-2)
    assert title_of(tmp_path / "build" / "finetune.png").startswith("tiny, pretrained")


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--steps", 0, "--steps must be at least 5"),
        ("--batch", 0, "and --batch 1"),
        ("--context", 65, "the model takes at most 64 tokens"),
        ("--context", 51, "the text has only 50 tokens"),
        ("--text", "absent.txt", "--text absent.txt cannot be read"),
        ("--text", "tiny/model.safetensors", "cannot be read as UTF-8"),
        ("--model", "empty", "--model empty is no folder with a model"),
        ("--output", "plot.txt", "must name a .png file"),
        ("--output", "text.txt/plot.png", "cannot be written"),
        ("--device", "gpu:99", "this machine has no cuda:99"),
        ("--device", "abacus", "abacus"),
    ],
)
def test_a_bad_argument_gets_a_clear_message(run_on_tiny_model, option, value, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_on_tiny_model(option, value)
    assert message in capsys.readouterr().err.splitlines()[-1]
