"""`phi check` starts processes of its own, which takes seconds."""

import json

import pytest

from tests.support import fresh_python

KERNELS = """
import os, phi
print("loading")

@phi.register_op("twice")
def twice(x: phi.TensorMeta):
    return x

def plain(x):
    return 2 * x

@phi.register_kernel("twice", backend="CPU", dtypes="float32")
def good(x, out):
    print("a stray print")
    out.data.copy_(2 * x.data)

@phi.register_kernel("twice", backend="CPU", dtypes="float64")
def wrong(x, out):
    out.data.copy_(3 * x.data)

@phi.register_kernel("twice", backend="CPU", dtypes="float16")
def crashing(x, out):
    os._exit(9)
"""


def check(*arguments):
    return fresh_python("-m", "phi", "check", *arguments, check=False)


def test_a_file_is_checked_and_a_crash_is_a_finding(tmp_path):
    (file := tmp_path / "my kernels.py").write_text(KERNELS)
    done = check(file, "--reference", f"{file}:plain", "--json")
    kinds = {
        each["kernel"]: [failure["kind"] for failure in each["failures"]] for each in json.loads(done.stdout)["reports"]
    }
    assert (done.returncode, kinds) == (1, {"good": [], "wrong": ["wrong values"], "crashing": ["crashes"]})
    done = check("good", "--import", file, "--reference", f"{file}:plain")
    assert done.returncode == 0
    assert done.stdout.splitlines()[-1].startswith("1 passed, 0 failed, 0 skipped")


def test_checking_nothing_is_no_success():
    done = fresh_python("-m", "phi", "check", "add", "-k", "*baseline", check=False, FLAGS_cpu_isa="off")
    assert (done.returncode, "nothing was checked" in done.stdout) == (1, True)


WILD = """
import phi, triton, triton.language as tl

@phi.register_op("negate")
def negate(x: phi.TensorMeta):
    return x

@triton.jit
def negated(x, out, count, shift):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out + shift + at, -tl.load(x + at, at < count), at < count)

@phi.register_kernel("negate", backend="GPU", dtypes="float32")
def wild(x, out):
    negated[(triton.cdiv(x.numel, 128),)](x.data, out.data, x.numel, 1 << 42)

@phi.register_kernel("negate", backend="GPU", dtypes="float32", priority=1)
def good(x, out):
    negated[(triton.cdiv(x.numel, 128),)](x.data, out.data, x.numel, 0)
"""


@pytest.mark.cuda
def test_an_illegal_access_is_blamed_on_its_own_kernel(tmp_path):
    (file := tmp_path / "wild.py").write_text(WILD)
    wild, good = json.loads(check(file, "--reference", "torch:neg", "--json").stdout)["reports"]
    assert ("illegal memory access" in wild["failures"][0]["message"], good["status"]) == (True, "passed")


BESIDE = """
import phi, torch, triton

@phi.register_op("doubled")
def doubled(x: phi.TensorMeta, *, mode: str):
    return x

@phi.register_kernel("doubled", backend="CPU", dtypes="float32")
def tripled(x, mode, out):
    out.data.copy_(3 * x.data)

def doubled_arguments(dims, dtype):
    return {"x": phi.testing.Sample(dims, dtype), "mode": "twice"}
"""


def test_a_file_brings_its_arguments_and_its_reference_or_is_told_that_it_has_none(tmp_path):
    pytest.importorskip("triton")
    (file := tmp_path / "beside.py").write_text(BESIDE)
    done = check(file)
    assert (done.returncode, "leaked" in done.stderr) == (0, False)
    assert "the math of doubled was NOT checked: define doubled_reference" in done.stdout
    file.write_text(BESIDE + "def doubled_reference(x, mode): return 2 * x")
    done = check(file)
    assert (done.returncode, "NOT checked" in done.stdout) == (1, False)
    assert "against doubled_reference" in done.stdout


def test_a_file_that_loads_only_once_is_not_taken_for_a_crash(tmp_path):
    (file := tmp_path / "once.py").write_text(f"{KERNELS}\nos.mkdir({str(tmp_path / 'results')!r})")
    done = check(file)
    assert (done.returncode, done.stdout, "FileExistsError" in done.stderr) == (2, "", True)
    assert "imports your files again" in done.stderr.splitlines()[-1]


def test_a_file_stands_for_the_kernels_that_it_imports(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "inner.py").write_text(BESIDE)
    (file := tmp_path / "outer.py").write_text("from inner import doubled_arguments")
    for names in ([file], ["doubled", file], [file, "--import", file]):
        reports = json.loads(check(*names, "--json").stdout)["reports"]
        assert [(each["kernel"], each["status"]) for each in reports] == [("tripled", "passed")]


SIGNED = """
import phi, torch

@phi.register_op("soft", grad="soft_grad")
def soft(x: phi.TensorMeta):
    return x

@phi.register_op("soft_grad", outputs="dx")
def soft_grad(x: phi.TensorMeta, dout: phi.TensorMeta):
    return x

@phi.register_kernel("soft", backend="CPU", dtypes="float32")
def forward(x, out):
    out.data.copy_(x.data.exp().log1p())

@phi.register_kernel("soft_grad", backend="CPU", dtypes="float32")
def backward(x, dout, dx):
    dx.data.copy_(SIGN * x.data.sigmoid() * dout.data)
"""
SOFT_REFERENCE = "def soft_reference(x): return torch.logaddexp(x, torch.zeros_like(x))"


@pytest.mark.parametrize(("reference", "op"), [("", None), (SOFT_REFERENCE, None), (SOFT_REFERENCE, "soft")])
def test_a_gradient_of_the_wrong_sign_fails(tmp_path, reference, op):
    (file := tmp_path / "signed.py").write_text(f"{SIGNED}\nSIGN = -1\n{reference}")
    done = check(*((op, "--import") if op else ()), file, "--json", "--skip", "compile")
    statuses = {each["kernel"]: each["status"] for each in json.loads(done.stdout)["reports"]}
    assert (done.returncode, statuses) == (1, {"forward": "passed", "backward": "failed"})


def test_a_fault_at_the_extremes_is_printed_and_fails_with_the_flag(tmp_path):
    (file := tmp_path / "signed.py").write_text(f"{SIGNED}\nSIGN = 1\n{SOFT_REFERENCE.replace('soft_', 'my_')}")
    done = check(file, "--reference", "my_reference")
    assert (done.returncode, "warning, at extreme values only: forward" in done.stdout) == (0, True)
    assert "against autograd of my_reference" in done.stdout
    assert check(file, "--reference", "my_reference", "--extremes", "--dtype", "f32").returncode == 1
