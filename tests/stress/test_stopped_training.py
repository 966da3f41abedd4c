"""Training that Ctrl-C or a lack of memory stops. Afterwards all is as before, or whole, or the next use says so.

Each test stops at a sample of the places that it passes. With STOP_EVERYWHERE=1 it stops at all of them.
"""

import copy
import gc
import math
import time
import warnings
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.utils.hooks import RemovableHandle

import phi
from phi.core.memory import allocation
from phi.registry.plan.cache import cache
from tests.optim_support import assert_same, everything_of, give_grads, new_params, params_of, train
from tests.patching.models import Model, both_ways, patched_copy, tokens
from tests.small_support import SMALL
from tests.stress.faults import gpu_memory_for, raising_at, stops
from tests.stress.workloads import assert_equal
from tests.support import same_bits

pytestmark = pytest.mark.slow

UNSTOPPED = nullcontext()
SHAPES = [(64, 64), (5,), (32, 129), (3, 3)]  # with and without codes, so that a step makes two calls
FLOATS = {"master_weights": True, "moment_dtype": torch.float32}


@pytest.fixture(params=[KeyboardInterrupt, torch.OutOfMemoryError], ids=["interrupt", "no memory"])
def error(request, monkeypatch):
    """phi's own outputs then come from a function of torch's that can be seen to be called."""
    monkeypatch.setattr(allocation, "direct_allocator", lambda _: None)
    cache.invalidate()
    yield request.param
    cache.invalidate()


@pytest.fixture
def no_collections():
    """Memory that only a collection frees is not there for a retry."""
    gc.disable()
    yield
    gc.enable()


def test_patching_and_unpatching(error):
    original, ids = Model(blocks=1), tokens()
    (plain, _), (patched, ops) = (both_ways(each, ids, ids) for each in (original, patched_copy(original)[0]))
    for change, expected in ((phi.patch, (patched, ops)), (phi.unpatch, (plain, []))):
        for stop in stops(error, 8):
            model = copy.deepcopy(original) if change is phi.patch else patched_copy(original)[0]
            with stop:
                change(model)
            with warnings.catch_warnings(action="ignore", category=phi.PatchWarning):
                torch.testing.assert_close(both_ways(model, ids, ids)[0], plain, atol=1e-5, rtol=1e-4)
            if stop.has_raised:
                change(model)
            found, ran = both_ways(model, ids, ids)
            assert ran == expected[1], stop
            assert_equal(found, expected[0])


@pytest.mark.usefixtures("no_collections")
def test_a_patched_models_first_pass(error):
    """That is when its norms and rotations are proved. No failure may count against them, or keep its tensors."""
    original, ids, fewer, activations = Model(blocks=1), tokens(length=140), tokens(), []
    expected, ops = both_ways(patched_copy(original)[0], fewer, fewer)
    patched_copy(original)[0](ids, ids)["loss"].backward()
    for stop in stops(error, 30):
        model, _ = patched_copy(original)
        model.blocks[0].register_forward_hook(lambda _, __, out: activations.append(weakref.ref(out)))
        with stop:
            model(ids, ids)["loss"].backward()
        assert all(each() is None for each in activations), stop
        assert type(model(fewer)["logits"]) is torch.Tensor, stop
        found, ran = both_ways(model, fewer, fewer)
        assert ran == ops, stop
        assert_equal(found, expected)


def test_a_tied_embedding_that_was_kept_from_cleaning_up_leaves_no_mode():
    model, ids = patched_copy(Model(blocks=0))[0], tokens()
    leaving = mock.patch("phi.patching.layers.embedding.SharedTable.__exit__", side_effect=KeyboardInterrupt)
    with leaving, pytest.raises(KeyboardInterrupt):
        model(ids, ids)
    assert not torch.overrides.has_torch_function((ids,))


def trained(steps, **options):
    torch.manual_seed(0)
    return train(phi.optim.AdamW(new_params("cpu", torch.bfloat16, SHAPES), lr=0.1, **options), range(steps))


def says_it_was_stopped(use):
    with warnings.catch_warnings(record=True, action="always") as said:
        use()
    return any("was stopped partway" in str(each.message) for each in said)


def has_values_of(optimizer, snapshot, number):
    own = {key: x for key, x in everything_of(optimizer).items() if key[0] == number}
    return all(key in own and same_bits(own[key], x) for key, x in snapshot.items() if key[0] == number)


