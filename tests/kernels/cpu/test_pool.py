"""Which CPU kernel is chosen, and what `explain` says about it."""

import os
import platform
from unittest import mock

import numpy as np
import pytest
import torch

import phi
from phi.kernels.cpu import isa as isa_module
from phi.kernels.cpu.isa import AVX2, AVX512
from phi.kernels.cpu.jit import kernel as generator
from phi.registry.plan.cache import cache
from tests.adam_support import PRECISIONS, adam_arguments, assert_state, cloned, expected_step
from tests.radam_support import radam_arguments
from tests.support import HOST_ISAS, copies, python, same_bits

STEP = """
import phi
from tests.adam_support import *
arguments = adam_arguments((70_000,), "cpu", torch.float16, master=True)
expected = expected_step(arguments)
phi.run("adamw_", **arguments)
assert_state(arguments, expected)
plan = phi.explain("adamw_", **arguments)
print(plan.kernel.name, plan.rejections())
"""


def reasons(plan):
    return {kernel.name.rpartition("_")[2]: reason for kernel, reason in plan.candidates if kernel.layout != "STRIDED"}


@pytest.fixture
def cpu_with():
    """Makes the CPU seem to have just the given features."""
    with mock.patch.object(isa_module, "host_features") as features:

        def pretend(*names):
            features.return_value = frozenset(names)
            cache.invalidate()

        yield pretend
    cache.invalidate()


@pytest.mark.parametrize("op", ["adam", "adamw", "radam"])
def test_the_best_instruction_set_wins(op):
    plan = phi.explain(op, **(radam_arguments if op == "radam" else adam_arguments)((3,), "cpu"))
    assert plan.kernel.name == f"{op}_{HOST_ISAS[0]}"
    assert os.path.basename(plan.kernel.source).startswith(f"{op.removesuffix('w')}.py:")
    assert "priority" in reasons(plan)["reference"]


@pytest.mark.parametrize(
    ("features", "cap", "winner", "why_not_avx512"),
    [
        (AVX512.features, "auto", "avx512", None),
        (AVX512.features, "AVX-512", "avx512", None),
        (AVX512.features, "avx2", "avx2", "the flag cpu_isa is avx2"),
        (AVX512.features, "baseline", "baseline", "the flag cpu_isa is baseline"),
        (AVX512.features, "off", "reference", "the flag cpu_isa is off"),
        ((*AVX2.features, "avx512f"), "avx512", "avx2", "this CPU lacks avx512bw, avx512dq, avx512vl"),
        (("avx2", "f16c"), "avx2", "baseline", "the flag cpu_isa is avx2"),
        ((), "avx512", "baseline", f"this CPU lacks {', '.join(AVX512.features)}"),
    ],
)
def test_the_flag_caps_the_choice_and_never_raises_it(cpu_with, features, cap, winner, why_not_avx512):
    cpu_with(*features)
    with phi.flags(cpu_isa=cap):
        plan = phi.explain("adamw_", **adam_arguments((3,), "cpu"))
    assert (plan.kernel.name, reasons(plan)["avx512"]) == (f"adamw_{winner}", why_not_avx512)


def call_directly(name, arguments):
    (kernel,) = (each for each in phi.list_kernels("adamw") if each.name == name)
    wrapped = {name: phi.DenseTensor(value) if torch.is_tensor(value) else value for name, value in arguments.items()}
    kernel(**wrapped, param_out=wrapped["param"])


def test_a_kernel_that_the_cpu_cannot_run_refuses_a_direct_call(cpu_with):
    cpu_with(*AVX2.features)
    with pytest.raises(phi.InvalidArgumentError, match="adamw_avx512: this CPU lacks avx512f"):
        call_directly("adamw_avx512", adam_arguments((3,), "cpu"))


