"""The cost of `import phi`, and of a first call on the CPU, each in new processes."""

import math
import statistics
import subprocess
import sys
from collections.abc import Iterator

from tools.bench.results import Fact
from tools.bench.settings import Settings

_IMPORT = """
from time import perf_counter as now
start = now(); import torch
middle = now(); import phi
print(middle - start, now() - middle)
"""
_FIRST_CALL = """
import pathlib, re, sys, time, torch, phi
def peak():  # getrusage would report the benchmark's own peak, which a child process inherits
    status = pathlib.Path("/proc/self/status")
    found = status.exists() and re.search("VmHWM:(.*)kB", status.read_text())
    return float(found[1] if found else "nan")
op, elements = sys.argv[1], int(sys.argv[2])
def step(elements):
    state = {name: torch.rand(elements) for name in ("param", "grad", "moment1", "moment2")}
    state |= {name: torch.tensor(0.9) for name in ("beta1_pow", "beta2_pow", "rho")[: 2 + (op == "radam_")]}
    before, start = peak(), time.perf_counter()
    phi.run(op, learning_rate=1e-3, **state)
    return time.perf_counter() - start, peak() - before
print(step(1 << 18)[0], step(elements)[1])
"""


def suite(settings: Settings) -> Iterator[Fact]:
    of_torch, of_phi = _medians(settings, _IMPORT)
    yield Fact(
        name="`import phi` after `import torch`",
        value=f"{of_phi:.2f} s, or {of_phi / of_torch:.0%} of torch's {of_torch:.2f} s",
    )


def cpu_suite(settings: Settings) -> Iterator[Fact]:
    yield from suite(settings)
    for op in ("adamw_", "radam_"):
        seconds, kibibytes = _medians(settings, _FIRST_CALL, op, str(settings.elements))
        yield Fact(name=f"First `{op}` call: loading LLVM, compiling and running", value=f"{seconds:.2f} s")
        rise = "not measured on this system" if math.isnan(kibibytes) else f"{kibibytes:,.0f} KiB"
        yield Fact(name=f"Rise in peak memory from one `{op}` on {settings.elements:,} elements", value=rise)


def _medians(settings: Settings, script: str, *arguments: str) -> list[float]:
    """Of each number that the script prints."""
    command = [sys.executable, "-c", script, *arguments]
    outputs = [subprocess.check_output(command).split() for _ in range(max(1, min(settings.rounds // 3, 3)))]
    return [statistics.median(map(float, column)) for column in zip(*outputs, strict=True)]
