"""A plan serves sizes that it has not seen, and gives what a plan of their own gives."""

import copy
import itertools
import random
from unittest import mock

import pytest
import torch

import phi
from phi.registry.execute import staging
from phi.registry.plan.cache import Shelf, cache
from tests.adam_support import adam_arguments
from tests.support import EMULATED, same_bits
from tests.view_support import as_if_large, values


@pytest.fixture
def planned():
    """Counts the calls that are planned for their own sizes."""
    cache.invalidate()
    with mock.patch.object(staging, "make_plan", side_effect=staging.make_plan) as planner:
        yield planner


def adamw(new, rows, columns):
    arguments = adam_arguments((rows, columns), new(1).device)
    return "adamw", (), arguments


CALLS = {
    "dense": lambda new, m, n: ("add", (new(m, n), new(m, n)), {}),
    "number": lambda new, m, n: ("multiply", (new(m, n), 2.5), {}),
    "row": lambda new, m, n: ("subtract", (new(m, n), new(n)), {}),
    "transposed": lambda new, m, n: ("multiply", (new(m, n), new(n, m).T), {}),
    "chunk": lambda new, m, n: ("add", new(m, 2 * n).chunk(2, -1), {}),
    "summed": lambda new, m, n: ("multiply_grad", (new(m, n), new(n), new(m, n)), {}),
    "sum": lambda new, m, n: ("sum", (new(2, m, n),), {"axis": (0, 1)}),
    "alias": lambda new, m, n: ("add_grad", (new(m, n), new(n), new(m, n)), {"outputs": "dx"}),
    "dropout": lambda new, m, n: ("fused_dropout_act_bias", (new(m, n), new(n)), {"seed": 3}),
    "adamw": adamw,
}


def results(op, inputs, attributes):
    result = phi.run(op, *inputs, **attributes)
    return [each for each in (result if isinstance(result, tuple) else (result,)) if each is not None]


@pytest.mark.parametrize("large", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["small", "as_if_large"])
@pytest.mark.parametrize("name", CALLS)
def test_any_size_has_the_bits_and_strides_of_its_own_plan(place, name, large, planned):
    rng, reach = random.Random(name), 24 if EMULATED else 300
    sizes = [(rng.randrange(reach), 16) for _ in range(6 if EMULATED else 30)]
    sizes += [(rng.randrange(reach), rng.choice((1, 16, 17, 32, 48))) for _ in range(len(sizes) // 2)]
    calls = [CALLS[name](lambda *dims: values(dims, device=place), *each) for each in sizes]
    with as_if_large() if large else phi.flags():
        found = [results(*call) for call in calls]
        assert planned.call_count < len(set(sizes)) or EMULATED
        for call, got in zip(calls, found, strict=True):
            cache.invalidate()
            for ours, own in zip(got, results(*call), strict=True):
                assert (ours.shape, ours.stride()) == (own.shape, own.stride())
                assert same_bits(ours, own)


def test_a_new_row_count_is_not_planned_forward_or_backward(planned):
    weight = torch.randn(8, requires_grad=True)
    for rows in range(100, 140):
        x, dout = torch.randn(rows, 8, requires_grad=True), torch.randn(rows, 8)
        found = torch.autograd.grad(phi.run("multiply", x, weight), (x, weight), dout)
        torch.testing.assert_close(found, (dout * weight, (dout * x).sum(0)))
    assert planned.call_count <= 8


def test_checks_hold_at_every_size(planned):
    for rows in range(2, 10):
        phi.run("add_", torch.ones(rows, 4), torch.ones(rows, 4))
    buffer, short = torch.ones(31, 4), torch.ones(30, 4)
    short.untyped_storage().resize_(16 * 29)
    for x, y, message in (
        (buffer[:20], torch.ones(21, 4), "do not broadcast"),
        (buffer[:16], buffer[15:], "overlaps"),
        (buffer[:30], short, "its storage was resized"),
    ):
        with pytest.raises(phi.InvalidArgumentError, match=message):
            phi.run("add_", x, y)
    assert (buffer == 1).all()


def twelve_over_the_distance_to_40(n):
    try:
        return 20 + 12 // (n - 40)
    except ZeroDivisionError:
        return 1


@pytest.mark.parametrize(
    ("length", "is_generic"),
    [
        (lambda n: (n + 1) // 2, True),
        (lambda n: min(n, 20), True),
        (lambda n: 3 if n % 4 else 5, True),
        (lambda n: len(range(n)), False),
        (lambda n: len(str(n)), False),
        (lambda n: min(n, 20) if isinstance(n, int) else n, True),
        (lambda n: min(n, 20) if type(n) is int else n, False),
        (copy.deepcopy, False),
        (twelve_over_the_distance_to_40, True),
        (lambda n: int(n**0.5), False),
    ],
)
def test_shape_inference_and_conditions_may_do_anything_with_a_size(define_op, planned, length, is_generic):
    @define_op()
    def op(x: phi.TensorMeta):
        return phi.TensorMeta((length(x.dims[0]),), x.dtype, x.place)

    options = {"backend": "CPU", "dtypes": "float32"}
    phi.register_kernel(op.name, **options)(lambda x, out: out.data.fill_(1))
    phi.register_kernel(op.name, **options, priority=1, when=lambda x: x.numel < 30 or "too long")(
        lambda x, out: out.data.fill_(x.dims[0])
    )
    for size in range(2, 60):
        assert op(torch.ones(size)).tolist() == [size if size < 30 else 1] * length(size)
    assert (planned.call_count < 10) == is_generic


def test_shape_inference_sees_each_new_size_as_an_int(define_op):
    last = {}

    @define_op()
    def op(x: phi.TensorMeta):
        last["size"] = x.dims[0]
        return x

    phi.register_kernel(op.name, backend="CPU", dtypes="float32")(lambda x, out: out.data.fill_(last["size"]))
    assert [op(torch.ones(size))[0].item() for size in range(2, 9)] == list(range(2, 9))


def test_a_trace_shows_the_sizes_of_each_call():
    for rows in range(2, 8):
        phi.run("scale", torch.ones(rows, 3))
    with phi.trace() as trace:
        for rows in (7, 50):
            phi.run("scale", torch.ones(rows, 3))
    assert [event.plan.outputs["out"].dims for event in trace.events] == [(7, 3), (50, 3)]


def test_a_full_shelf_evicts_a_little_at_a_time():
    shelf, hits = Shelf(100), 0
    for key in itertools.islice(itertools.cycle(range(120)), 1200):
        hits += key in shelf
        if key not in shelf:
            before = len(shelf)
            shelf.keep(key, None)
            assert len(shelf) == min(before + 1, 100)
    assert hits > 600