@pytest.mark.parametrize("steps", [0, 2], ids=["first", "later"])
def test_a_step(error, steps):
    def ready():
        (optimizer := trained(steps, max_grad_norm=1.0, **SMALL)).param_groups[0]["lr"] = 0.25
        give_grads(params_of(optimizer), seed=steps)
        return optimizer

    before = everything_of(after := ready())
    after.step()
    for stop in stops(error, 40):
        optimizer = ready()
        with stop:
            optimizer.step()
        if not says_it_was_stopped(optimizer.state_dict):
            if all(has_values_of(optimizer, before, at) for at in range(len(SHAPES))):
                optimizer.step()
            assert_same(optimizer, after)


def test_a_step_that_changes_the_states_format(error):
    def changed():
        (optimizer := trained(1, **FLOATS)).param_groups[0].update(SMALL)
        give_grads(params_of(optimizer), seed=1)
        return optimizer

    (expected := changed()).step()
    for stop in stops(error, 20):
        optimizer = changed()
        with stop:
            optimizer.step()
        if not says_it_was_stopped(optimizer.state_dict):
            if optimizer.state[params_of(optimizer)[0]]["step"] == 1:
                optimizer.step()
            assert_same(optimizer, expected)


def test_a_new_rate_outlasts_an_interrupt():
    optimizer, expected = trained(2, **SMALL), trained(2, **SMALL)
    optimizer.param_groups[0]["lr"] = expected.param_groups[0]["lr"] = 0.25
    with raising_at("Cohort._read", KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert_same(train(optimizer, [2]), train(expected, [2]))


def test_a_load_that_was_kept_from_cleaning_up_leaves_the_next_one_whole():
    optimizer, source = trained(1, **SMALL), trained(3, **SMALL)
    removing = mock.patch.object(RemovableHandle, "remove", side_effect=KeyboardInterrupt)
    with removing, pytest.raises(KeyboardInterrupt):
        optimizer.load_state_dict(optimizer.state_dict())
    optimizer.load_state_dict(source.state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], source.state_dict()["state"], rtol=0, atol=0)


def loss_of(params):
    return sum((param * param).sum() for param in params)


def test_a_step_in_the_backward_pass(error, monkeypatch):
    monkeypatch.setattr("phi.optim.step.in_backward._FEWEST_BUCKETS", 3)  # two buckets of two calls

    def stepped(block=UNSTOPPED):
        optimizer = trained(1, **SMALL)
        optimizer.zero_grad()
        loss = loss_of(params_of(optimizer))
        with block, optimizer.in_backward():
            loss.backward()
        return optimizer

    before, after = everything_of(trained(1, **SMALL)), everything_of(stepped())
    for stop in stops(error, 40):
        optimizer = stepped(stop)
        params = params_of(optimizer)
        old, new = ([has_values_of(optimizer, each, at) for at in range(len(params))] for each in (before, after))
        is_told = says_it_was_stopped(optimizer.state_dict)
        assert all(old) or all(new) or is_told, stop
        if error is not KeyboardInterrupt:
            assert all(x != y for x, y in zip(old, new, strict=True)), stop
            assert all(param.grad is None for param, has_stepped in zip(params, new, strict=True) if has_stepped), stop

        optimizer.zero_grad()
        held = everything_of(optimizer)
        loss_of(params).backward()
        assert_same(optimizer, held)  # no hook is left
        optimizer.step()
        assert [optimizer.state[x]["step"] - held[at, "step"] for at, x in enumerate(params)] == [1] * len(params), stop


@pytest.mark.parametrize(("saved", "loaded"), [(FLOATS, SMALL), (SMALL, FLOATS)], ids=["coded", "decoded"])
def test_loading_a_checkpoint_and_the_step_after_it(error, saved, loaded):
    """The params are loaded after their optimizer, so that step still has to mend a master."""
    checkpoint = (source := trained(3, **saved)).state_dict()

    def run(block=UNSTOPPED):
        optimizer = trained(1, **loaded)
        params, before = params_of(optimizer), everything_of(optimizer)
        with block:
            optimizer.load_state_dict(checkpoint)
        if optimizer.state[params[0]]["step"] == 1:
            assert_same(optimizer, before)
            optimizer.load_state_dict(checkpoint)
        for param, value in zip(params, params_of(source), strict=True):
            param.data.copy_(value)
        give_grads(params, seed=3)
        with UNSTOPPED if getattr(block, "has_raised", False) else block:
            optimizer.step()
        if says_it_was_stopped(optimizer.state_dict):
            return None
        if optimizer.state[params[0]]["step"] == 3:
            optimizer.step()
        return optimizer

    expected = run()
    for stop in stops(error, 20):
        assert_same(run(stop) or expected, expected)


