"""Processes that share a compile cache, which may be cold, cut short or not writable."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import fresh_python, python

STEP = """
import hashlib, sys, phi
from tests.adam_support import *
from tests.radam_support import *
torch.manual_seed(0)
arguments = radam_arguments((70_000,), sys.argv[1])
expected = expected_radam(arguments)
phi.run("radam_", **arguments)
assert_state(arguments, expected)
print(hashlib.sha256(arguments["param"].cpu().numpy()).hexdigest())
"""
# What a GPU step does with the cache, short of loading the binary. The folder is damaged between the compiles.
COMPILES = """
import os, pathlib, sys, triton
from tests.kernels.compile_ahead import compile_loop, specs_of, target_named
from tests.kernels.test_compile_cache import cut_short
from phi.kernels.gpu.loops.disk_cache import tolerant_cache
spec, folder = specs_of("adamw_", "float32", "float32")[0], pathlib.Path(os.environ["TRITON_CACHE_DIR"])
def binary():
    with tolerant_cache():
        return compile_loop(spec, target_named("sm_90")).kernel
first = binary()
(cubin,) = folder.rglob("*.cubin")
written = cubin.stat().st_mtime_ns
assert binary() == first and cubin.stat().st_mtime_ns == written, "a whole entry is used"
for pattern in ("*.cubin", "flat_loop.json", "__grp__*", "*"):
    cut_short(folder, pattern)
    assert binary() == first == cubin.read_bytes(), pattern
cubin.unlink()
cubin.mkdir()  # in the way of a write, even for root
assert binary() == first
os.environ["TRITON_CACHE_DIR"] = os.path.join(os.devnull, "cache")
assert binary() == first
print(triton.knobs.cache.manager_class)
"""


def cut_short(folder, pattern):
    paths = [path for path in folder.rglob(pattern) if path.is_file()]
    assert paths
    for path in paths:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def results_of(processes, device, cache):
    def step(_):
        return fresh_python("-c", STEP, device, TRITON_CACHE_DIR=str(cache)).stdout

    with ThreadPoolExecutor(processes) as pool:
        return set(pool.map(step, range(processes)))


@pytest.mark.slow
def test_four_processes_on_the_cpu(tmp_path):
    assert len(results_of(4, "cpu", tmp_path)) == 1


@pytest.mark.cuda
@pytest.mark.no_sanitizer("it compiles in other processes")
def test_four_processes_on_the_gpu(tmp_path):
    results = results_of(4, "cuda", tmp_path)
    cut_short(tmp_path, "*")
    results |= results_of(4, "cuda", tmp_path)
    (tmp_path / "file").touch()
    results |= results_of(1, "cuda", tmp_path / "file" / "cache")
    assert len(results) == 1


@pytest.mark.slow
def test_a_damaged_or_unwritable_triton_cache_gives_the_same_binary(tmp_path):
    pytest.importorskip("triton")
    assert python("-c", COMPILES, TRITON_CACHE_DIR=str(tmp_path)).stdout.strip() == "None"
