import json

import pytest

from tests.support import python

OP = """
import phi

@phi.register_op("{name}")
def op(x: phi.TensorMeta):
    return x

@phi.register_kernel("{name}", backend="CPU", dtypes="float32")
def {name}_cpu(x, out):
    out.data.copy_(-x.data)
"""
MODULES = {
    "by_import": OP.format(name="imported"),
    "by_call": "def register():\n" + OP.format(name="called").replace("\n", "\n    "),
    "half_done": OP.format(name="partial")
    + """
phi.register_kernel("add", backend="CPU", dtypes="float32")(lambda x, y, axis, out: out.data.zero_())
phi.register_kernel("imported", backend="CPU", dtypes="float32", replace=True)(lambda x, out: out.data.zero_())
phi.elementwise("scale_grad")(lambda dout: dout)
phi.unregister(phi.list_kernels("multiply")[0])
phi.run("add", __import__("torch").ones(1), 1)
raise RuntimeError("no licence")
""",
    "quits": "raise SystemExit(5)",
}
ENTRY_POINTS = "a = by_import\nb = by_call:register\nc = half_done\nd = quits\ne = not_installed"
USE = """
import json, sys, warnings, torch
sys.path.insert(0, sys.argv[1])
import {first}, phi
before = "half_done" in sys.modules or "by_call" in sys.modules
with warnings.catch_warnings(record=True) as caught:
    x = torch.ones(1)
    results = [phi.run(op, x).item() for op in ("imported", "called")] + [phi.run("add", x, 1).item()]
x.requires_grad_()
phi.run("scale", x, scale=3).backward()
print(json.dumps({{
    "loaded on import": before,
    "results": [*results, x.grad.item()],
    "warnings": [str(each.message) for each in caught if each.category is phi.PluginWarning],
    "plugins": [[each.name, each.ops, each.error] for each in phi.list_plugins()],
    "kernels": [len([k for k in phi.list_kernels() if k.op == op]) for op in ("partial", "add", "multiply")],
}}))
"""


@pytest.fixture
def site(tmp_path):
    for name, source in MODULES.items():
        (tmp_path / f"{name}.py").write_text(source)
    (info := tmp_path / "extras-1.2.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extras\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text(f"[phi.kernels]\n{ENTRY_POINTS}\n")
    return tmp_path


@pytest.mark.parametrize("first", ["phi", "by_import"])
def test_good_plugins_load_and_a_broken_one_leaves_nothing_behind(site, first):
    seen = json.loads(python("-c", USE.format(first=first), site).stdout)
    assert (seen["loaded on import"], seen["results"], seen["kernels"]) == (False, [-1, -1, 2, 3], [0, 11, 11])
    assert seen["plugins"] == [
        ["a", ["imported"] if first == "phi" else [], None],
        ["b", ["called"], None],
        ["c", [], "RuntimeError: no licence"],
        ["d", [], "SystemExit: 5"],
        ["e", [], "ModuleNotFoundError: No module named 'not_installed'"],
    ]
    assert len(seen["warnings"]) == 3
    assert seen["warnings"][0] == "phi skipped the plugin c (half_done, extras 1.2): RuntimeError: no licence"


def test_doctor_reports_them(site):
    script = "import sys; sys.path.insert(0, sys.argv.pop()); from phi.cli import main; main()"
    done = python("-c", script, "doctor", site, check=False)
    assert done.returncode == 1
    assert "a (extras 1.2): 1 op, 1 kernel" in done.stdout
    assert "c (extras 1.2): SKIPPED: RuntimeError: no licence" in done.stdout
