"""A built-in layer or optimizer takes one file and one line. This follows CONTRIBUTING.md's recipes in a copy."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

PROGRAM = """
import torch, phi
from phi.cli import app

kernels = "l2_norm_strided_reference", "merged_qhm_reference"
assert not app(["check", "--jobs=1", "--dtype=float32", *kernels], standalone_mode=False)
for name in ("l2_norm", "merged_qhm"):
    assert phi.elementwise(name)(lambda x: -x)(torch.ones(1)).item() == -1
param = torch.tensor([3.0, 4.0], requires_grad=True)
unit = phi.nn.l2_norm(param)
unit[0].backward()
phi.optim.QHM([param], lr=10.0, momentum=0.5, nu=0.5).step()
expected = torch.tensor([[0.6, 0.8], [0.128, -0.096], [2.04, 4.72]])
torch.testing.assert_close(torch.stack([unit, param.grad, param]), expected)
"""
GENERIC_TESTS = "tests/nn/test_layers.py", "tests/optim/test_family.py", "tests/properties/test_seeds.py"


@pytest.mark.slow
def test_a_layer_and_an_optimizer_each_take_one_file_and_one_line(tmp_path):
    def python(*arguments):
        variables = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    for folder in ("phi", "tests", "tools", "docs/reference"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    blocks = re.findall(r"```py\n# (\S+)\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text("utf-8"), re.DOTALL)
    assert [(tmp_path / name).exists() and text.count("\n") for name, text in blocks] == [False, 1, False, 1]
    for name, text in blocks:
        path = tmp_path / name
        path.write_text(path.read_text().replace("\nfrom phi.", f"\n{text}from phi.", 1) if path.exists() else text)

    python("-c", PROGRAM)
    python("-m", "tests.public_api"), python("-m", "tools.reference")  # as `make docs` does
    for page, names in {
        "docs/reference/api.md": ("phi.nn.l2_norm", "divided by its length", "phi.optim.QHM"),
        "docs/reference/ops.md": ("l2_norm_grad", "merged_qhm"),
        "tests/public_api.txt": ("phi.nn.l2_norm", "op l2_norm(x)", "phi.optim.QHM"),
        "tests/stored/pickled_names.txt": ("phi.optim.rules.qhm QHM",),
    }.items():
        assert all(name in (tmp_path / page).read_text("utf-8") for name in names), page

    passed = python("-m", "pytest", "-rp", "-m", "not slow", "-k", "l2_norm or QHM or has_a_generator", *GENERIC_TESTS)
    assert all(f"PASSED {path}" in passed for path in GENERIC_TESTS)
