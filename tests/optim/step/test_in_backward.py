"""`in_backward` gives the bits of `step()`, and never holds all grads."""

import copy
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import phi
from phi.optim.step.replay import Replay
from tests.optim_support import assert_same, everything_of
from tests.small_support import SMALL


class Model(nn.Module):
    """It uses one layer twice, has one that is frozen, and one that only some batches use."""

    def __init__(self, width=64):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(5))
        self.layers[3].requires_grad_(False)

    def forward(self, x, order=(0, 1, 0, 2, 3)):
        for at in order:
            x = self.layers[at](x).tanh()
        return x.float().square().mean()


def both(name="AdamW", device="cpu", dtype=torch.float32, **options):
    def optimizer_of(model):
        groups = [{"params": [x for x in model.parameters() if x.ndim == rank], "lr": 0.01 * rank} for rank in (1, 2)]
        return model, getattr(phi.optim, name)(groups, **options)

    model = Model().to(device, dtype)
    return optimizer_of(model), optimizer_of(copy.deepcopy(model)), torch.randn(4, 64).to(device, dtype)


def step_plainly(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9}),
        pytest.param("AdamW", {"dtype": torch.bfloat16, **SMALL}, marks=pytest.mark.slow),
        pytest.param("AdamW", {"dtype": torch.bfloat16, "stochastic_rounding": True}, marks=pytest.mark.slow),
        pytest.param("Lamb", {}, marks=pytest.mark.slow),
    ],
)
def test_the_bits_of_step_under_a_scheduler(place, name, options):
    (model, optimizer), (twin, plain), x = both(name, place, **options)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (optimizer, plain)]
    for order in ((0, 1, 0, 2, 3), (0, 1, 0, 2, 3), (4, 2, 3), (0, 1, 0, 2, 3)):
        with warnings.catch_warnings(action="error"), optimizer.in_backward():
            model(x, order).backward()
        assert all(param.grad is None for param in model.parameters())
        step_plainly(plain, twin(x, order))
        with warnings.catch_warnings(action="error"):
            schedules[0].step(), schedules[1].step()
        assert_same(optimizer, plain)
    optimizer.step()
    assert_same(optimizer, plain)


def test_grads_are_freed_on_the_way_and_buckets_are_replayed(monkeypatch):
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(64)))
    optimizer, first, moved, replays = phi.optim.SGD(model.parameters(), lr=1.0), model[0].weight, [], []
    first.register_hook(lambda _: moved.append(sum(bool(x) and x["step"] == 2 for x in optimizer.state.values())))
    take = Replay.take
    monkeypatch.setattr(Replay, "take", lambda *given: replays.append(take(*given)) or replays[-1])
    for _ in range(2):
        with optimizer.in_backward():
            model(torch.ones(16)).sum().backward()
    assert moved[0] == 0
    assert moved[1] > 0.9 * len(model), "most have stepped before the last grad comes"
    assert set(replays) == {True}


@pytest.mark.parametrize("offload", [False, True])
def test_grads_from_before_the_block_count(place, offload):
    param, unused = (nn.Parameter(torch.ones(3, device=place)) for _ in range(2))
    optimizer = phi.optim.AdamW([unused, param], lr=0.1, weight_decay=0, offload=offload)
    (3 * param + 2 * unused).sum().backward()
    with optimizer.in_backward():
        (-param).sum().backward()
    for each in (param, unused):
        state = optimizer.state[each]
        assert (each[0].item(), state["exp_avg"][0].item(), state["step"].item()) == pytest.approx((0.9, 0.2, 1))


def test_a_step_or_zero_grad_inside_the_block_changes_nothing():
    (model, optimizer), (twin, plain), x = both()
    model(x, [4]).backward(), twin(x, [4]).backward()
    with optimizer.in_backward():
        step_plainly(optimizer, checkpoint(model, x, use_reentrant=False))
    step_plainly(plain, twin(x))
    assert_same(optimizer, plain)


