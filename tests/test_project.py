"""The import, the demo, the benchmark and the docs."""

import doctest
import math
import re

import pytest
import torch

import phi
from examples import fused_mlp
from tests.support import EMULATED, HOST_ISAS, ROOT, add_axpy_kernel, fresh_python, python
from tools import reference
from tools.bench import tables
from tools.bench.__main__ import SUITES
from tools.bench.optim import optimizers
from tools.bench.page import generated_files
from tools.bench.results import Results

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.slow
def test_compilers_are_loaded_only_when_a_call_needs_them():
    script = """
import sys, phi
from tests.adam_support import adam_arguments
for cap in ("off", "auto"):
    with phi.flags(cpu_isa=cap):
        phi.run("adamw_", **adam_arguments((2,), "cpu"))
    print([name for name in ("triton", "llvmlite", "torch._dynamo", "rich") if name in sys.modules])
"""
    assert fresh_python("-c", script).stdout.splitlines() == ["[]", "['llvmlite']"]


@pytest.mark.slow
def test_the_small_transformer_learns_and_follows_torch():
    output = python(ROOT / "examples" / "train_transformer.py", "--steps", 40).stdout
    assert f"Kernel: adamw_{'triton' if torch.cuda.is_available() else HOST_ISAS[0]}" in output
    first, last = map(float, re.search(r"Loss: (\S+) at the start, (\S+) ", output).groups())
    assert last < 0.75 * first
    assert float(re.search(r"Largest difference.*: (\S+)", output).group(1)) < 1e-5


@pytest.mark.slow
def test_the_demo_trains_the_same_model_in_less_memory():
    options = "--layers=1", "--batch=4", "--context=256", "--steps=3", "--vocabulary=16384"
    output = python(ROOT / "examples" / "demo.py", *options).stdout
    assert all(f": {op}" in output for op in ("rms_norm", "rope", "swiglu", "linear_cross_entropy"))
    rows = {title: re.search(f"{title}.*", output)[0] for title in ("time of a step", "peak memory", "first", "last")}
    times, peaks, first, last = ([float(x) for x in re.findall(r"[\d.]+", row)] for row in rows.values())
    assert min(times) > 0
    assert peaks[0] > 2 * 64  # MiB: the logits in float32, and their gradient
    assert peaks[0] > peaks[1] > 3 * 8  # the embedding, and its moments
    assert first[0] == pytest.approx(math.log(16384), abs=0.5)
    assert last[1] < first[1]
    assert float(re.search(r"Largest relative.*: (\S+)", output)[1]) < (1e-2 if torch.cuda.is_available() else 1e-5)


def test_the_fused_mlp_is_the_same_model_in_less_memory(capsys):
    fused_mlp.compare(phi.Place("gpu" if torch.cuda.is_available() else "cpu").device, 2, 1, 4, 64, 64)
    difference, before, after = map(float, re.findall(r"(?<=dropout: )\S+|\S+(?= MiB)", capsys.readouterr().out))
    assert difference < 1e-4
    assert 0 < after < before


def benchmark(device, path, *options):
    python("-m", "tools.bench", "--device", device, "--elements", 4096, "--rounds", 2, "--json", path, *options)
    results = Results.model_validate_json(path.read_bytes())
    assert all(0 < each.low <= each.median <= each.high for race in results.races for each in race.timings)
    return results


@pytest.mark.slow
def test_cpu_benchmark_writes_json(tmp_path):
    results = benchmark(
        "cpu", tmp_path / "run.json", *(f"--suite={name}" for name in SUITES if name not in ("training", "debugger"))
    )
    titles = {"`adamw_`", "`adamw_` on idle float32 weights", "`radam_`", "Views of 45 x 45 float32", "Mid sizes"}
    titles |= {"Dropout, 1 x 4096 float32", *optimizers.TABLES, "`@phi.elementwise`, 45 x 45 float32", None}
    titles |= {"Layers, forward and backward", "Layers at a mid size", "Other steps", "`AdamW` with small state"}
    assert {race.table for race in results.races} == titles
    assert f"| torch fused, µs | phi {HOST_ISAS[0]}, µs |" in tables.in_full(results)


