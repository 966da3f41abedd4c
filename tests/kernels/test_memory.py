"""Views, alignment, very large tensors and autograd's version counter, on both backends."""

import tracemalloc

import pytest
import torch

import phi
from tests.adam_support import adam_arguments, assert_state, cloned, expected_step
from tests.support import same_bits, traced

ELEMENTWISE = ("param", "grad", "moment1", "moment2")


@pytest.mark.parametrize("channels_last", [("param",), ("param", "grad"), ("param", "moment1", "moment2"), ELEMENTWISE])
def test_mixed_memory_formats(device, channels_last):
    arguments = adam_arguments((4, 3, 5, 5), device)
    arguments |= {name: arguments[name].contiguous(memory_format=torch.channels_last) for name in channels_last}
    expected = expected_step(arguments)
    assert_state(phi.run("adamw", **arguments), expected)
    copied = cloned(arguments)
    assert traced("adamw_", **arguments)[1] == []
    assert_state(arguments, expected)
    assert arguments["param"].stride() == (75, 1, 15, 3)
    with phi.flags(use_stride_compute_kernel=False):
        _, made = traced("adamw_", **copied)
    assert all(same_bits(copied[name], arguments[name]) for name in ELEMENTWISE)
    written = [name for name in channels_last if name != "grad"]
    assert made == [(name, "layout") for name in channels_last] + [(name, "write_back") for name in written]


def test_columns_of_one_buffer(device):
    """The views interleave without overlapping, and the third column of each three is nobody's."""
    buffer = torch.randn(6, 12, device=device)
    untouched = buffer[:, 2::3].clone()
    arguments = adam_arguments((6, 4), device) | {"param": buffer[:, 0::3], "moment1": buffer[:, 1::3]}
    expected = expected_step(arguments)
    assert traced("adamw_", **arguments)[1] == []
    assert_state(arguments, expected)
    assert torch.equal(buffer[:, 2::3], untouched)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shifted", [ELEMENTWISE, *((name,) for name in ELEMENTWISE)], ids=str)
def test_unaligned_views_after_aligned_ones(device, dtype, shifted):
    numel, guard = 4096 + 16, 16
    start = adam_arguments((numel,), device, dtype, moments=dtype)
    results = []
    for offset in (0, 1, 3):
        arguments, window = cloned(start), slice(guard + offset, guard + offset + numel)
        buffers = {name: torch.full((numel + 3 * guard,), 7.0, dtype=dtype, device=device) for name in shifted}
        arguments |= {name: buffer[window].copy_(start[name]) for name, buffer in buffers.items()}
        assert traced("adamw_", **arguments)[1] == []
        assert_state(arguments, expected_step(start))
        for buffer in buffers.values():
            assert (torch.cat([buffer[: window.start], buffer[window.stop :]]) == 7).all()
        results.append(arguments["param"])
    assert all(same_bits(result, results[0]) for result in results)


def test_rows_with_a_stride_of_2_to_the_30(device):
    storage = torch.empty(2**31 + 8, dtype=torch.bfloat16, device=device)  # on a CPU, only touched pages cost memory
    arguments = adam_arguments((3, 8), device, torch.bfloat16)
    arguments["param"] = storage.as_strided((3, 8), (2**30, 1)).copy_(arguments["param"])
    expected = expected_step(arguments)
    phi.run("adamw_", **arguments)
    assert_state(arguments, expected)


@pytest.mark.cuda
def test_more_than_2_to_the_31_elements():
    numel, edge = 2**31 + 17, 3000
    if torch.cuda.mem_get_info()[0] < 10 * numel:
        pytest.skip("needs 20 GiB of GPU memory")
    ends = adam_arguments((2, edge), "cuda", torch.bfloat16, moments=torch.bfloat16)
    arguments = cloned(ends) | {name: torch.ones(numel, dtype=torch.bfloat16, device="cuda") for name in ELEMENTWISE}
    for name in ELEMENTWISE:
        arguments[name][:edge], arguments[name][-edge:] = ends[name]
    phi.run("adamw_", **arguments)
    got = arguments | {name: torch.stack([arguments[name][:edge], arguments[name][-edge:]]) for name in ELEMENTWISE}
    assert_state(got, expected_step(ends))
    low, high = arguments["param"][edge:-edge].aminmax()
    assert low == high < 1


@pytest.mark.parametrize("transposed", [False, True])
def test_backward_notices_a_stepped_param(device, transposed):
    arguments = adam_arguments((3, 3), device)
    param = arguments["param"] = torch.nn.Parameter(arguments["param"].T if transposed else arguments["param"])
    loss = (param * param).sum()
    assert not phi.run("adamw", **arguments).param_out.requires_grad
    phi.run("adamw_", **arguments)
    assert param.is_leaf
    assert arguments["grad"]._version == 0 < arguments["moment1"]._version
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("inside", [False, True])
def test_inference_tensors(device, inside):
    with torch.inference_mode():
        arguments = adam_arguments((3, 3), device)
        arguments["moment2"] = arguments["moment2"].T
    expected = expected_step(arguments)
    with torch.inference_mode(inside):
        phi.run("adamw_", **arguments)
    assert_state(arguments, expected)


def test_lazily_negated_views(device):
    arguments = adam_arguments((5,), device)
    phi.run("adamw", **arguments)  # the same metas, without the sign
    arguments |= {name: torch._neg_view(arguments[name]) for name in ("grad", "param")}
    expected = expected_step(arguments)
    phi.run("adamw_", **arguments)
    assert_state(arguments, expected)


@pytest.mark.parametrize("cap", ["auto", "off"])
def test_cpu_step_needs_no_memory_that_grows_with_the_tensor(cap):
    with phi.flags(cpu_isa=cap):
        step_without_memory(adam_arguments((2**22,), "cpu"))


def step_without_memory(arguments):
    phi.run("adamw_", **arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        tracemalloc.start()  # sees NumPy's allocations
        phi.run("adamw_", **arguments)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < arguments["param"].nbytes / 4
    assert not any(event.cpu_memory_usage > 0 for event in profile.events())


def test_cpu_step_leaves_the_storage_resizable():
    """FSDP frees a param by resizing its storage."""
    arguments = adam_arguments((5,), "cpu")
    phi.run("adamw_", **arguments)
    assert arguments["param"].untyped_storage().resizable()


@pytest.mark.cuda
def test_gpu_step_allocates_nothing():
    arguments = adam_arguments((2**20,), "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    phi.run("adamw_", **arguments)
    assert torch.cuda.max_memory_allocated() == before
