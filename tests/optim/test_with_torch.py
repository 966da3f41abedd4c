"""Schedulers, closures, hooks, `GradScaler` and `torch.compile`."""

import copy
import math

import pytest
import torch
from torch.optim import lr_scheduler

import phi
from tests.optim_support import NAMES, Pair, assert_same, everything_of, give_grads, new_params, params_of, twins_of
from tests.support import EMULATED

SCHEDULERS = {
    "warm_up": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 20),
    "one_cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=21),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, step_size_up=4),
}


@pytest.mark.slow_when_emulated
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("as_tensor", [False, True], ids=["float", "tensor"])
def test_schedulers(device, scheduler, as_tensor):
    pair = Pair("AdamW", new_params(device, shapes=[(5,)]), lr=0.1)
    if as_tensor:
        pair.ours.param_groups[0]["lr"] = torch.tensor(0.1, device=device)
    schedulers = [SCHEDULERS[scheduler](optimizer) for optimizer in (pair.ours, pair.theirs)]
    with phi.trace() as trace:
        for _ in range(20):
            pair.step().check()
            for each in schedulers:
                each.step()
    assert len({id(event.plan) for event in trace.events}) == 1
    assert not trace.events[0].transforms


def test_betas_as_tensors(device):
    pair = Pair("AdamW", new_params(device), lr=0.1, betas=(0.5, 0.75))
    betas = pair.ours.param_groups[0]["betas"] = torch.tensor(0.5, device=device), torch.tensor([0.75], device=device)
    pair.step()
    betas[0].fill_(0.25)
    pair.theirs.param_groups[0]["betas"] = 0.25, 0.75
    pair.step().check()


@pytest.mark.parametrize("name", NAMES)
def test_a_closure_and_hooks(name):
    (param,) = params = new_params("cpu", shapes=[(3,)])
    optimizer, seen = getattr(phi.optim, name)(params, lr=0.1), []
    phi.optim.Adam(params)  # torch wraps each class's step, which must not run the hooks twice
    optimizer.register_step_pre_hook(lambda *_: seen.append(param.sum().item()))
    optimizer.register_step_post_hook(lambda *_: seen.append(param.sum().item()))

    def closure():
        loss = param.sum()
        loss.backward()
        return loss

    with torch.no_grad():
        loss = optimizer.step(closure)
    assert seen == pytest.approx([loss.item(), loss.item() - 0.3], abs=0.01)


@pytest.mark.parametrize("in_the_kernel", [False, True])
def test_grad_scaler(device, in_the_kernel):
    params = new_params(device)
    pair = Pair("AdamW", params, lr=0.1, eps=0.1, max_grad_norm=1.0)
    if in_the_kernel:
        pair.ours._step_supports_amp_scaling = True
    scaler = torch.amp.GradScaler(device, init_scale=1024.0)
    for step in range(4):
        give_grads(params, params_of(pair.theirs))
        values = [param.grad for param in params]
        pair.ours.zero_grad()
        scaler.scale(sum((param * value).sum() for param, value in zip(params, values, strict=True))).backward()
        before = everything_of(pair.ours)
        if step == 2:
            params[1].grad[0, 0] = math.inf
        scaler.step(pair.ours)
        scaler.update()
        if step == 2:
            assert_same(pair.ours, before)
            continue
        torch.testing.assert_close(params[0].grad, values[0] * (1024 / (1 + (step > 2)) if in_the_kernel else 1))
        norm = torch.nn.utils.clip_grad_norm_(params_of(pair.theirs), 1.0)
        pair.theirs.step()
        pair.check()
        assert pair.ours.grad_norm.item() == pytest.approx(norm.item(), rel=1e-5)
    assert scaler.get_scale() == 512


@pytest.mark.skipif(EMULATED, reason="Dynamo does not run the kernels")
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("compiled", ["model", "step", "both_in_one"])
def test_under_torch_compile(place, compiled):
    torch._dynamo.reset()
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 1)).to(place)
    twin, inputs = copy.deepcopy(model), torch.randn(16, 8, device=place)
    ours, theirs = phi.optim.AdamW(model.parameters(), 0.01), torch.optim.AdamW(twin.parameters(), 0.01)
    compile_ = torch.compile(backend="inductor" if place == "cuda" else "aot_eager")

    def iteration(forward, optimizer, step):
        optimizer.zero_grad()
        forward(inputs).square().mean().backward()
        step()

    run = compile_(iteration) if compiled == "both_in_one" else iteration
    parts = (
        compile_(model) if compiled == "model" else model,
        ours,
        compile_(ours.step) if compiled == "step" else ours.step,
    )
    with phi.trace() as trace:
        for _ in range(4):
            run(*parts)
            iteration(twin, theirs, theirs.step)
    assert len(trace.events) == 4
    torch.testing.assert_close(twins_of(model.parameters()), twins_of(twin.parameters()), rtol=1e-4, atol=1e-5)
