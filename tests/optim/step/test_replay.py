"""Most steps are a replay, whose generated code reads torch's own records of the tensors."""

from collections import UserDict
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import phi
from phi.core.memory import tensor_fields
from phi.optim.step import batches, replay
from tests.optim_support import MODES, Pair, assert_same, give_grads, new_params, params_of, train, twins_of


def counting_stages():
    return mock.patch.object(batches, "stage", side_effect=batches.stage)


def test_this_torch_is_understood():
    assert tensor_fields.tensor_fields() is not None


def test_another_layout_is_not_trusted(monkeypatch):
    monkeypatch.setattr(tensor_fields, "INLINE_RANK", 6)
    assert tensor_fields.tensor_fields.__wrapped__() is None


def test_an_old_address_in_an_unset_word_is_not_taken_for_the_grad(monkeypatch):
    fields, read, zeros_like = tensor_fields.tensor_fields(), tensor_fields._words, torch.zeros_like
    first_grad = torch.zeros(2, 3, 4, 5, 6)
    waiting, at = [first_grad], fields.grad // 8

    def with_leftovers(address, count):
        words = read(address, count)
        if count > at and words[at] == first_grad._cdata:
            words[at - 1] = first_grad._cdata
        return words

    monkeypatch.setattr(tensor_fields, "_words", with_leftovers)
    monkeypatch.setattr(torch, "zeros_like", lambda x: waiting.pop() if waiting else zeros_like(x))
    assert tensor_fields.tensor_fields.__wrapped__() == fields
    assert not waiting


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_replays_give_the_bits_of_the_long_way(place, mode):
    dtype, options = MODES[mode]
    params = new_params(place, dtype)

    def run(params):
        groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.1}]
        optimizer = train(phi.optim.AdamW(groups, eps=1e-4, **options), [0])
        with counting_stages() as stage:
            for step in range(1, 4):
                give_grads(params, seed=step)
                params[step].grad, optimizer.param_groups[0]["lr"] = None, step / 10
                optimizer.step()
        versions = [[x._version for x in (param, *optimizer.state[param].values())] for param in params]
        return optimizer, versions, stage.call_count

    with mock.patch.object(replay, "tensor_fields", return_value=None):
        slow, slow_versions, slow_stages = run(twins_of(params))
    fast, versions, stages = run(params)
    assert_same(fast, slow)
    assert (versions, fast.grad_norm) == (slow_versions, slow.grad_norm)
    assert stages == 0 < slow_stages


GRADS = {
    "negated": lambda grad: torch._neg_view(grad),
    "transposed": lambda grad: grad.T,
    "expanded": lambda grad: grad[0].expand(8, 8),
    "at an offset": lambda grad: torch.cat([grad, grad]).view(-1)[3:67].view(8, 8),
    "wider": lambda grad: grad.double(),
    "a subclass": lambda grad: grad.as_subclass(type("Tagged", (torch.Tensor,), {})),
}


@pytest.mark.parametrize("kind", GRADS)
def test_another_kind_of_grad(place, kind):
    (param,) = params = new_params(place, shapes=[(8, 8)])
    pair = Pair("AdamW", params, lr=0.1).step().step()
    param.grad_dtype = None
    param.grad = GRADS[kind](param.grad)
    pair.step(new_grads=False).check()
    pair.step().check()


@pytest.mark.parametrize("first", [0, 12, 26])
def test_a_grad_may_touch_a_param_but_not_overlap_it(first):
    """The scan remembers the gap in which the first grad lies. The second is tried at every offset."""
    memory, starts = torch.ones(32), (6, 20)
    params = [memory[start : start + 4] for start in starts]
    params[0].grad, params[1].grad = memory[first : first + 4], torch.ones(4)
    optimizer = phi.optim.AdamW(params)
    for second in range(29):
        params[1].grad = torch.ones(4)
        optimizer.step()
        params[1].grad = memory[second : second + 4]
        if any(abs(second - start) < 4 for start in starts):
            with pytest.raises(phi.InvalidArgumentError, match="overlaps"):
                optimizer.step()
        else:
            with counting_stages() as stage:
                optimizer.step()
            assert not stage.called


