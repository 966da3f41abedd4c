import re
from pathlib import Path

import pytest

import phi
from phi.core.memory.allocation import HUGE_PAGES_FROM, allocate, allocator


def test_both_ways_give_the_meta():
    meta = phi.TensorMeta((2, 3), "bfloat16", strides=(1, 2))
    assert phi.DenseTensor(allocate(meta)).meta == phi.DenseTensor(allocator(meta)()).meta == meta


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages")
def test_a_large_host_tensor_asks_for_huge_pages():
    tensor = allocator(phi.TensorMeta((HUGE_PAGES_FROM,), "uint8"))()
    middle = tensor.data_ptr() + tensor.nbytes // 2
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = (flags for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16))
    assert "hg" in flags.split()