@pytest.mark.cuda
@pytest.mark.no_sanitizer("it times the GPU")
def test_gpu_benchmark_writes_json(tmp_path):
    results = benchmark("gpu", tmp_path / "run.json", "--suite=adamw", "--suite=radam", "--suite=startup")
    assert [race.bytes_moved for race in results.races] == [4096 * 28, 4096 * 28, 4096 * 14, None, None, 4096 * 28]
    assert "share of copy" in tables.in_full(results)


def test_the_docs_show_the_stored_results():
    assert [path.name for path, text in generated_files().items() if path.read_text("utf-8") != text] == []


def test_a_run_of_some_suites_replaces_just_their_races():
    def run(machine, **titles):
        races = [{"title": title, "timings": [], "bytes_moved": mark} for title, mark in titles.items()]
        return Results(machine=machine, software="", races=races)

    assert run("one", a=1, b=1).updated(run("one", a=2, c=2)) == run("one", a=2, b=1, c=2)
    with pytest.raises(ValueError, match="two with"):
        run("one").updated(run("two"))


def test_a_summary_takes_the_fastest_peer_and_marks_a_loss():
    times = {"peer a": 6, "peer b": 10, "slow": 16, "phi a": 4, "phi b": 8}
    timings = [{"name": name, "median": time, "low": time, "high": time} for name, time in times.items()]
    results = Results(machine="", software="", races=[{"title": "race", "timings": timings}])
    shown = tables.against_peers(results, "", {"": "peer", "?": "slow"}, {"row": tables.Row("race")})
    assert shown.splitlines()[-1] == "| row | **0.75x to 1.50x** | 2.0x to 4.0x |"
    with pytest.raises(LookupError, match="no race for"):
        tables.against_peers(results, "", {"": "peer"}, {"row": tables.Row("another")})


def test_the_generated_pages_show_the_code():
    stale = [path.name for path, text in reference.pages().items() if path.read_text(encoding="utf-8") != text]
    assert stale == [], "run `make docs`"


def test_every_op_in_the_reference_has_a_summary():
    assert re.findall(r"^### (.*)\n\n- ", reference.ops.page(), re.MULTILINE) == [], "give these a docstring"


def test_reference_page_ignores_flags_and_users_registrations(axpy):
    plain = reference.ops.page()
    add_axpy_kernel(axpy)
    kernel = phi.register_kernel("contiguous", backend="CPU", layout="NHWC", dtypes="float32")(lambda x, out: None)
    try:
        with phi.flags(cpu_isa="off", use_stride_kernel=False, disabled_kernels="*_triton"):
            assert reference.ops.page() == plain
    finally:
        phi.unregister(kernel)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=name_of)
def test_examples_in_the_docs_run(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.no_sanitizer("it runs in a fork, and hangs under the sanitizer")
def test_the_guides_triton_kernel_runs(tmp_path):
    done = run_page(ROOT / "docs" / "writing-by-hand.md", tmp_path, FLAGS_emulate_gpu=str(EMULATED))
    assert "was not checked" not in done.stderr


def run_page(page, folder, **variables):
    """A page's blocks run in order, and print what the page's `text` blocks show, where ... stands for any text."""
    text, script = page.read_text(encoding="utf-8"), folder / "page.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), encoding="utf-8")
    done = python(script, **variables)
    shown = "".join(re.findall(r"```text\n(.*?)```", text, re.DOTALL))
    assert doctest.OutputChecker().check_output(shown, done.stdout, doctest.ELLIPSIS), done.stdout
    return done


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    assert [link for link in re.findall(r"\]\((?!https?:)([^)]+)", prose_of(page)) if not leads_somewhere(link)] == []


def test_the_readme_lists_every_page():
    rows = re.findall(r"^\|.*", prose_of(ROOT / "README.md"), re.MULTILINE)
    listed = re.findall(r"\]\((.*?)\)", "".join(rows))
    assert {ROOT / path for path in listed} == set(PAGES) - {ROOT / "README.md"}