def new_function(constant):
    return lambda x: x * phi.functor.sum(x) + constant


@pytest.mark.usefixtures("restored_registry")
def test_a_first_compile(error, place):
    x = torch.randn(3, 8, device=place, requires_grad=True)
    for number, stop in enumerate(stops(error, 4)):
        shifted = phi.rowwise("shifted", grad=True, replace=True)(new_function(number))
        with stop:
            torch.autograd.grad(shifted(x).sum(), x)
        found, expected = shifted(x), x * x.sum(-1, keepdim=True) + number
        torch.testing.assert_close(*([each, *torch.autograd.grad(each.sum(), x)] for each in (found, expected)))


@pytest.mark.parametrize("torch_copies", [False, "all"])
def test_a_trace(error, torch_copies):
    model, ids = patched_copy(Model(blocks=1))[0], tokens()
    optimizer, (expected, _) = phi.optim.SGD(model.parameters(), lr=0.0), both_ways(model, ids, ids)

    def traced(block=UNSTOPPED):
        with phi.trace(torch_copies=torch_copies) as trace, block:
            model(ids, ids)["loss"].backward()
            optimizer.step()
        return trace

    with warnings.catch_warnings(action="ignore"):
        traced(), (whole := traced().summary())
        for stop in stops(error, 20):
            trace = traced(stop)
            assert str(trace), stop
            count, again = len(trace.events), traced().summary()
            assert len(trace.events) == count, stop
            assert (again.calls, again.copied_bytes) == (whole.calls, whole.copied_bytes), stop
    assert_equal(both_ways(model, ids, ids)[0], expected)


@pytest.mark.cuda
@pytest.mark.usefixtures("no_collections")
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_gpu_that_is_really_too_small(in_backward):
    """At each limit it fails in another place: the first pass, the backward pass, or where the state is made."""
    original, fewer = Model(blocks=1).to("cuda", torch.bfloat16), tokens("cuda")
    original.wide = torch.nn.Parameter(torch.ones(8192, 8192, device="cuda", dtype=torch.bfloat16))
    many = torch.randint(len(original.embedding.weight), (1 << 14, 32), device="cuda")

    def step(model, optimizer, ids):
        optimizer.zero_grad()
        with phi.trace() as trace, optimizer.in_backward() if in_backward else nullcontext():
            (model(ids, ids)["loss"] + model.wide.mean()).backward()
        optimizer.step(), optimizer.zero_grad()
        return [event.op for event in trace.events if not event.op.startswith("merged")]

    def retried(megabytes, most=math.inf):
        model, has_failed = patched_copy(original)[0], False
        optimizer = phi.optim.AdamW(model.parameters(), lr=0.0, weight_decay=0, **SMALL)
        try:
            with gpu_memory_for(megabytes << 20):
                step(model, optimizer, many)
        except torch.OutOfMemoryError:
            has_failed = True
        optimizer.zero_grad()
        state = sum(x.nbytes for each in optimizer.state.values() for x in each.values())
        # Autograd's thread for the GPU may drop a failed graph after the caller has its error. A leak never goes.
        deadline = time.monotonic() + 10
        while (held := torch.cuda.memory_allocated() - state) >= most and time.monotonic() < deadline:
            time.sleep(0.01)
        assert held < most, f"with {megabytes} MiB to spare"
        with warnings.catch_warnings(action="ignore"):
            return has_failed, held, step(model, optimizer, fewer), both_ways(model, fewer, fewer)[0][:1]

    retried(8192)  # cuBLAS keeps its workspaces
    has_failed, whole, ops, loss = retried(8192)
    outcomes = [retried(megabytes, whole + (4 << 20)) for megabytes in (0, 32, 64, 128, 192, 256, 384, 512, 640)]
    assert not has_failed
    assert sum(each[0] for each in outcomes) >= 3
    for _, _, ran, found in outcomes:
        assert ran == ops
        assert_equal(found, loss)
