"""torch's modes and defaults change no result. Under one that gives new tensors no memory, a call is refused."""

from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import phi
from phi.registry.plan.cache import cache
from tests.optim_support import assert_same, everything_of
from tests.stress.workloads import WORKLOADS, assert_equal, new_optimizer, values


@contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


MODES = {
    "inference": lambda _: torch.inference_mode(),
    "no_grad": lambda _: torch.no_grad(),
    "autocast": lambda place: torch.autocast(place, torch.bfloat16),
    "default_dtype": lambda _: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float16),
    "default_device": lambda _: torch.device("meta"),
    "deterministic": lambda _: setting(
        torch.are_deterministic_algorithms_enabled, torch._C._set_deterministic_algorithms, True
    ),
}


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("mode", MODES)
def test_plans_made_in_a_mode_serve_inside_and_outside(where, mode):
    for workload in WORKLOADS:
        cache.invalidate()
        with MODES[mode](where):
            inside = workload(where, 8, 0)
        outside = workload(where, 8, 0)
        lacks_gradients = mode in ("inference", "no_grad") and workload.__name__ == "dropout"
        assert_equal(inside, outside[:1] if lacks_gradients else outside)


def test_all_modes_at_once_on_the_gpu(gpu):
    for workload in WORKLOADS[:3]:
        expected = workload(gpu, 8, 0)
        cache.invalidate()
        with ExitStack() as stack:
            for mode in MODES.values():
                stack.enter_context(mode(gpu))
            found = workload(gpu, 8, 0)
        assert_equal(found, expected)


@pytest.mark.parametrize("source", ["step", "checkpoint"])
def test_state_made_in_inference_mode_is_ordinary(source):
    optimizer, other = new_optimizer("cpu"), new_optimizer("cpu")
    other.step()
    with torch.inference_mode():
        optimizer.step() if source == "step" else optimizer.load_state_dict(other.state_dict())
    for state, expected in zip(optimizer.state.values(), other.state.values(), strict=True):
        assert_equal([tensor.mul_(1) for tensor in state.values()], expected.values())


def test_an_optimizer_built_in_inference_mode(place):
    with torch.inference_mode():
        built = new_optimizer(place)
        built.step()
    twin = new_optimizer(place)
    for optimizer in (built, twin, twin):
        optimizer.step()
    assert_same(built, twin)


def test_writes_in_inference_mode_raise_versions(place):
    x, optimizer = values(place, 8), new_optimizer(place)
    param = optimizer.param_groups[1]["params"][0]
    with torch.inference_mode():
        phi.run("scale_", x, scale=2.0)
        optimizer.step()
        optimizer.step()
    assert (x._version, param._version, optimizer.state[param]["exp_avg"]._version) == (1, 2, 2)


def faked(work):
    with FakeTensorMode(allow_non_fake_inputs=True):
        work()


def transformed(transform, work):
    transform(lambda x: (work(), x.sum())[1])(torch.ones(2))


WITHOUT_MEMORY = {
    "fake": faked,
    "functionalize": partial(transformed, torch.func.functionalize),
    "grad": partial(transformed, torch.func.grad),
}


@pytest.mark.parametrize("mode", WITHOUT_MEMORY)
def test_real_tensors_under_a_mode_without_memory(mode):
    x, fresh, stepped = values("cpu", 8, 4).T, new_optimizer("cpu"), new_optimizer("cpu", max_grad_norm=1.0)
    stepped.step()
    before = everything_of(fresh), everything_of(stepped)

    def with_a_copy():
        with phi.flags(use_stride_kernel=False):
            phi.run("add", dense, dense)

    dense = phi.DenseTensor(x)
    for work in (stepped.step, fresh.step, lambda: phi.run("merged_norm", [dense]), with_a_copy):
        with pytest.raises(phi.InvalidArgumentError, match="new tensors get no memory"):
            WITHOUT_MEMORY[mode](work)
    assert_same(fresh, before[0])
    assert_same(stepped, before[1])
