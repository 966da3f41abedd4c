"""What changes between steps is noticed, and nothing is kept that the user has let go of."""

import gc
import sys
import tracemalloc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

import phi
from tests.optim_support import Pair, assert_same, everything_of, give_grads, new_params, params_of, train


def test_new_memory_for_a_param(device):
    params = new_params(device)
    pair = Pair("AdamW", params, lr=0.01).step().step()
    old = params[1].data
    params[1].data, kept = old.clone(), old.clone()
    pair.step().check()
    assert torch.equal(old, kept)


def test_another_view_at_the_same_address(device):
    (param,) = params = new_params(device, shapes=[(8, 8)])
    pair = Pair("AdamW", params, lr=0.01).step().step()
    for ours, theirs in pair.twins:
        ours.data, theirs.data = ours.data.T, theirs.data.T
    pair.step().check()
    for state in (pair.ours.state[param], *pair.theirs.state.values()):
        state["exp_avg"].t_()
    pair.step().check()


@pytest.mark.parametrize("how", ["item", "data", "dict"])
@pytest.mark.parametrize("key", ["exp_avg", "step"])
def test_replaced_state(device, key, how):
    params = new_params(device)
    pair = Pair("AdamW", params, lr=0.01).step().step()
    for optimizer in (pair.ours, pair.theirs):
        param = params_of(optimizer)[1]
        state = optimizer.state[param]
        if how == "item":
            state[key] = state[key] * 2
        elif how == "data":
            state[key].data = state[key] * 2
        else:
            optimizer.state[param] = {**state, key: state[key] * 2}
    pair.step().check()


def test_cleared_state_and_swapped_params(device):
    pair = Pair("AdamW", new_params(device), lr=0.01).step().step()
    for optimizer in (pair.ours, pair.theirs):
        del optimizer.state[params_of(optimizer)[0]]
    pair.step().check()
    for optimizer in (pair.ours, pair.theirs):
        optimizer.param_groups[0]["params"].reverse()
        optimizer.param_groups[0]["params"].pop()
    pair.step().check()


def test_a_model_that_changes_dtype(device):
    model = torch.nn.Linear(30, 40, device=device)
    pair = Pair("AdamW", list(model.parameters()), lr=0.01, master_weights=True).step()
    model.double()
    assert pair.step().ours.state[model.weight]["exp_avg"].dtype is torch.double
    torch.testing.assert_close(params_of(pair.ours), params_of(pair.theirs), check_device=False, rtol=0, atol=1e-6)
    model.bfloat16()
    for ours, theirs in pair.twins:
        theirs.data.copy_(ours)
    pair.step().check()
    assert pair.ours.state[model.weight]["master_param"].dtype is torch.float32


def test_options_that_change_between_steps(device):
    pair = Pair("Adam", new_params(device), lr=0.01).step()
    for change in (
        {"maximize": True},
        {"weight_decay": 0.3},
        {"decoupled_weight_decay": True},
        {"lr": -1e-3},
        *[{"lr": np.array(0.02)}] * 2,
    ):
        for optimizer in (pair.ours, pair.theirs):
            optimizer.param_groups[0].update(change)
        pair.step().check()


def test_groups_of_equal_shapes_keep_to_their_own_memory(device):
    groups = [{"params": new_params(device, shapes=[(9,), (4, 4)]), "lr": rate} for rate in (0.1, 0.2, 0.3)]
    pair = Pair("AdamW", *groups)
    for _ in range(3):
        pair.step().check()


@pytest.mark.parametrize("compatible", [False, True])
def test_a_step_in_inference_mode_between_others(device, compatible):
    pair = Pair("AdamW", new_params(device), lr=0.01).step()
    with phi.flags(use_accuracy_compatible_kernel=compatible, disabled_kernels="none"):
        with torch.inference_mode():
            pair.step(new_grads=False)
        pair.step().check()


def test_autograd_sees_the_step(device):
    (param,) = params = new_params(device, shapes=[(5,)])
    optimizer = train(phi.optim.AdamW(params), [0])
    loss = (param * param).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_freed_memory_is_refused(device):
    params = new_params(device)
    optimizer = train(phi.optim.AdamW([{"params": params[:1]}, {"params": params[1:]}]), [0])
    before = everything_of(optimizer)
    storage = params[4].grad.untyped_storage()
    storage.resize_(0)
    with pytest.raises(phi.InvalidArgumentError, match=r"grad\[3\] has no memory"):
        optimizer.step()
    assert_same(optimizer, before)


