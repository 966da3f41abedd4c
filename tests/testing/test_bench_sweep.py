import itertools
import shlex
import sys
from xml.etree import ElementTree

import pytest
import torch
from typer.testing import CliRunner

import phi
from phi.cli import app
from phi.testing import Sample, bench
from phi.testing.timer.sizes import read_sizes
from phi.testing.timer.sweep_report import Sweep
from phi.testing.timer.sweeping import sweep
from tests.support import add_axpy_kernel


def command(line):
    with phi.flags(cpu_isa="off"):
        return CliRunner().invoke(app, shlex.split(f"bench {line} --device cpu --rounds 2"), catch_exceptions=False)


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ("2^10, 2**11,1k , 1_024,4Ki,1e3", [1000, 1024, 2048, 4096]),
        ("2^2..2^4", [4, 8, 16]),
        ("3 .. 20,1M", [3, 6, 12, 20, 1 << 20]),
        (range(3, 0, -1), [1, 2, 3]),
    ],
)
def test_spellings_of_sizes(given, sizes):
    assert read_sizes(given) == sizes


def test_the_count_of_elements_varies_and_a_kernel_may_decline_some(axpy):
    add_axpy_kernel(axpy, "some", when=lambda x: x.numel > 2 or "too short")
    add_axpy_kernel(axpy, "long", priority=1, when=lambda x: x.numel > 4 or "too short")
    result = sweep(axpy, "2..8", lambda n: {"x": torch.ones(n), "y": Sample((n,), "float32")}, alpha=2.0, rounds=2)
    assert {name: list(each) for name, each in result.series().items()} == {
        "plain copy": [4, 8],
        "some": [4, 8],
        "long": [8],
    }
    assert "too short" in result.not_timed[2]
    assert "at size = 4, not timed: long" in str(result)
    assert Sweep.model_validate_json(result.model_dump_json()) == result
    generated = sweep(axpy, [16, 8], rounds=2)
    assert {size: each.bytes_moved for size, each in generated.results.items()} == {8: 96, 16: 192}
    with pytest.raises(phi.NotFoundError, match="too short"):
        sweep(axpy, [1, 2], lambda n: (torch.ones(n), torch.ones(n)))


def test_an_ops_own_arguments_go_before_the_options(define_op):
    seen = set()

    @define_op()
    def clash(x: phi.TensorMeta, *, backward: bool = False, compile: bool = False, plot: str = ""):
        return x

    @phi.register_kernel(clash.name, backend="CPU", dtypes="float32")
    def kernel(x, backward, compile, plot, out):
        seen.add((backward, compile, plot))
        out.data.zero_()

    own = {"backward": True, "compile": True, "plot": "mine"}
    assert bench(clash, torch.ones(2), **own, rounds=2).gradients == []
    assert list(sweep(clash, [2], torch.ones, **own, rounds=2).results) == [2]
    assert seen == {(True, True, "mine")}


def test_a_bad_sweep_is_refused_before_any_timing(axpy, tmp_path, monkeypatch):
    kernel = add_axpy_kernel(axpy, seen=(seen := []))
    (tmp_path / "folder.png").mkdir()
    (tmp_path / "file").touch()
    for arguments, options, message in [
        ([itertools.count(1)], {}, "1 to 64 sizes"),
        ([[]], {}, "has none"),
        ([8], {}, "expected a list"),
        ([[1.5]], {}, "whole number"),
        ([[8, 2**50]], {}, "memory"),
        ([[8], torch.ones(8)], {}, "expected a function"),
        ([[8]], {"elements": 8}, "leave out elements"),
        ([[8]], {"plot": tmp_path / "plot.txt"}, r"\.png, \.svg or \.pdf"),
        ([[8]], {"plot": tmp_path / "folder.png"}, "is a folder"),
        ([[8]], {"plot": tmp_path / "file" / "plot.png"}, "is not a folder"),
    ]:
        with pytest.raises(phi.InvalidArgumentError, match=message):
            sweep(kernel, *arguments, **options)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(phi.PhiError, match="needs matplotlib, .*`plot` extra"):
        sweep(kernel, [8], plot=tmp_path / "new" / "plot.png")
    assert (seen, (tmp_path / "new").exists()) == ([], False)


@pytest.mark.slow
def test_plots_keep_names_as_text(axpy, tmp_path):
    names = ["_hidden", r"$\nonsense{$", "<b>&"]
    for priority, name in enumerate(names):
        add_axpy_kernel(axpy, name, priority=priority)
    result = sweep(axpy, "4..16", rounds=2, plot=tmp_path / "new" / "plot.svg")
    texts = {each.text for each in ElementTree.parse(tmp_path / "new" / "plot.svg").iter() if each.text}
    assert texts >= {*names, "plain copy", "elements", "16", result.title()}
    result.plot(tmp_path / "plot.PDF")
    assert (tmp_path / "plot.PDF").read_bytes().startswith(b"%PDF")
    assert command(f"{axpy} --sweep 8 --plot {tmp_path}/plot.png").exit_code == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_sweeps_a_name_or_the_elements():
    def swept(line):
        result = Sweep.model_validate_json(command(f"{line} --json").stdout)
        return result.name, {size: each.inputs for size, each in result.results.items()}

    assert swept("add f32[T,2].T y=f32[2xT] --sweep 'T = 3' --backward") == (
        "T",
        {3: {"x": "(2, 3) with strides (1, 2)", "y": "(2, 3)"}},
    )
    for option in ("2^2..2^3", "'N=4, 8'"):
        assert swept(f"scale --sweep {option}") == ("elements", {4: {"x": "(1, 4)"}, 8: {"x": "(1, 8)"}})
    shown = command("scale f32[N] --sweep N=1k --backward --reference torch.neg --no-compile").stdout
    assert all(part in shown for part in ("forward and backward", "1,024", "neg()"))
    assert "torch.compile" not in shown


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("scale --plot out.png", "--plot draws a sweep"),
        ("scale --sweep 8 --plot out.gif", ".png, .svg or .pdf"),
        ("scale --sweep 1..2^99", "1 to 64 sizes"),
        ("scale --sweep 8,2^50", "memory"),
        ("scale --sweep 0..8", "whole number from 1"),
        ("scale --sweep 8..4", "backwards"),
        ("scale --sweep 4-8", "expected a count"),
        ("scale --sweep 1,024", "1_024"),
        ("scale --sweep 4 --sweep 8", "only one size"),
        ("scale --sweep 8 --elements 8", "leave out --elements"),
        ("scale f32[N] --sweep N=4, 8", "quote"),
        ("scale f32[4*N] --sweep N=4", "no arithmetic"),
        ("scale f32[N] --sweep 4,8", "name the size"),
        ("scale f32[4] --sweep N=4", "no argument has N"),
        ("sum f32[4] --sweep axis=1", "axis=axis"),
        ("add f32[N] f32[3] --sweep N=3,4", "N = 4: add"),
        ("add_ --backward", "in place"),
        ("add --compile", "nothing to compile"),
    ],
)
def test_the_command_names_the_cause(line, message):
    result = command(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
