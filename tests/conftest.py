"""The suite runs twice. Under FLAGS_emulate_gpu=1 only the tests marked `gpu` run, in Triton's interpreter."""

import gc
import itertools
from contextlib import contextmanager, nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings

import phi
from phi.registry.define import table
from phi.registry.define.table import registered
from phi.registry.plan.cache import Shelves, cache
from tests.support import EMULATED, GPU_DEVICE, HOST_ISAS, ISAS

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck), database=None
)
settings.load_profile("quick")

_op_numbers = itertools.count()
# Each instruction set generates every binary again, so the quick tests take only the machine's best.
_EACH_ISA = [pytest.param(isa, marks=[pytest.mark.slow] * (isa in HOST_ISAS[1:])) for isa in ISAS]


def pytest_configure():
    if EMULATED:
        from tests import interpreter_support  # imports Triton, which the other run should load only on demand

        interpreter_support.skip_unused_overflow_checks()
        interpreter_support.patch_the_language_once_per_launch()


def pytest_collection_finish():
    """Generating code makes many objects, and each full collection would walk torch's and pytest's as well."""
    gc.freeze()
    gc.set_threshold(10_000)


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
        if EMULATED and item.get_closest_marker("slow_when_emulated"):
            item.add_marker(pytest.mark.slow)
    if EMULATED:
        kept = [item for item in items if item.get_closest_marker("gpu") and not item.get_closest_marker("cuda")]
        config.hook.pytest_deselected(items=list(set(items) - set(kept)))
        items[:] = kept
    elif not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a real GPU"))
            elif item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU, or FLAGS_emulate_gpu=1"))


@contextmanager
def _capped_at(cap):
    if cap != "off" and cap not in HOST_ISAS:
        pytest.skip(f"needs a CPU with {cap}")
    with phi.flags(cpu_isa=cap):
        yield


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), *_EACH_ISA, pytest.param("off", id="reference")])
def device(request):
    """The torch device for each built-in kernel in turn: the GPU's, each generated one, and the reference."""
    with nullcontext() if request.param == "gpu" else _capped_at(request.param):
        yield GPU_DEVICE if request.param == "gpu" else "cpu"


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), "cpu"])
def place(request):
    """The torch device for the GPU's kernels, and for the best of the CPU's."""
    return GPU_DEVICE if request.param == "gpu" else "cpu"


@pytest.fixture(params=_EACH_ISA)
def isa(request):
    """Each instruction set in turn, forced."""
    with _capped_at(request.param):
        yield request.param


@pytest.fixture
def gpu():
    return GPU_DEVICE


@pytest.fixture(autouse=True)
def _seeded():
    if torch.cuda.is_available():
        torch.manual_seed(0)
    else:
        torch.default_generator.manual_seed(0)  # torch.manual_seed formats a traceback for each absent kind of device


@pytest.fixture(autouse=True)
def _gpu_memory_returned(request):
    """Some tests take 20 GiB, which the other workers need."""
    yield
    if request.node.get_closest_marker("cuda"):
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _built_in_ops_return():
    """A test's own `swiglu` takes the name of phi's."""
    yield
    for name, own in table._built_in.items():
        if not own.inplace and (table._ops.get(name) is not own.op or own.op.grad_taken_by):
            table._kernels.pop(table._ops.get(name), None)
            table._ops[name], table._kernels[own.op], own.op.grad_taken_by = own.op, tuple(own.kernels), None
            table._changed(name)


@pytest.fixture
def define_op():
    """Like `phi.register_op`, under a fresh name that is removed after the test."""
    defined = []

    def define(**options):
        def decorate(function):
            defined.append(phi.register_op(f"{function.__name__}{next(_op_numbers)}", **options)(function))
            return defined[-1]

        return decorate

    yield define
    for op in defined:
        phi.unregister(op)


@pytest.fixture
def small_cache(monkeypatch):
    """Each shelf has room for about 20 plans. Gives a count of the fullest one's entries."""
    monkeypatch.setattr(Shelves, "CAPACITY", 20)
    monkeypatch.setattr(Shelves, "SHORTCUTS_PER_PLAN", 1)
    cache.invalidate()
    yield lambda: max(map(len, vars(cache.shelves).values()))
    monkeypatch.undo()
    cache.invalidate()


@pytest.fixture
def restored_registry():
    """Removes the ops that the test registers."""
    phi.list_kernels()
    before = registered()
    yield
    for op in registered().keys() - before:
        phi.unregister(op)


@pytest.fixture
def axpy(define_op):
    """The name of an op `alpha * x + y`, with no kernels."""

    @define_op(inplace={"out": "x"})
    def axpy(x: phi.TensorMeta, y: phi.TensorMeta, *, alpha: float = 1.0):
        if x.dims != y.dims:
            raise phi.InvalidArgumentError(f"x is {x.dims} but y is {y.dims}")
        return x

    return axpy.name
