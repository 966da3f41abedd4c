"""Plans are reused, and never where they do not hold."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import pytest
import torch
from pydantic import AfterValidator, Field

import phi
from phi.registry.plan.torch_internals import tensor_matcher
from tests.support import add_axpy_kernel, copies


@pytest.fixture(params=["matcher", "without_matcher"])
def _either_lookup(request, monkeypatch):
    if request.param == "without_matcher":
        monkeypatch.setattr("phi.registry.run.tensor_matcher", lambda tensors: None)


def test_this_torch_has_the_matcher():
    matches = tensor_matcher([torch.ones(2)])
    assert (matches(torch.zeros(2)), matches(torch.zeros(3))) == (True, False)


@pytest.mark.usefixtures("_either_lookup")
def test_a_repeated_call_is_planned_once(axpy):
    planned = []
    add_axpy_kernel(axpy, when=lambda: planned.append(1) or True)
    buffer = torch.ones(9)
    for offset in range(4):
        phi.run(axpy, buffer[offset : offset + 3], torch.ones(3))
    with torch.inference_mode():
        phi.run(axpy, torch.ones(3), torch.ones(3))
    assert len(planned) == 1
    with phi.flags(check_nan_inf=True):
        phi.run(axpy, torch.ones(3), torch.ones(3))
    assert len(planned) == 2


@pytest.mark.usefixtures("_either_lookup")
def test_each_trait_of_a_later_input_gets_its_own_plan(axpy, device):
    add_axpy_kernel(axpy, backend="ALL_BACKEND", inputs={"y": phi.Arg("float32")})
    x = torch.ones(2, 2, device=device)
    variants = [x.clone(), x.clone().T, x.double(), x.int(), torch._neg_view(x.clone()), x[:1].expand(2, 2), x.cpu(), x]
    for y in variants * 2:
        with phi.trace() as trace:
            torch.testing.assert_close(phi.run(axpy, x, y), x + y.to(x))
        assert trace.events[0].transforms == phi.explain(axpy, x, y).transforms
    with pytest.raises(phi.InvalidArgumentError):
        phi.run(axpy, x, x.flatten())


def test_a_tensor_that_changes_in_place_gets_a_new_plan(axpy):
    add_axpy_kernel(axpy)
    x, y = torch.ones(2, 2), torch.ones(2, 2)
    with phi.trace() as trace:
        phi.run(axpy, x, y)
        phi.run(axpy, x, y.t_())
    assert [copies(event) for event in trace.events] == [[], [("y", "layout")]]


def test_equal_attributes_that_behave_differently_are_kept_apart(define_op):
    @define_op()
    def op(x: phi.TensorMeta, *, value: Any):
        return x

    seen = []
    phi.register_kernel(op.name, backend="CPU", dtypes="float32")(
        lambda x, value, out: (seen.append(value), out.share(x))
    )
    values = [0.0, -0.0, 0, False, (1,), (1.0,), (True,), {"a": 1}, {"a": 2}, bytearray(b"a"), bytearray(b"b")]
    for value in values:
        phi.run(op.name, torch.ones(1), value=value)
    assert repr(seen) == repr(values)


def test_memory_is_bounded_and_holds_no_tensors(axpy, small_cache):
    add_axpy_kernel(axpy)
    for size in range(1, 100):
        x = torch.ones(size)
        assert phi.run(axpy, x, torch.ones(size)).sum() == 2 * size
    assert small_cache() <= 20
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_a_registration_during_planning_is_not_lost(axpy):
    def register_a_better_one():
        if len(phi.list_kernels(axpy)) == 1:
            add_axpy_kernel(axpy, "better", priority=1)
        return True

    add_axpy_kernel(axpy, "first", when=register_a_better_one)
    with phi.trace() as trace:
        for _ in range(2):
            phi.run(axpy, torch.ones(1), torch.ones(1))
    assert [event.kernel.name for event in trace.events] == ["first", "better"]


def test_threads_call_register_and_set_flags_at_once(axpy):
    add_axpy_kernel(axpy)

    def work(worker):
        for turn in range(60):
            dtype = [torch.float64, torch.float16, torch.bfloat16, torch.complex64][worker]
            kernel = add_axpy_kernel(axpy, f"of_worker_{worker}", dtypes=dtype)
            mine, shared = torch.ones(2, dtype=dtype), torch.ones(turn % 5 + 1)
            with phi.flags(cpu_isa="avx2"):
                assert phi.run(axpy, mine, mine.clone()).sum() == 4
                assert phi.run(axpy, shared, shared, alpha=worker).mean() == worker + 1
            phi.unregister(kernel)
            with pytest.raises(phi.NotFoundError):
                phi.run(axpy, mine, mine.clone())

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert (len(phi.list_kernels(axpy)), phi.get_flags()["cpu_isa"]) == (1, "auto")


def test_attributes_that_change_do_not_change_a_plan(define_op):
    class Settings:
        size = 2

    @define_op()
    def op(x: phi.TensorMeta, *, fill, settings=Settings):
        return phi.TensorMeta((settings.size,), x.dtype)

    phi.register_kernel(op.name, backend="CPU", dtypes="float32")(lambda fill, out, **_: out.data.fill_(fill.pop()))
    x, fill, settings = torch.ones(1), [1], Settings()
    assert phi.run(op.name, x, fill=fill).tolist() == [1, 1]
    fill[0] = 7
    assert [phi.run(op.name, x, fill=each).tolist() for each in ([1], [1], fill)] == [[1, 1], [1, 1], [7, 7]]
    for settings.size in (2, 5):
        assert len(phi.run(op.name, x, fill=fill, settings=settings)) == settings.size


def test_repeated_numbers_are_converted_and_checked_like_new_ones(define_op):
    seen, checked = [], []

    def whole(number):
        checked.append(number)
        return round(number)

    for annotation, values in (
        (Annotated[phi.Runtime[float], AfterValidator(whole)], (2.0, 2.0)),
        (Annotated[phi.Runtime[float], Field(ge=0)], (1, 1, 0.0, -0.0)),
    ):

        @define_op()
        def op(x: phi.TensorMeta, *, n: annotation):
            return x

        @phi.register_kernel(op.name, backend="CPU", dtypes="float32")
        def kernel(x, *, n, out):
            seen.append(repr(n))
            out.share(x)

        for value in values:
            phi.run(op.name, torch.ones(1), n=value)
    for _ in range(2):
        with pytest.raises(phi.InvalidArgumentError, match="n is -1.0"):
            phi.run(op.name, torch.ones(1), n=-1.0)
    assert (seen, checked) == (["2", "2", "1.0", "1.0", "0.0", "-0.0"], [2.0, 2.0])
