"""Checkpoints, pickles and copies."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import phi
from phi.kernels.lowering.philox import draws_at
from tests.optim_support import (
    MODES,
    NAMES,
    assert_same,
    everything_of,
    give_grads,
    new_params,
    params_of,
    train,
    twins_of,
)


def through_a_file(checkpoint, **options):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, **options)


def resumed(optimizer, checkpoint, kind=phi.optim.AdamW, **options):
    new = kind(twins_of(params_of(optimizer)), **options)
    new.load_state_dict(checkpoint)
    return new


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("mode", MODES)
def test_a_resumed_run_equals_an_unbroken_one(device, mode):
    dtype, options = MODES[mode]
    unbroken = train(phi.optim.AdamW(new_params(device, dtype), lr=0.01, eps=1e-4, **options), range(2))
    clipping = options if mode == "clipped" else {}  # the other options come with the checkpoint
    second = resumed(unbroken, through_a_file(unbroken.state_dict(), map_location="cpu"), **clipping)
    assert_same(unbroken, second)
    assert_same(train(unbroken, range(2, 4)), train(second, range(2, 4)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))], ids=["copy", "pickle"]
)
def test_a_copy_goes_on_by_itself(mode, clone):
    dtype, options = MODES[mode]
    original = train(phi.optim.RAdam(new_params("cpu", dtype), eps=1e-4, **options), range(2))
    assert_same(train(clone(original), [2, 3]), train(original, [2, 3]))


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("modules", [(phi, torch), (torch, phi)], ids=["to_torch", "from_torch"])
def test_loads_both_ways(device, name, modules):
    writer, reader = (getattr(module.optim, name) for module in modules)
    options = {"lr": 0.01, "weight_decay": 0.1} | ({} if name == "RAdam" else {"amsgrad": True})
    first = train(writer(new_params(device), **options), range(5))
    second = resumed(first, through_a_file(first.state_dict()), reader)
    assert first.state_dict()["param_groups"] == second.state_dict()["param_groups"]
    ours, theirs = (everything_of(train(each, range(5, 7))) for each in (first, second))
    torch.testing.assert_close(ours, theirs, check_device=False)


@pytest.mark.parametrize("seed", range(6))
def test_a_resume_sums_the_norm_in_the_same_order(seed):
    torch.manual_seed(seed)
    params = new_params("cpu", torch.double, [(300_000,), (70_000,), (9,)])
    groups = [slice(1), slice(1, 3)]
    unbroken = train(phi.optim.AdamW([{"params": params[each]} for each in groups], max_grad_norm=0.5), [seed])
    twins = twins_of(params)
    second = phi.optim.AdamW([{"params": twins[each]} for each in groups], max_grad_norm=0.5)
    second.load_state_dict(unbroken.state_dict())
    give_grads(params, twins)
    for optimizer in (unbroken, second):
        params_of(optimizer)[0].grad = None
        optimizer.step()
    assert unbroken.grad_norm == second.grad_norm


def test_a_subclass_keeps_its_own_state():
    class Averaging(phi.optim.AdamW):
        def __setstate__(self, state):
            super().__setstate__(state)
            for each in self.state.values():
                each.setdefault("count", 7)

    first = train(phi.optim.AdamW(new_params("cpu", shapes=[(3,)])), [0])
    checkpoint = copy.deepcopy(first.state_dict())
    checkpoint["state"][0]["averages"] = [torch.ones(3).half()]
    checkpoint["param_groups"][0] |= {"betas": np.array([0.5, 0.75]), "max_grad_norm": 5.0}
    with pytest.warns(UserWarning, match="max_grad_norm in a checkpoint's groups has no effect"):
        second = train(resumed(first, checkpoint, Averaging), [1])
    assert train(copy.deepcopy(second), [2]).param_groups[0]["max_grad_norm"] == 5
    (state,) = second.state.values()
    assert (state["count"], state["averages"][0].dtype, second.grad_norm) == (7, torch.float32, None)


def test_the_first_format_still_loads():
    """What users have stored. Never change it."""
    hyper = {"lr": 0.5, "betas": (0.5, 0.75), "eps": 0.0, "weight_decay": 0.0, "amsgrad": False, "maximize": False}
    hyper |= {"foreach": None, "capturable": False, "differentiable": False, "fused": None}
    hyper |= {"decoupled_weight_decay": True}
    half, master = torch.ones(4, dtype=torch.bfloat16), torch.full((4,), 1 + 2**-10)
    checkpoint = {
        "state": {
            0: {"step": torch.tensor(1.0), "exp_avg": half / 2, "exp_avg_sq": half / 4, "master_param": master},
            1: {"step": torch.tensor(1.0), "exp_avg": half / 2, "exp_avg_sq": half / 4},
        },
        "param_groups": [
            {**hyper, "master_weights": True, "moment_dtype": torch.bfloat16, "params": [0]},
            {**hyper, "lr": 2**-9, "stochastic_rounding": True, "params": [1]},
        ],
    }
    first, second = half.clone(), half.clone()
    optimizer = phi.optim.AdamW([{"params": [first]}, {"params": [second]}])
    optimizer.load_state_dict(checkpoint)
    torch.testing.assert_close(optimizer.state_dict()["state"], checkpoint["state"], rtol=0, atol=0)
    assert optimizer.state_dict()["param_groups"] == checkpoint["param_groups"]
    first.grad, second.grad = half, half
    optimizer.step()
    assert optimizer.state[first]["master_param"].tolist() == pytest.approx([0.5 + 2**-10] * 4)
    assert (second == 1).tolist() == (draws_at(np.arange(4), seed=1, offset=2) >= 2**15).tolist()


def test_loading_never_rounds_float32_state():
    wide = train(torch.optim.AdamW(new_params("cpu")), [0])
    for options in ({}, {"master_weights": True}):
        optimizer = phi.optim.AdamW(twins_of(params_of(wide), torch.bfloat16), **options)
        optimizer.load_state_dict(wide.state_dict())
        states = zip(optimizer.state.values(), wide.state.values(), strict=True)
        assert all(torch.equal(ours["exp_avg_sq"], theirs["exp_avg_sq"]) for ours, theirs in states)
        state = train(optimizer, [1]).state[params_of(optimizer)[0]]
        assert (state["exp_avg"].dtype, "master_param" in state) == (torch.float32, bool(options))


def test_torchs_loader_rounds_a_master_and_the_way_back_mends_it():
    ours = train(phi.optim.AdamW(new_params("cpu", torch.bfloat16), lr=0.1, master_weights=True), [0])
    theirs = train(resumed(ours, through_a_file(ours.state_dict()), torch.optim.AdamW), [1, 2])
    assert {value.dtype for key, value in theirs.state[params_of(theirs)[1]].items() if key != "step"} == {
        torch.bfloat16
    }
    back = resumed(theirs, theirs.state_dict())
    back.param_groups[0]["lr"] = 0
    torch.testing.assert_close(params_of(train(back, [3])), params_of(theirs), rtol=0.01, atol=0)


@pytest.mark.parametrize("spell", [int, float, torch.tensor, lambda step: torch.tensor([step], dtype=torch.double)])
def test_a_step_in_any_spelling(device, spell):
    unbroken = train(phi.optim.AdamW(new_params(device)), range(2))
    checkpoint = through_a_file(unbroken.state_dict(), map_location="cpu")
    for state in checkpoint["state"].values():
        state["step"] = spell(2)
    second = resumed(unbroken, checkpoint)
    with phi.trace() as trace:
        assert_same(train(unbroken, [2]), train(second, [2]))
    assert trace.events[0].plan is trace.events[1].plan, "and so at the same speed"


def test_state_takes_its_params_layout():
    old = train(phi.optim.AdamW(new_params("cpu", shapes=[(4, 3, 5, 5)])), [0])
    param = params_of(old)[0].detach().contiguous(memory_format=torch.channels_last)
    new = phi.optim.AdamW([param])
    new.load_state_dict(old.state_dict())
    assert new.state[param]["exp_avg"].stride() == param.stride()


def test_loading_copies_all_state_but_its_own():
    first = train(phi.optim.AdamW(new_params("cpu")), [0])
    before, moment = everything_of(first), first.state[params_of(first)[0]]["exp_avg"]
    train(resumed(first, first.state_dict()), [1])
    first.load_state_dict(first.state_dict())
    assert_same(first, before)
    assert first.state[params_of(first)[0]]["exp_avg"] is moment


def test_hooks_see_all_the_state():
    first, seen = train(phi.optim.AdamW(new_params("cpu")), [0]), []
    second = phi.optim.AdamW(twins_of(params_of(first)))
    second.register_load_state_dict_pre_hook(lambda _, wrapped: wrapped["inner"])
    second.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    second.load_state_dict({"inner": first.state_dict()})
    assert seen == [5]


FAULTS = {
    r"param 4: exp_avg has shape \(2,\), but the param has \(2, 1024\)": lambda c: c["state"][4].update(
        exp_avg=torch.ones(2)
    ),
    "param 4: its state has no exp_avg_sq": lambda c: c["state"][4].pop("exp_avg_sq"),
    "param 4: exp_avg is torch.uint8": lambda c: c["state"][4].update(exp_avg=c["state"][4]["exp_avg"].byte()),
    "param 4: exp_avg is no dense tensor": lambda c: c["state"][4].update(exp_avg=None),
    "param 4: step is -1": lambda c: c["state"][4].update(step=-1),
    "param 4: step is 'two'": lambda c: c["state"][4].update(step="two"),
    "param 4: step is tensor": lambda c: c["state"][4].update(step=torch.ones(2)),
    "no max_exp_avg_sq": lambda c: c["param_groups"][0].update(amsgrad=True),
    "group 0: it has no betas": lambda c: c["param_groups"][0].pop("betas"),
    "a beta is 1.5": lambda c: c["param_groups"][0].update(betas=(0.9, 1.5)),
    "lr is 'fast'": lambda c: c["param_groups"][0].update(lr="fast"),
    "moment_dtype is int16": lambda c: c["param_groups"][0].update(moment_dtype=torch.int16),
    "4 params, not 5": lambda c: c["param_groups"][0]["params"].pop(),
    "number of parameter groups: 2, not 1": lambda c: c["param_groups"].append({}),
    "but it has param_groups": lambda c: c.pop("state"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_checkpoint_that_does_not_fit_changes_nothing(message):
    checkpoint = train(phi.optim.AdamW(new_params("cpu"), lr=0.5), [0]).state_dict()
    FAULTS[message](checkpoint)
    optimizer = train(phi.optim.AdamW(new_params("cpu")), [1])
    before = everything_of(optimizer)
    with pytest.raises(ValueError, match=f"does not fit this AdamW: .*{message}"):
        optimizer.load_state_dict(checkpoint)
    assert_same(optimizer, before)
    assert optimizer.param_groups[0]["lr"] == 1e-3
    optimizer.load_state_dict(optimizer.state_dict())


AS_TORCH_LOADS = {
    "arrays": lambda c: c["param_groups"][0].update(lr=np.array(0.5), eps=np.array(0.1), weight_decay=np.array(0.1)),
    "a decay past zero": lambda c: c["param_groups"][0].update(weight_decay=-5.6e-17),
    "state in no group": lambda c: c["state"].update({9: copy.deepcopy(c["state"][0])}),
    "amsgrad": lambda c: c["param_groups"][0].update(amsgrad=True),
    "amsgrad and its state": lambda c: (
        c["param_groups"][0].update(amsgrad=True),
        c["state"][0].update(max_exp_avg_sq=torch.ones(3)),
    ),
}


@pytest.mark.parametrize("case", AS_TORCH_LOADS)
def test_what_torch_loads_goes_on_alike(case):
    first = train(torch.optim.RAdam(new_params("cpu", shapes=[(3,)])), [0])
    checkpoint = first.state_dict()
    AS_TORCH_LOADS[case](checkpoint)
    ours = train(resumed(first, copy.deepcopy(checkpoint), phi.optim.RAdam), [1, 2])
    theirs = resumed(first, copy.deepcopy(checkpoint), torch.optim.RAdam)
    theirs.param_groups[0] |= {key: float(theirs.param_groups[0][key]) for key in ("lr", "eps", "weight_decay")}
    torch.testing.assert_close(everything_of(ours), everything_of(train(theirs, [1, 2])))
    assert ours.state_dict()["state"].keys() == checkpoint["state"].keys()


def test_a_float16_params_bfloat16_moments_become_float32():
    first = train(phi.optim.AdamW(new_params("cpu", torch.bfloat16, [(3,)])), [0])
    second = phi.optim.AdamW(twins_of(params_of(first), torch.float16))
    second.load_state_dict(first.state_dict())
    assert everything_of(second)[0, "exp_avg"].dtype is torch.float32
