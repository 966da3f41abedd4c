"""Run a check on seeds.

A few fixed seeds run by default. FUZZ_SEED alone runs that seed. With FUZZ_SECONDS the seeds count up from it, and the
selected tests share that time. Under `--dist each` every pytest-xdist worker takes seeds of its own.
"""

import itertools
import os
import time
import traceback
from contextlib import contextmanager, nullcontext

import pytest

import phi
from phi.testing.checker.trial import gpu_is_lost
from tests.support import EMULATED, HOST_ISAS, ISAS, ROOT

FIRST, SECONDS = os.environ.get("FUZZ_SEED"), float(os.environ.get("FUZZ_SECONDS") or 0)
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
NOTES = ROOT / "build" / "fuzz"
# How a long run's time is split among the kernels that the `device` fixture selects. None is for a test without it.
SHARES = {"gpu": 16, **dict.fromkeys(ISAS, 0), **dict.fromkeys(HOST_ISAS, 1), HOST_ISAS[0]: 3, "off": 1, None: 1}
SHOWN_IN_FULL = 10

_own_seeds = itertools.count(int(FIRST or 0) + WORKER, WORKERS)


def run_seeds(test, check, fixed, name_of=lambda _: ""):
    """Fails at the end, with a command that replays each seed for which `check` has raised."""
    failures, replays, ran = {}, [], 0
    for seed in _seeds(test, fixed):
        ran, replay = ran + 1, f"{name_of(seed)}{_command(seed, test)}"
        try:
            with _noted_in_case_of_a_crash([*replays, f"crashed in {replay}"]) if SECONDS else nullcontext():
                check(seed)
        except Exception as error:
            failures[seed] = "".join(traceback.format_exception(error, limit=-3))
            replays.append(replay)
            if kernels_of(test) == "gpu" and not EMULATED and gpu_is_lost(phi.Place("cuda")):
                break
    if SECONDS:
        test.user_properties.append(("fuzz", (test.nodeid.rpartition("/")[2], ran, replays)))
    if failures:
        details = [f"Seed {seed}: {text}" for seed, text in list(failures.items())[:SHOWN_IN_FULL]]
        pytest.fail("\n".join([f"{len(failures)} of {ran} seeds failed", *details, *replays]), pytrace=False)


def kernels_of(test):
    return test.callspec.params.get("device") if hasattr(test, "callspec") else None


def seeds_of_its_own(test, count):
    """Each kind of kernel takes other programs."""
    first = count * list(SHARES).index(kernels_of(test))
    return range(first, first + count)


def _seeds(test, fixed):
    if not SECONDS:
        return [int(FIRST)] if FIRST else fixed
    running = [each for each in test.session.items if "fuzz" in each.fixturenames]
    total = sum(SHARES[kernels_of(each)] for each in running if not each.get_closest_marker("skip"))
    end = time.monotonic() + SECONDS * SHARES[kernels_of(test)] / total
    return itertools.takewhile(lambda _: time.monotonic() < end, _own_seeds)


def _command(seed, test):
    return f"{'FLAGS_emulate_gpu=1 ' * EMULATED}FUZZ_SEED={seed} python -m pytest '{test.nodeid}'"


@contextmanager
def _noted_in_case_of_a_crash(replays):
    """conftest.py reports the notes that are left."""
    note = NOTES / f"worker{WORKER}.txt"
    NOTES.mkdir(parents=True, exist_ok=True)
    note.write_text("\n".join(replays))
    try:
        yield
    finally:
        note.unlink(missing_ok=True)