def test_holds_on_to_no_grad_and_no_old_state(device):
    params = new_params(device)
    optimizer = train(phi.optim.AdamW(params, max_grad_norm=1.0), range(2))
    watched = [weakref.ref(params[1].grad), weakref.ref(optimizer.state[params[1]]["exp_avg"])]
    gc.disable()
    try:
        optimizer.zero_grad()
        optimizer.state.clear()
        watched.append(weakref.ref(params[1]))
        assert [each() is None for each in watched] == [True, True, False]
    finally:
        gc.enable()
    del optimizer, params
    gc.collect()
    assert watched[-1]() is None


@pytest.mark.slow
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_ten_thousand_steps_leak_nothing(place):
    params = new_params(place, shapes=[(4,), (8,)])
    optimizer = phi.optim.AdamW(params)
    give_grads(params)
    pool = torch.ones(11_000 * 4, device=place)

    def steps(numbers):
        for number in numbers:
            params[0].grad = pool[4 * number : 4 * number + 4]  # at an address that no step has seen
            optimizer.step()
        gc.collect()
        sys._clear_type_cache()  # which fills, slowly and up to a limit, with names that NumPy looks up
        return len(gc.get_objects()), torch.cuda.memory_allocated() if place == "cuda" else 0

    if place == "cuda":  # a GPU that falls behind makes more mailboxes, up to a limit; so let it do that first
        optimizer.step()
        torch.cuda._sleep(1_000_000_000)
    before = steps(range(200))
    steps(range(200, 9000))
    tracemalloc.start()
    traced = [(steps(range(start, start + 500)), tracemalloc.get_traced_memory()[0]) for start in (9000, 9500)]
    tracemalloc.stop()
    (_, first), (after, second) = traced
    assert after[0] < before[0] + 100
    assert after[1] <= before[1]
    assert second - first < 4000, "under a pointer for each step"


@pytest.mark.parametrize("step", [torch.zeros(1), torch.zeros((1, 1), dtype=torch.int64), torch.zeros((), dtype=float)])
def test_optimizers_that_share_their_state(step):
    param, state = torch.ones(4), {"step": step, "exp_avg": torch.zeros(4), "exp_avg_sq": torch.zeros(4)}
    state = {key: value.clone().share_memory_() for key, value in state.items()}
    optimizers, param.grad = [phi.optim.AdamW([param], lr=0.1, weight_decay=0) for _ in range(2)], torch.ones(4)
    for optimizer in optimizers:
        optimizer.state[param] = dict(state)
    for optimizer in optimizers * 3:
        optimizer.step()
    assert (state["step"].item(), param.tolist()) == (6, pytest.approx([0.4] * 4))


def test_shared_state_is_not_replaced_in_silence():
    optimizer = train(phi.optim.AdamW(new_params("cpu", shapes=[(3,)])), [0])
    (state,) = optimizer.state.values()
    state["step"] = state["step"].half().share_memory_()
    with pytest.warns(UserWarning, match="step leaves shared memory, since a step needs it as torch.float32"):
        train(optimizer, [1])


@pytest.mark.parametrize("name", ["AdamW", "Adam", "RAdam"])
@pytest.mark.parametrize("decay", [-5.6e-17, -0.1])
def test_schedules_that_run_past_zero(name, decay):
    pair = Pair(name, new_params("cpu", shapes=[(9,)]), lr=0.1).step()
    for optimizer in (pair.ours, pair.theirs):
        optimizer.param_groups[0] |= {"weight_decay": decay, "eps": -5.6e-17, "betas": (-5.6e-17, 0.999)}
    pair.step().step().check()


def test_columns_of_one_buffer_are_not_compared_in_pairs():
    params = list(torch.ones(8, 300).unbind(1))
    for param, grad in zip(params, torch.ones(8, 300).unbind(1), strict=True):
        param.grad = grad
    with mock.patch("numpy.shares_memory", side_effect=np.shares_memory) as compare:
        phi.optim.AdamW(params, lr=0.1, weight_decay=0).step()
    assert compare.call_count < len(params)
    torch.testing.assert_close(torch.stack(params), torch.full((300, 8), 0.9))
