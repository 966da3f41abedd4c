import json
import shlex
import sys

import pytest
import torch
from typer.testing import CliRunner

import phi
from phi.cli import app
from tests.support import HOST_ISAS, python

SCRIPT = """
import atexit, concurrent.futures, os, sys, time, torch, phi
print(__name__, sys.argv[1:])
os.system("echo from a child")
x = torch.ones(4, 6)
with phi.flags(use_stride_kernel=False):
    phi.run("add", x.T, 1)
atexit.register(print, "at exit")
pool = concurrent.futures.ThreadPoolExecutor()
pool.submit(lambda: (time.sleep(0.2), print("late"), phi.run("add", x, 1)))
os.chdir("/")
sys.stdout = open(os.devnull, "w") if "fail" in sys.argv else sys.stdout
if "fail" in sys.argv:
    raise KeyError("the script's own")
sys.exit(3)
"""

KERNELS = """
import argparse, phi, torch
argparse.ArgumentParser().parse_args()

@phi.elementwise(grad=True)
def halved(x, *, by=2.0):
    return x / by

def halved_reference(x):
    return x / 2

def other(x):
    raise KeyError
"""


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def run(line):
    return CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


@pytest.mark.parametrize("command", ["kernels", "explain", "trace", "check", "bench", "doctor"])
def test_each_command_has_help_and_json(command):
    result = run(f"{command} --help")
    assert (result.exit_code, "--json" in result.stdout) == (0, True)
    assert f"  {command} " in run("-h").stdout


def test_version_and_help():
    assert run("--version").stdout == f"phi {phi.__version__}\n"
    assert run("help check").stdout.startswith("Usage: phi check")


def test_a_file_stands_for_its_op_and_brings_its_reference(tmp_path, restored_registry):
    (file := tmp_path / "halving.py").write_text(KERNELS)
    assert run(f"kernels {file}").stdout.splitlines()[:2] == [
        "halved(x, *, by=2.0) -> out",
        "halved_grad(x, dout, *, by=2.0) -> dx",
    ]
    assert "halved_strided_triton (GPU" in run(f"explain {file} f32[3] --device gpu").stdout

    def timed(options):
        with phi.flags(cpu_isa="off"):
            return json.loads(
                run(f"bench {file} --elements 8 --device cpu --rounds 2 --no-compile --json {options}").stdout
            )

    assert timed("")["reference"]["name"] == "halved_reference()"
    assert timed("--reference torch.neg")["reference"]["name"] == "neg()"
    assert "KeyError" in timed("--reference other")["not_timed"]["other()"]
    assert timed("by=3")["not_timed"]["halved_reference()"] == "it does not take by"


def test_a_file_that_exits_is_told_why_it_cannot(tmp_path):
    (file := tmp_path / "exiting.py").write_text("import argparse\nargparse.ArgumentParser().exit()")
    assert "exiting.py:2; put what only a script should do under" in run(f"kernels {file}").stderr


def test_kernels():
    rows = {line.split()[0]: line.split()[1:] for line in run("kernels").stdout.splitlines()}
    assert rows["adamw"] == [*["f32", "f64", "f16", "bf16"] * 2, "CPU", "GPU"]
    assert "adamw_strided_triton" in run("kernels adamw_").stdout
    assert {each["name"] for each in json.loads(run("kernels 'adam?_triton' --json").stdout)} == {"adamw_triton"}
    assert [each["name"] for each in json.loads(run("kernels --json").stdout)] == [k.name for k in phi.list_kernels()]


def test_explain():
    line = "explain add x=f32[64,32].T@gpu y=f32[64]@gpu"
    x, y = phi.TensorMeta((32, 64), "float32", "gpu", (1, 32)), phi.TensorMeta((64,), "float32", "gpu")
    assert run(line).stdout == f"{phi.explain('add', x, y)}\n"
    assert json.loads(run(f"{line} --json").stdout)["kernel"]["name"] == "add_strided_triton"
    assert run("explain add f32[2] -inf").exit_code == run("explain cast f32[2] dtype=i8").exit_code == 0
    nothing_fits = run("explain add u8[2] u8[2]")
    assert (nothing_fits.exit_code, "not uint8" in nothing_fits.stdout) == (1, True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain ad f32[1] 1", "did you mean 'add'"),
        ("explain add x=f32[2 y=1", "do not match"),
        ("explain add f32[2] f32[3]", "do not broadcast"),
        ("explain add f32[2]", "y is missing (the op is add(x, y, *, axis=-1) -> out)"),
        ("explain sum f32[2] dim=0", "axis="),
        ("kernels nothing_like_it", "unknown op"),
        ("bench my_own", "add --import FILE.py"),
        ("explain my_own f32[2]", "add --import FILE.py"),
        ("kernels --import no_such_module", "cannot load no_such_module"),
        ("check missing.py", "no such Python file"),
        ("check add --backend tpu", "unknown backend"),
        ("check add -k none", "no kernel matches"),
        ("check add --reference json", "FILE.py:FUNCTION"),
        ("bench add --elements many", "expected a count"),
        ("bench add --elements 0", "from 1"),
        ("bench add --elements 2^50 --device cpu", "memory"),
        ("bench add f32[99999999,999999] 1", "memory"),
        ("bench add --dtype f33", "unknown dtype"),
        ("bench add f32[8]@cpu 1 --device gpu", "one place"),
        ("trace missing.py", "no script"),
        ("trace python3.12 train.py", "leave out python3.12"),
        ("trace -m no_such_module.main", "no module"),
        (f"trace --save {__file__}/out.html {__file__}", "cannot save"),
        ("check add scale --reference torch.add", "for one op, not for add, scale"),
        ("check add --arguments torch.nothing", "names no function"),
        (f"trace --save out.txt {__file__}", ".html"),
    ],
)
def test_bad_input_gets_one_line_and_no_traceback(line, message):
    result = run(line)
    errors = [each for each in result.stderr.splitlines() if not each.endswith(" ...")]
    assert (result.exit_code, result.stdout, len(errors)) == (2, "", 1)
    assert message in errors[0]


