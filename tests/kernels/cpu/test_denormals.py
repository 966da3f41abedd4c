"""When denormals are flushed, and that the CPU gets its mode back."""

import ctypes
import ctypes.util

import pytest
import torch

import phi
from tests.adam_support import PRECISIONS, STATE, adam_arguments, cloned
from tests.radam_support import radam_arguments
from tests.support import same_bits, threads

NUMEL = 70_001  # several threads, and a tail
TINY = 2.0**-130


def idle(op, dtype=torch.float32, **options):
    """Weights with no gradient and denormal moments. The first three weights are denormal too."""
    arguments = (radam_arguments if op == "radam" else adam_arguments)((NUMEL,), "cpu", dtype, **options)
    arguments["grad"].zero_()
    for name in ("moment1", "moment2"):
        arguments[name].fill_(2.0**-1030 if arguments[name].dtype == torch.float64 else TINY)
    arguments["param"][:3] = arguments["moment1"][:3]
    return arguments


@pytest.fixture(autouse=True)
def _several_threads():
    with threads(3):
        yield


@pytest.mark.parametrize(
    ("epsilon", "compatible", "flushed"),
    [(1e-8, False, True), (1e-12, False, True), (9e-13, False, False), (0.0, False, False), (1e-8, True, False)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("op", ["adamw", "radam"])
def test_moments_are_flushed_only_where_it_cannot_matter(isa, op, dtype, epsilon, compatible, flushed):
    with phi.flags(use_accuracy_compatible_kernel=compatible):
        result = phi.run(op, **idle(op, dtype, moments=dtype, epsilon=epsilon))
    for moment in (result.moment1_out, result.moment2_out):
        assert moment.count_nonzero() == (0 if flushed else NUMEL)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("op", ["adamw", "radam"])
def test_weights_are_not_flushed(isa, op, dtype):
    arguments = idle(op, dtype, moments=dtype, learning_rate=0.0)
    assert same_bits(phi.run(op, **arguments).param_out, arguments["param"])


@pytest.mark.parametrize("precision", ["float32", "float64_bfloat16_moments_float32_grad", "bfloat16_own_moments"])
def test_a_skipped_step_flushes_nothing(isa, precision):
    arguments = idle("adamw", skip_update=True, **PRECISIONS[precision])
    arguments["moment2_max"] = arguments["moment2"].clone()  # unused
    result = phi.run("adamw", **arguments)
    assert all(same_bits(getattr(result, f"{name}_out"), arguments[name]) for name in STATE if name in arguments)


def test_every_thread_gets_its_mode_back(isa):
    phi.run("adamw_", **idle("adamw"))
    assert (torch.full((1 << 18,), TINY) * 0.5).view(torch.int32).count_nonzero() == 1 << 18


def test_the_callers_flushing_is_neither_followed_nor_lost(isa):
    start = idle("adamw", epsilon=0.0)
    start["beta1_pow"].fill_(TINY)
    plain, tiny = phi.run("adamw", **start), torch.tensor(TINY)
    assert torch.set_flush_denormal(True)
    try:
        flushing = phi.run("adamw", **start)
        halved = tiny * 0.5
    finally:
        torch.set_flush_denormal(False)
    assert halved == 0
    assert all(same_bits(*pair) for pair in zip(plain, flushing, strict=True) if pair[0] is not None)


def test_the_status_flags_are_left_as_they_were(isa):
    c_math, every_flag = ctypes.CDLL(ctypes.util.find_library("m")), 0x3F
    arguments = idle("adamw", epsilon=0.0)
    arguments["moment2"].zero_()  # divides by zero
    phi.run("adamw_", **cloned(arguments))
    c_math.feclearexcept(every_flag)
    phi.run("adamw_", **arguments)
    assert c_math.fetestexcept(every_flag) == 0
    assert arguments["param"].isinf().all()
