"""`phi trace --compare`."""

import json
import sys

import pytest
import torch

import phi
from tests.cli.test_commands import run

BEFORE = """
import torch
def step(x):
    wide = x.double()
    return torch.cat((wide, wide))
weight = torch.ones(256, requires_grad=True)
optimizer = torch.optim.SGD([weight])
for _ in range({steps}):
    step(weight * 2).sum().backward()
    optimizer.step()
"""
AFTER = "\n\n" + BEFORE.replace("wide = x.double()", "wide = x.clone()")


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.chdir(tmp_path)
    for name, source in (("a", BEFORE.format(steps=2)), ("b", AFTER.format(steps=5))):
        (tmp_path / "train.py").write_text(source)
        assert run(f"trace --all-copies --save {name}.json train.py").exit_code == 0
    return tmp_path


def test_it_compares_one_step_of_each_though_the_lines_have_moved(saved):
    changes = json.loads(run("trace --compare a.json b.json --json").stdout)
    assert {row["what"]: row["nbytes"] for row in changes["copies"]} == {
        "torch's to (cast)": [2048 + 1024, 0],
        "torch's clone (clone)": [0, 1024],
        "torch's cat (cat)": [4096, 2048],
    }
    assert changes["copied_bytes"] == [7168, 3072]
    text = run("trace --compare a.json b.json -o changes.html").stdout
    assert all(
        each in " ".join(text.split()) for each in ("7.0 KiB 3.0 KiB -4.0 KiB copied", "step 2 of 5", "the step")
    )
    assert "-4.0 KiB" in (saved / "changes.html").read_text()
    assert json.loads(run("trace --json --compare b.json b.json").stdout)["copies"] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_takes_a_printed_summary_as_shells_save_it_and_says_what_differs_in_kind(saved, encoding):
    with phi.trace(torch_copies=True) as trace:
        torch.ones(2, 3).T.contiguous()
    old = trace.summary().model_dump(mode="json", exclude={"steps", "step", "unseen"})
    (saved / "old.json").write_text(json.dumps(old), encoding=encoding)
    text = " ".join(run("trace --compare old.json a.json").stdout.split())
    assert "24 B 14.0 KiB" in text
    assert "only one is a trace of all copies" in text


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("{}", "x.json", "takes two saved traces"),
        ("{}", "x.json y.json -o z.json", "ends in .html"),
        ("{}", "y.json x.json", "cannot read y.json"),
        ("<!doctype html>", "x.json x.json", "x.json is not JSON"),
        ("", "x.json x.json", "x.json is not JSON"),
        ('{"traceEvents": []}', "x.json x.json", "a timeline without a summary"),
        ("[1]", "x.json x.json", "not a trace of phi's"),
        ('{"calls": 1}', "x.json x.json", "dropped_calls: Field required"),
    ],
)
def test_anything_else_is_refused(tmp_path, monkeypatch, content, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.json").write_text(content)
    result = run(f"trace --compare {arguments}")
    assert (result.exit_code, result.stdout, message in result.stderr) == (2, "", True)
