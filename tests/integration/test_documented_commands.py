import re
import shlex

import pytest

from tests.support import ROOT, fresh_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCKS = [block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.mark.parametrize(
    "line", sorted({line for block in BLOCKS for line in re.findall("^phi .*", block, re.MULTILINE)})
)
def test_it_runs(line):
    assert fresh_python("-m", *shlex.split(line)).stdout
