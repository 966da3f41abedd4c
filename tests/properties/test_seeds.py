"""Random cases of every built-in op, against references in float64.

A few fixed seeds run by default. FUZZ_SEED alone runs that seed. With FUZZ_SECONDS the seeds count up from it for that
long, and under `--dist each` every pytest-xdist worker takes seeds of its own.
"""

import itertools
import os
import time
import traceback
from contextlib import contextmanager, nullcontext

import pytest

import phi
from phi.registry.define.table import registered
from phi.testing.checker.trial import gpu_is_lost
from tests.layer_support import LAYER_OPS
from tests.properties.seeds import OPS, check_seed, op_of
from tests.support import EMULATED, HOST_ISAS, ISAS, ROOT

FIRST, SECONDS = os.environ.get("FUZZ_SEED"), float(os.environ.get("FUZZ_SECONDS") or 0)
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
# How a long run's time is split among the kernels that the `device` fixture selects.
SHARES = {"gpu": 16, **dict.fromkeys(ISAS, 0), **dict.fromkeys(HOST_ISAS, 1), HOST_ISAS[0]: 3, "off": 1}
FIXED = range(len(OPS))  # one for each op
SHOWN_IN_FULL = 10

_own_seeds = itertools.count(int(FIRST or 0) + WORKER, WORKERS)


def test_every_built_in_op_has_a_generator():
    phi.list_kernels()  # makes the registrations that were put off
    # The layers have their random cases in tests/nn.
    layers = [name + ending for name in (*LAYER_OPS, "rms_norm_rope") for ending in ("", "_grad")]
    layers += ["linear_cross_entropy", "cross_entropy_both_ways", "scale_and_cast", "bfloat16_piece"]
    built_in = [op.name for op in registered() if op.function.__module__.startswith("phi.ops.")]
    assert sorted(built_in) == sorted(OPS + layers)


@pytest.mark.filterwarnings("ignore::phi.FallbackWarning", "ignore:ComplexHalf", "ignore:Casting complex")
def test_seeds(device, request):
    failures, replays, ran = {}, [], 0
    for seed in _seeds(request):
        ran, replay = ran + 1, f"{op_of(seed)}: {_command(seed, request)}"
        try:
            with _noted_in_case_of_a_crash([*replays, f"crashed in {replay}"]) if SECONDS else nullcontext():
                check_seed(seed, device)
        except Exception as error:
            failures[seed] = "".join(traceback.format_exception(error, limit=-3))
            replays.append(replay)
            if gpu_is_lost(phi.Place(device)):
                break
    if SECONDS:
        request.node.user_properties.append(("fuzz", (request.node.name, ran, replays)))
    if failures:
        details = [f"Seed {seed}: {text}" for seed, text in list(failures.items())[:SHOWN_IN_FULL]]
        pytest.fail("\n".join([f"{len(failures)} of {ran} seeds failed", *details, *replays]), pytrace=False)


def _kernels(item):
    return item.callspec.params["device"]


def _seeds(request):
    kernels = _kernels(request.node)
    if SECONDS:
        running = [each for each in request.session.items if each.originalname == request.node.originalname]
        total = sum(SHARES[_kernels(each)] for each in running if not each.get_closest_marker("skip"))
        end = time.monotonic() + SECONDS * SHARES[kernels] / total
        return itertools.takewhile(lambda _: time.monotonic() < end, _own_seeds)
    if FIRST:
        return [int(FIRST)]
    if kernels in HOST_ISAS:  # generating code takes most of the time, so they share the ops
        return FIXED[HOST_ISAS.index(kernels) :: len(HOST_ISAS)]
    if kernels == "gpu":
        return FIXED[:: 3 if EMULATED else 1]
    return range(FIXED.stop, FIXED.stop + len(OPS))


def _command(seed, request):
    return f"{'FLAGS_emulate_gpu=1 ' * EMULATED}FUZZ_SEED={seed} python -m pytest '{request.node.nodeid}'"


@contextmanager
def _noted_in_case_of_a_crash(replays):
    """conftest.py reports the notes that are left."""
    note = ROOT / "build" / "fuzz" / f"worker{WORKER}.txt"
    note.parent.mkdir(parents=True, exist_ok=True)
    note.write_text("\n".join(replays))
    try:
        yield
    finally:
        note.unlink(missing_ok=True)
