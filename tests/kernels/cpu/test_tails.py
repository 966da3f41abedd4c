"""The generated loop touches every element, and nothing else."""

import ctypes
import mmap

import pytest
import torch

import phi
from phi.kernels.cpu.generated import LARGE_FROM
from tests.adam_support import PRECISIONS, adam_arguments, assert_state, cloned, expected_step
from tests.radam_support import SCALARS, expected_radam, radam_arguments
from tests.support import same_bits

LONGEST, GUARD = 67, 40
KINDS = ["float32", "float64", "float16_own_moments", "bfloat16_own_moments", "bfloat16_master"]


def start_of(op, precision, numel):
    if op == "radam_":
        arguments = radam_arguments((numel,), "cpu", shaped=SCALARS, learning_rate=5.0, **PRECISIONS[precision])
    else:
        arguments = adam_arguments((numel,), "cpu", amsgrad=True, learning_rate=0.5, **PRECISIONS[precision])
    # Small weights and no step near zero, so that each element moves even in bfloat16.
    arguments["param"] *= 2**-6
    if "master_param" in arguments:
        arguments["master_param"] *= 2**-6
    arguments["grad"].uniform_(20, 30)
    arguments["moment1"].uniform_(1, 2)
    return arguments


@pytest.mark.parametrize("precision", KINDS)
@pytest.mark.parametrize("op", ["adamw_", "radam_"])
def test_every_length_between_guards(isa, op, precision):
    start = start_of(op, precision, LONGEST)
    streams = [name for name, value in start.items() if torch.is_tensor(value) and value.numel() == LONGEST]
    whole = cloned(start)
    phi.run(op, **whole)
    assert_state(whole, (expected_radam if op == "radam_" else expected_step)(start))
    assert all((whole[name] != start[name]).all() for name in ("param", "moment1", "moment2"))

    for numel in range(LONGEST + 1):
        buffers = {name: start[name].new_full((numel + 2 * GUARD,), 7) for name in streams}
        views = {name: buffers[name][GUARD : GUARD + numel].copy_(start[name][:numel]) for name in streams}
        phi.run(op, **cloned(start) | views)
        for name, buffer in buffers.items():
            assert same_bits(views[name], whole[name][:numel]), "the tail and the body must agree"
            assert (buffer[:GUARD] == 7).all()
            assert (buffer[GUARD + numel :] == 7).all()


def between_unmapped_pages(tensor, at_end):
    end = mmap.PAGESIZE * (2 + tensor.nbytes // mmap.PAGESIZE)
    pages = mmap.mmap(-1, end + mmap.PAGESIZE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    for page in (0, end):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address + page), mmap.PAGESIZE, 0) == 0
    offset = end - tensor.nbytes if at_end else mmap.PAGESIZE
    return torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel(), offset=offset).copy_(tensor)


@pytest.mark.parametrize("at_end", [True, False], ids=["ends_at_the_edge", "starts_at_the_edge"])
@pytest.mark.parametrize("precision", KINDS)
@pytest.mark.parametrize("op", ["adamw_", "radam_"])
def test_a_tensor_at_the_edge_of_a_page(isa, op, precision, at_end):
    for numel in (1, 2, 7, 15, 17, 32, 33, 63, LARGE_FROM + 1):
        plain = start_of(op, precision, numel)
        tensors = {name: between_unmapped_pages(each, at_end) for name, each in plain.items() if torch.is_tensor(each)}
        phi.run(op, **plain | tensors)
        phi.run(op, **plain)
        assert all(same_bits(tensor, plain[name]) for name, tensor in tensors.items())


@pytest.mark.parametrize("at_end", [True, False], ids=["ends_at_the_edge", "starts_at_the_edge"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_views_at_the_edge_of_a_page(isa, dtype, at_end):
    for rows, columns in ((3, 9), (17, 33), (40, 8), (515, 521)):
        x, d, row = (torch.randint(9, (numel,)).to(dtype) for numel in (rows * columns, rows * columns, columns))
        results = []
        for place in (torch.clone, lambda tensor: between_unmapped_pages(tensor, at_end)):
            dense, transposed = place(x).view(rows, columns), place(d).view(columns, rows).T
            results.append(
                [*phi.run("multiply_grad", dense, place(row), transposed), phi.run("add", dense, transposed)]
            )
            results[-1].append(phi.run("add_", transposed, dense))
        assert all(map(torch.equal, *results))
