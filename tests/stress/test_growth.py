"""Ever new shapes, attributes, flags and list lengths take bounded memory."""

import gc
import linecache
import sys

import numpy as np
import pytest
import torch

import phi
from phi.core.support.printed_code import define_function
from phi.registry.plan import cache as cache_module
from tests.support import add_axpy_kernel, python

X = torch.ones(4)


def with_flag(op, number):
    with phi.flags(disabled_kernels=["none"] * number):
        phi.run(op, X, X)


def redefined(op, _):
    schema = phi.list_kernels(op)[0].schema
    phi.register_op(op)(schema.function)
    phi.run(op, X, X)


NOVELTIES = {
    "attributes": lambda op, number: phi.run(op, X, X, alpha=number / 7),
    "flags": with_flag,
    "lengths": lambda _, number: phi.run("merged_norm", [X] * number),
    "definitions": redefined,
}


@pytest.mark.slow
@pytest.mark.parametrize("novelty", NOVELTIES)
def test_objects_do_not_pile_up(restored_registry, novelty, small_cache):
    @phi.register_op("grown")
    def grown(x: phi.TensorMeta, y: phi.TensorMeta, *, alpha: float = 1.0):
        return x

    add_axpy_kernel("grown")

    def objects_after(numbers):
        for number in numbers:
            NOVELTIES[novelty]("grown", number)
        assert small_cache() <= 20
        cache_module.cache.invalidate()
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(1, 10))
    assert objects_after(range(10, 40)) < before + 15


def test_refused_lists_do_not_overfill_the_cache(small_cache):
    for size in range(1, 30):
        with pytest.raises(phi.InvalidArgumentError, match="is int32"):
            phi.run("merged_norm", [np.ones(size, "int32")])
    assert small_cache() <= 20


def test_printed_source_goes_with_its_function():
    function = define_function("functor", "def functor(inputs):\n    return 'short-lived'\n", {})
    filename = function.__code__.co_filename
    assert "short-lived" in linecache.getline(filename, 2)
    del function
    gc.collect()
    assert filename not in linecache.cache


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_cpu_binary_is_small():
    script = """
import mmap, torch, phi

@phi.elementwise
def stretched(x, *, by: int):
    return x * by

def resident_after(factors):
    for factor in factors:
        assert stretched(torch.ones(1), by=factor) == factor
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

before = resident_after(range(4))
print((resident_after(range(4, 24)) - before) // 20)
"""
    assert int(python("-c", script).stdout) < 300_000
