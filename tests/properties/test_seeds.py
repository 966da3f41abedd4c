"""Random cases of every built-in op, against references in float64."""

import pytest

import phi
from phi.registry.define.table import registered
from tests.layer_support import LAYER_OPS
from tests.properties.fuzzing import kernels_of
from tests.properties.seeds import OPS, check_seed, op_of
from tests.support import EMULATED, HOST_ISAS

FIXED = range(len(OPS))  # one for each op


def test_every_built_in_op_has_a_generator():
    phi.list_kernels()  # makes the registrations that were put off
    # The layers have their random cases in tests/nn.
    layers = [name + ending for name in (*LAYER_OPS, "rms_norm_rope") for ending in ("", "_grad")]
    layers += ["linear_cross_entropy", "cross_entropy_both_ways", "scale_and_cast", "bfloat16_piece"]
    built_in = [op.name for op in registered() if op.function.__module__.startswith("phi.ops.")]
    assert sorted(built_in) == sorted(OPS + layers)


@pytest.mark.filterwarnings("ignore::phi.FallbackWarning", "ignore:ComplexHalf", "ignore:Casting complex")
def test_seeds(device, fuzz, request):
    fuzz(lambda seed: check_seed(seed, device), _fixed(kernels_of(request.node)), lambda seed: f"{op_of(seed)}: ")


def _fixed(kernels):
    if kernels in HOST_ISAS:  # generating code takes most of the time, so they share the ops
        return FIXED[HOST_ISAS.index(kernels) :: len(HOST_ISAS)]
    if kernels == "gpu":
        return FIXED[:: 3 if EMULATED else 1]
    return range(FIXED.stop, FIXED.stop + len(OPS))
