import json
import pickle
import time

import numpy as np
import pytest
import torch

import phi
from phi.testing import Benchmark, bench
from tests.adam_support import adam_arguments
from tests.support import HOST_ISAS, add_axpy_kernel


def test_kernels_are_ranked_against_the_copy_limit(axpy):
    quick = add_axpy_kernel(axpy, "quick", layout="STRIDED")
    add_axpy_kernel(axpy, "doubles", dtypes="float64")

    @phi.register_kernel(axpy, backend="CPU", dtypes="float32", priority=1)
    def sleepy(x, y, alpha, out):
        time.sleep(0.02)
        out.data.zero_()

    result = bench(quick, torch.ones(8, 4).T, np.ones((4, 8), "float32"), alpha=2.0, rounds=3)
    assert [(each.name, each.copied_bytes) for each in result.timings] == [("quick", 0), ("sleepy", 128)]
    assert result.timings[1].median >= 20_000
    assert result.timings[1].share_of_copy == result.copy_limit.median / result.timings[1].median
    assert (result.kernel, result.bytes_moved, list(result.not_timed)) == ("quick", 3 * 128, ["doubles"])
    assert Benchmark.model_validate_json(result.model_dump_json()) == result
    assert "plain copy" in str(result)


def test_the_callers_tensors_and_random_state_are_never_touched(axpy):
    seen = set()

    @phi.register_kernel(axpy, backend="CPU", dtypes="float32", layout="STRIDED")
    def vandal(x, y, alpha, out):
        seen.add((x.strides, x.data.data_ptr() % 64, y.strides))
        out.data.fill_(7)
        y.data[0].fill_(7)

    x, y = torch.zeros(4, 9)[:, 1::2].requires_grad_(), torch.zeros(4).expand(4, 4)
    state = torch.get_rng_state()
    bench(f"{axpy}_", x, y, rounds=2)
    assert seen == {((9, 2), 4, (0, 1))}
    assert (x.abs().sum(), y.abs().sum(), x._version) == (0, 0, 0)
    assert torch.equal(state, torch.get_rng_state())


def test_an_optimizer_in_place(device):
    arguments = adam_arguments((64,), device)
    before = arguments["param"].clone()
    result = bench("adamw_", **arguments, rounds=2)
    assert phi.explain("adamw_", **arguments).kernel.name in [each.name for each in result.timings]
    assert torch.equal(arguments["param"], before)
    assert 28 * 64 < result.bytes_moved < 28 * 64 + 64


def test_arguments_are_generated_if_none_are_given(axpy):
    result = bench("merged_norm", elements=1000, dtype="bf16", device="cpu", rounds=2)
    assert (result.key, result.bytes_moved) == ("(merged_norm, CPU, NCHW, bfloat16)", 2 * 1005 + 4)
    assert f"merged_norm_{HOST_ISAS[0]}" in str(result)
    assert bench(add_axpy_kernel(axpy), elements=64, rounds=2).bytes_moved == 3 * 256


def test_bad_input_is_refused(axpy):
    kernel, x = add_axpy_kernel(axpy), torch.ones(2)
    with pytest.raises(phi.NotFoundError, match="does not take the call:\n.*not float64"):
        bench(kernel, x.double(), x)
    raising = phi.register_kernel(axpy, backend="CPU", dtypes="float32", priority=1)(lambda x, y, alpha, out: 1 / 0)
    with pytest.raises(phi.NotFoundError, match="it raised ZeroDivisionError"):
        bench(raising, x, x)
    assert "ZeroDivisionError" in bench(kernel, x, x, rounds=2).not_timed["<lambda>"]
    with pytest.raises(phi.InvalidArgumentError, match="rounds is 1"):
        bench(kernel, x, x, rounds=1)
    with pytest.raises(phi.InvalidArgumentError, match="tensors were given"):
        bench(kernel, x, x, elements=5)


def test_a_reference_is_timed_on_the_same_arguments(axpy):
    seen = set()

    def plain(x, y, alpha):
        seen.add((x.dtype, x.stride(), alpha))
        time.sleep(0.003)

    kernel, options = add_axpy_kernel(axpy), {"reference": plain, "compile": False}
    result = bench(kernel.function, torch.ones(8, 4).T, torch.ones(4, 8), alpha=2.0, rounds=2, **options)
    assert (seen, [each.name for each in result.timings]) == ({(torch.float32, (1, 4), 2.0)}, [kernel.name])
    assert result.reference.median >= 3000
    assert "plain()" in str(result)
    assert (result.compiled, result.not_compiled) == (None, None)


def test_times_of_the_interpreter_are_marked(gpu):
    assert ("Triton's interpreter" in str(bench("scale", elements=64, device="gpu", rounds=2))) == (gpu == "cpu")


def test_a_result_that_was_stored_without_the_newer_fields_opens(axpy):
    result = bench(add_axpy_kernel(axpy), elements=4, rounds=2)
    newer = {"compiled", "not_compiled", "gradients", "gradient_kernel"}
    assert Benchmark.model_validate(json.loads(result.model_dump_json(exclude=newer))) == result
    old = result.model_copy()
    for name in newer:
        del vars(old)[name]
        old.model_fields_set.remove(name)
    loaded = pickle.loads(pickle.dumps(old))
    assert (str(loaded), loaded.model_dump()) == (str(result), result.model_dump())