@pytest.mark.parametrize("tie", [lambda flat: (flat[0], flat[0]), tuple], ids=["one tensor", "one buffer"])
def test_params_in_one_storage_wait_for_each_other(tie):
    results = []
    for in_backward in (False, True):
        x, first, second = params = [nn.Parameter(each) for each in (torch.ones(4), *tie(torch.ones(2, 4)))]
        optimizer = phi.optim.SGD(params, lr=0.25)
        with optimizer.in_backward() if in_backward else nullcontext():
            (x * first * second).sum().backward()
        optimizer.step()
        results.append(everything_of(optimizer))
    assert_same(*results)
    assert x.tolist() == [0.75] * 4


def test_a_subclasss_step_gets_a_warning():
    class Clipping(phi.optim.SGD):
        def step(self):
            pytest.fail("called")

    with (
        pytest.warns(UserWarning, match="calls no subclass's step") as seen,
        Clipping(Model().parameters()).in_backward(),
    ):
        pass
    assert seen[0].filename == __file__


def test_a_second_gradient_raises():
    (model, optimizer), _, x = both()

    def twice():
        model(x).backward()
        model(x).backward()

    def reentrant():
        hidden = checkpoint(model.layers[0], x.requires_grad_(), use_reentrant=True)
        checkpoint(model.layers[0], hidden, use_reentrant=True).sum().backward()

    for backward in (twice, reentrant):
        optimizer.zero_grad()
        with pytest.raises(phi.UnsupportedError, match="got a second gradient"), optimizer.in_backward():
            backward()


def test_after_an_error_each_param_has_stepped_or_has_its_grad():
    (model, optimizer), (twin, plain), x = both()

    def fail():
        model(x, (0, 3, 1, 2)).backward()
        raise KeyError

    with pytest.raises(KeyError), optimizer.in_backward():
        fail()
    optimizer.step(), optimizer.zero_grad()
    step_plainly(plain, twin(x, (0, 3, 1, 2)))
    before = everything_of(optimizer)
    assert_same(before, plain)
    model(x).backward()
    assert_same(optimizer, before)


@pytest.mark.parametrize("option", ["max_grad_norm", "skip_nonfinite"])
def test_what_needs_the_norm_is_refused_on_entry(option):
    (_, optimizer), *_ = both(**{option: 1})
    with (
        pytest.raises(phi.UnsupportedError, match=f"in_backward cannot be used with {option}"),
        optimizer.in_backward(),
    ):
        pytest.fail("entered")


def test_blocks_nest_only_for_different_optimizers():
    (model, whole), (twin, plain), x = both()
    halves = [phi.optim.AdamW([group]) for group in whole.param_groups]
    with halves[0].in_backward(), halves[1].in_backward():
        with pytest.raises(phi.UnsupportedError, match="is open already"), halves[0].in_backward():
            pytest.fail("entered")
        model(x).backward()
    step_plainly(plain, twin(x))
    assert_same(model.state_dict(), twin.state_dict())


def test_hooks_run_once_around_the_block():
    (model, optimizer), _, x = both()
    seen = []
    optimizer.register_step_pre_hook(lambda *_: seen.append(len(optimizer.state)))
    optimizer.register_step_post_hook(lambda *_: seen.append(len(optimizer.state)))
    with pytest.warns(UserWarning, match="pre-hooks before any grad exists"), optimizer.in_backward():
        model(x).backward()
    assert seen == [0, 6]


@pytest.mark.cuda
def test_grads_that_come_on_another_stream():
    (model, optimizer), (twin, plain), x = both(device="cuda")
    side, here = torch.cuda.Stream(), torch.cuda.current_stream()
    for _ in range(3):
        side.wait_stream(here)
        with torch.cuda.stream(side):
            hidden = model.layers[4](x)
            hidden.register_hook(lambda _: torch.cuda._sleep(20_000_000))
        here.wait_stream(side)
        with optimizer.in_backward():
            model(hidden).backward()
        step_plainly(plain, twin(twin.layers[4](x)))
        assert_same(optimizer, plain)