def test_a_lazy_clone_keeps_its_values(place):
    params = new_params(place)
    pair = Pair("AdamW", params, lr=0.1).step().step()
    lazy, real = params[1].detach()._lazy_clone(), params[1].detach().clone()
    pair.step().check()
    assert torch.equal(lazy, real)


def test_more_dimensions_than_torch_keeps_inline(place):
    (param,) = params = new_params(place, shapes=[(2, 2, 2, 2, 2, 2)])
    pair = Pair("AdamW", params, lr=0.1).step().step()
    param.grad = param.grad.transpose(4, 5)
    pair.step(new_grads=False).check()


def test_a_frozen_param_that_thaws(place):
    params = new_params(place)
    pair = Pair("AdamW", params[:2], params[2:], lr=0.1)
    for thawed in ([0], [0], [0, 1], [0, 1, 4], [0], [1, 4]):
        give_grads(params)
        for index, param in enumerate(params):
            param.grad = param.grad if index in thawed else None
        pair.step(new_grads=False).check()


def test_flags_and_kernels_take_effect_at_once():
    optimizer = train(phi.optim.AdamW(new_params("cpu")), range(2))
    with phi.flags(disabled_kernels="*_avx*,*_baseline"), phi.trace() as trace:
        optimizer.step()
    assert [event.kernel.name for event in trace.events] == ["merged_adamw_reference"]


def test_the_profiler_and_late_hooks_see_a_step():
    optimizer, seen = train(phi.optim.AdamW(new_params("cpu")), range(2)), []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#AdamW.step" in [event.name for event in profile.events()]
    with register_optimizer_step_post_hook(lambda stepped, *_: seen.append(stepped)):
        optimizer.step()
    assert seen == [optimizer]
    assert optimizer.state[params_of(optimizer)[0]]["step"] == 4


def test_launches_that_are_kept_ready_follow_each_change(gpu):
    params = new_params(gpu, shapes=[(3,), (9,), (4,)])
    pair = Pair("AdamW", params[:1], params[1:], lr=0.1, eps=0.1, max_grad_norm=1.0)
    changes = {3: {"lr": 0.2}, 4: {"eps": 0.3}, 6: {"lr": 0.05}, 8: {"weight_decay": 0.5}}
    for step in range(10):
        for optimizer in (pair.ours, pair.theirs):
            optimizer.param_groups[step % 2].update(changes.get(step, {}))
        give_grads(params)
        params[1].grad = None if step == 6 else params[1].grad
        with phi.trace() if step == 8 else nullcontext():
            pair.step(new_grads=False).check()


@pytest.mark.parametrize(
    "change",
    [
        lambda groups: groups.pop(),
        lambda groups: groups[1]["params"].append(groups[0]["params"].pop()),
        lambda groups: groups[0].update(params=groups[0]["params"][1:]),
        lambda groups: groups[0].update(params=tuple(groups[0]["params"][:1])),
        lambda groups: groups.__setitem__(0, groups[0] | {"lr": 0.5}),
    ],
)
def test_groups_and_their_lists_may_change(change):
    params = new_params("cpu")
    pair = Pair("AdamW", params[:2], {"params": params[2:], "lr": 0.2}, lr=0.1).step().step()
    twins = pair.twins
    for optimizer in (pair.ours, pair.theirs):
        change(optimizer.param_groups)
    pair.step().step().check()
    for ours, theirs in twins:
        torch.testing.assert_close(ours.double(), theirs, rtol=1e-5, atol=1e-5)


def test_a_key_of_the_users_that_changes_in_each_step_keeps_the_replay():
    optimizer = phi.optim.AdamW(new_params("cpu"))
    for step in range(5):
        optimizer.param_groups[0]["count"] = 1000 + step
        with counting_stages() as stage:
            train(optimizer, [step])
        assert stage.called == (step == 0)


def test_groups_that_are_no_plain_dicts():
    class Halved(dict):
        def __getitem__(self, key):
            return super().__getitem__(key) / 2 if key == "lr" else super().__getitem__(key)

    for kind, rate in ((UserDict, 0.1), (Halved, 0.2)):
        pair = Pair("AdamW", new_params("cpu"), lr=0.1).step().step()
        pair.ours.param_groups[0] = kind(pair.ours.param_groups[0] | {"lr": rate, "eps": "1e-8"})
        pair.step().step().check()