def test_bench():
    generated = json.loads(run("bench add_ --elements 2^10 --dtype bf16 --device cpu --rounds 2 --json").stdout)
    assert (generated["op"], generated["bytes_moved"]) == ("add_", 3 * 2048)
    given = run("bench add_reference x=f32[8,4].T y=2 --rounds 2").stdout
    assert "with 128 B of copies" in given
    assert f"add_strided_{HOST_ISAS[0]}" in given


def test_doctor():
    report = json.loads(run("doctor --json").stdout)
    assert (report["ok"], report["versions"]["torch"], report["instruction_set"]) == (
        True,
        torch.__version__,
        HOST_ISAS[0],
    )
    can_emulate = sys.platform == "linux" and not torch.cuda.is_available()
    assert any("FLAGS_emulate_gpu=1" in hint for hint in report["hints"]) == can_emulate
    with phi.flags(disabled_kernels="add_stirded*, sum_*"):
        assert run("doctor").stdout.count("in disabled_kernels matches no") == 1
    broken = phi.register_kernel("add", backend="CPU", dtypes="float32")(lambda x, y, axis, out: out.data.zero_())
    try:
        result = run("doctor")
    finally:
        phi.unregister(broken)
    assert (result.exit_code, "cpu: FAILED" in result.stdout) == (1, True)


@pytest.mark.slow
def test_trace_runs_a_script_as_python_would(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    done = python("-m", "phi", "trace", "--json", "-o", tmp_path / "t.html", script, "--lr", 3, "--help", check=False)
    (copy,) = json.loads(done.stdout)["copies"]
    assert (done.returncode, copy["caller"], copy["nbytes"]) == (3, f"{script}:7", 96)
    assert json.loads(done.stdout)["calls"] == 2
    assert "__main__ ['--lr', '3', '--help']" in done.stderr
    assert "train.py:7" in (tmp_path / "t.html").read_text()

    done = python("-m", "phi", "trace", script, "fail", "--json", check=False)
    assert (done.returncode, "add: x (layout)" in done.stdout) == (1, True)
    assert "KeyError" in done.stderr
    assert "runpy" not in done.stderr
    assert "--json goes to the script" in done.stderr


@pytest.mark.slow
def test_trace_runs_a_module(tmp_path):
    (data := tmp_path / "data.json").write_text("[1,   2]")
    done = python("-m", "phi", "trace", "-m", "json.tool", "--compact", data, tmp_path / "out.json")
    assert ((tmp_path / "out.json").read_text(), done.stdout.split()[:2]) == ("[1,2]\n", ["0", "calls,"])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_whose_name_is_not_utf8(tmp_path, restored_registry):
    (file := tmp_path / "caf\udce9.py").write_text(f"{KERNELS}\nhalved(torch.ones(2))")
    done = python("-m", "phi", "trace", "--json", "-o", tmp_path / "t.html", "-o", tmp_path / "t.json", file)
    assert "caf\\udce9.py" in str(json.loads(done.stdout)).replace("\\\\", "\\")
    assert json.loads(run(f"kernels {file} --json").stdout)[0]["source"].endswith("caf\\udce9.py:5")
    assert json.loads(run(f"explain {file} f32[3] --json").stdout)["kernel"]["source"].endswith("caf\\udce9.py:5")
    assert b"caf\\udce9.py" in str(phi.explain("halved", torch.ones(2))).encode()


@pytest.mark.parametrize("first", ["outer", "inner"])
@pytest.mark.parametrize("spelling", ["import {}", "from {} import halved"])
def test_a_file_stands_for_its_kernels_whatever_was_loaded_first(tmp_path, restored_registry, first, spelling):
    files = {name: tmp_path / f"{name}_{tmp_path.name}.py" for name in ("inner", "outer")}
    files["inner"].write_text(KERNELS)
    own = "import phi\nphi.elementwise('doubled')(lambda x: 2 * x)"
    files["outer"].write_text(f"{spelling.format(files['inner'].stem)}\n{own}")

    def ops_of(name):
        return {each["op"] for each in json.loads(run(f"kernels {files[name]} --import {files[first]} --json").stdout)}

    assert ops_of("outer") == {"halved", "halved_grad", "doubled"}
    assert ops_of("inner") == {"halved", "halved_grad"}


def test_doctor_names_a_missing_c_compiler(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("CC", "no-such-cc")
    assert "Triton needs a C compiler, but CC is 'no-such-cc'" in run("doctor").stdout