def test_a_direct_call_takes_numpys_numbers_and_names_a_dtype_that_it_cannot_read():
    arguments = adam_arguments((3,), "cpu", epsilon=np.float64(1e-8))
    expected = expected_step(arguments)
    with pytest.raises(phi.InvalidArgumentError, match="learning_rate is float8_e5m2, which has no arithmetic"):
        call_directly("adamw_baseline", arguments | {"learning_rate": torch.ones((), dtype=torch.float8_e5m2)})
    call_directly("adamw_baseline", arguments)
    assert_state(arguments, {"param": expected["param"]})


def test_a_users_kernel_just_above_the_reference_wins():
    kernel = phi.register_kernel("adamw", backend="CPU", dtypes="float32", priority=-99)(lambda **_: None)
    try:
        assert phi.explain("adamw", **adam_arguments((3,), "cpu")).kernel is kernel
    finally:
        phi.unregister(kernel)


@pytest.mark.slow
@pytest.mark.parametrize("cap", ["avx512", "baseline"])
def test_needs_no_compiler_and_writes_no_file(cap, tmp_path):
    empty = dict.fromkeys(("PATH", "HOME", "TMPDIR", "XDG_CACHE_HOME"), str(tmp_path))
    winner = HOST_ISAS[0] if cap == "avx512" else cap
    assert python("-c", STEP, FLAGS_cpu_isa=cap, **empty).stdout.startswith(f"adamw_{winner} ")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        ("import sys; sys.modules['llvmlite'] = None", "ModuleNotFoundError"),
        ("import llvmlite.binding as b; b.check_jit_execution = lambda: open('/no/code')", "FileNotFoundError"),
    ],
    ids=["missing", "no_executable_memory"],
)
def test_the_reference_runs_if_llvm_does_not(sabotage, cause):
    output = python("-c", sabotage + STEP).stdout
    assert output.startswith("adamw_reference ")
    assert output.count(f"LLVM cannot be used: {cause}") == 3


@pytest.mark.parametrize("compatible", [False, True])
@pytest.mark.parametrize("precision", ["float32", "float64", "float16_master", "bfloat16_own_moments"])
def test_instruction_sets_give_the_same_bits(precision, compatible):
    """All but x86's baseline, which has no FMA and so rounds each product, unless the mode is the compatible one."""
    fused = [name for name in HOST_ISAS if compatible or name != "baseline" or platform.machine() != "x86_64"]
    if len(fused) < 2:
        pytest.skip("needs two instruction sets with FMA")
    start, results = adam_arguments((5003,), "cpu", amsgrad=True, **PRECISIONS[precision]), []
    for name in fused:
        with phi.flags(cpu_isa=name, use_accuracy_compatible_kernel=compatible):
            results.append([each for each in phi.run("adamw", **start) if each is not None])
    assert all(same_bits(*pair) for result in results for pair in zip(result, results[0], strict=True))


def test_new_sizes_numbers_and_offsets_do_not_compile():
    phi.run("adamw_", **adam_arguments((16,), "cpu"))
    with mock.patch.object(generator, "kernel_module", side_effect=AssertionError("compiled again")):
        for numel in (2, 17, 4096, 100_000):
            arguments = adam_arguments((numel,), "cpu", beta1=0.5, coeff=1, epsilon=0, learning_rate=1 / (numel + 9))
            arguments["param"] = torch.randn(numel + 1)[1:]
            expected = expected_step(arguments)
            phi.run("adamw_", **arguments)
            assert_state(arguments, expected)


@pytest.mark.parametrize(("dtype", "made"), [(torch.float32, []), (torch.int32, [("learning_rate", "dtype")])])
def test_only_a_rate_that_is_not_floating_is_converted(dtype, made):
    arguments = adam_arguments((5,), "cpu", learning_rate=torch.ones((), dtype=dtype), lr_ratio=0.1)
    assert copies(phi.explain("adamw", **arguments)) == made
    assert_state(phi.run("adamw", **cloned(arguments)), expected_step(arguments))
