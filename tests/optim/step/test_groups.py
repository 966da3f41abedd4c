"""Groups that differ only in numbers share one call, and get the bits that each would get alone."""

import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import phi
from tests.optim_support import (
    UNLISTED,
    Pair,
    assert_same,
    everything_of,
    give_grads,
    new_params,
    params_of,
    train,
    twins_of,
)

# Each rule's floats, beside `lr` and `weight_decay`.
FLOATS = {
    "AdamW": ("betas", "eps"),
    "Adam": ("betas", "eps"),
    "RAdam": ("betas", "eps"),
    "SGD": ("momentum", "dampening"),
    "Adagrad": ("lr_decay", "eps"),
    "RMSprop": ("alpha", "eps", "momentum"),
    "Adadelta": ("rho", "eps"),
    "Adamax": ("betas", "eps"),
    "NAdam": ("betas", "eps", "momentum_decay"),
    "Lion": ("betas",),
    "Lamb": ("betas", "eps"),
    "Muon": ("momentum",),
    **dict.fromkeys(UNLISTED, ()),
}
SLOW = pytest.mark.slow
SHAPES = [(3, 2), (5, 7)]
LONG_SLEEP = 2_000_000_000  # cycles: about a second


def quick_for(*names, among):
    return [pytest.param(name, marks=[SLOW] * (name not in names)) for name in among]


def numbers(name, rng):
    drawn = {key: rng.uniform(0.5, 0.99) for key in FLOATS[name]}
    drawn |= {"lr": rng.uniform(0, 0.1), "weight_decay": rng.choice([0, rng.random()])}
    return drawn | ({"betas": (rng.random(), rng.random())} if "betas" in drawn else {})


class Split:
    """One optimizer with several groups, and an optimizer for a copy of each."""

    def __init__(self, name, device="cpu", dtype=torch.float32, count=3, **options):
        self.name, self.rng, kind = name, random.Random(0), getattr(phi.optim, name)
        groups = [{"params": new_params(device, dtype, SHAPES), **numbers(name, self.rng)} for _ in range(count)]
        self.alone = [kind([group | {"params": twins_of(group["params"])}], **options) for group in groups]
        self.whole = kind(groups, **options)

    def set(self, number, **options):
        for group in (self.whole.param_groups[number], self.alone[number].param_groups[0]):
            group.update(options)
        return self

    def redraw(self):
        for number in range(len(self.alone)):
            self.set(number, **numbers(self.name, self.rng))
        return self

    def step(self, absent=(), traced=True):
        """Compares, and returns the ops that the one optimizer called."""
        params, twins = params_of(self.whole), [param for each in self.alone for param in params_of(each)]
        give_grads(params, twins)
        for number in absent:
            params[number].grad = twins[number].grad = None
        with phi.trace() if traced else nullcontext() as trace:
            self.whole.step()
        expected = {}
        for at, optimizer in enumerate(self.alone):
            optimizer.step()
            expected |= {(at * len(SHAPES) + number, key): x for (number, key), x in everything_of(optimizer).items()}
        assert_same(self.whole, expected)
        return [event.op for event in trace.events] if traced else None


@pytest.mark.parametrize("name", quick_for("AdamW", "SGD", among=FLOATS))
def test_numbers_that_change_and_grads_that_go_missing(name):
    split, one_call = Split(name), [f"merged_{name.lower()}"]
    assert split.step(absent=[2, 3]) == one_call
    for absent in [(), (), (0, 1, 4), (5,)]:
        assert split.redraw().step(absent) == one_call
        split.redraw().step(absent, traced=False)
    assert split.step() == split.set(1, lr=0.0).step() == one_call
    assert split.step(absent=range(6)) == []


@pytest.mark.parametrize("name", quick_for("AdamW", among=["AdamW", "SGD", "Lamb"]))
def test_on_each_kernel(device, name):
    split = Split(name, device, count=2)
    assert split.step() == split.redraw().step(absent=[1]) == [f"merged_{name.lower()}"]


@SLOW
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["AdamW", "RAdam", "RMSprop", "NAdam"])
def test_other_dtypes(name, dtype):
    split = Split(name, dtype=dtype, master_weights=True)
    for _ in range(7):
        assert len(split.redraw().step()) == 1


@pytest.mark.parametrize(
    ("name", "dtype", "change", "back"),
    [
        ("AdamW", torch.float32, {"amsgrad": True}, {"amsgrad": False}),
        ("AdamW", torch.float32, {"maximize": True}, {"maximize": False}),
        ("AdamW", torch.float32, {"lr": torch.tensor(0.03)}, {"lr": 0.02}),
        pytest.param("AdamW", torch.bfloat16, {"master_weights": True}, {"master_weights": False}, marks=SLOW),
        pytest.param("NAdam", torch.float32, *({"decoupled_weight_decay": x} for x in (True, False)), marks=SLOW),
        pytest.param("Adam", torch.float32, *({"decoupled_weight_decay": x} for x in (True, False)), marks=SLOW),
        ("SGD", torch.float32, {"momentum": 0}, {"momentum": 0.7}),
        ("SGD", torch.float32, {"nesterov": True}, {"nesterov": False}),
        ("RMSprop", torch.float32, {"momentum": 0.0}, {"momentum": 0.7}),
    ],
    ids=str,
)
@pytest.mark.parametrize("number", quick_for(0, among=[0, 2]))
def test_a_switch_that_changes_in_one_group(name, dtype, change, back, number):
    split = Split(name, dtype=dtype)
    assert len(split.step()) == len(split.step()) == 1
    split.set(number, **change).step(traced=False)
    assert len(split.step()) == len(split.set(1, lr=0.07).step(absent=[2])) == 2
    split.set(number, **back).step(traced=False)
    split.redraw().step(absent=[0, 5])


def test_a_switch_that_changes_back_gives_one_call_again():
    split = Split("AdamW")
    assert [len(split.set(1, maximize=value).step()) for value in (False, True, False)] == [1, 2, 1]


def test_momentum_that_is_zero_in_all_groups_for_a_while():
    split = Split("SGD")
    for momentum in (0.9, 0, 0, 0.5, 0.0):
        for number in range(3):
            split.set(number, momentum=momentum * (number + 1) / 3)
        assert len(split.step()) == 1


def test_other_kinds_of_number():
    split, betas = Split("AdamW"), [0.5, 0.75]
    split.set(0, lr=1, weight_decay=0).set(1, lr=np.float32(0.25), eps=np.float64(0.5)).set(2, betas=betas)
    assert len(split.step()) == 1
    betas[0] = 0.25
    assert len(split.step()) == 1
    split.set(1, lr=-1e-3).step()  # a schedule that has run past 0
    split.set(1, lr=1e-3, weight_decay=-1e-17).step()


def test_groups_that_are_added_reordered_and_dropped():
    groups = [{"params": new_params("cpu", shapes=SHAPES), "lr": lr} for lr in (0.01, 0.02, 0.04)]
    pair = Pair("AdamW", *groups[:2]).step().step()
    pair.theirs.add_param_group(pair.copy_of(groups[2]))
    pair.ours.add_param_group(groups[2])
    changes = [len, list.reverse, lambda each: each[0]["params"].append(each[1]["params"].pop()), list.pop]
    for change in changes:
        change(pair.ours.param_groups)
        change(pair.theirs.param_groups)
        with phi.trace() as trace:
            pair.step().step().check()
        assert len(trace.events) == 2


def test_groups_of_two_dtypes_and_an_empty_one_under_one_norm():
    groups = [
        {"params": [*new_params("cpu", shapes=SHAPES), *new_params("cpu", torch.double, SHAPES)], "lr": lr}
        for lr in (0.01, 0.1)
    ]
    pair = Pair("AdamW", groups[0], {"params": [], "lr": 5.0}, groups[1], max_grad_norm=1.0).step()
    with phi.trace() as trace:
        pair.step().check()
    assert [event.op for event in trace.events].count("merged_adamw") == 2


@SLOW
def test_a_thousand_groups():
    rng, params = random.Random(0), new_params("cpu", shapes=[(3,)] * 1000)
    pair = Pair("AdamW", *({"params": [param], **numbers("AdamW", rng)} for param in params))
    with phi.trace() as trace:
        for _ in range(2):
            pair.step()
            for ours, theirs in zip(pair.ours.param_groups, pair.theirs.param_groups, strict=True):
                ours["lr"] = theirs["lr"] = rng.random() / 10
    assert [event.op for event in trace.events] == ["merged_adamw"] * 2
    torch.testing.assert_close(torch.cat(params), torch.cat(params_of(pair.theirs)).float())


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_users_kernel_gets_one_group_at_a_time(steps_before):
    params, seen = new_params("cpu", shapes=[(3,)] * 3), []
    groups = [{"params": params[:2], "lr": 0.5}, {"params": params[2:], "lr": 0.25, "betas": (0.5, 0.75), "eps": 0.125}]
    optimizer = train(phi.optim.AdamW(groups, weight_decay=0.0625), range(steps_before))

    def kernel(param, learning_rate, beta1, beta2, epsilon, coeff, **_):
        seen.append((len(param), learning_rate, beta1, beta2, epsilon, coeff))

    kernel = phi.register_kernel("merged_adamw", backend="CPU", dtypes="float32")(kernel)
    try:
        train(optimizer, [0])
        groups[1]["lr"] = 2.0
        train(optimizer, [1])
    finally:
        phi.unregister(kernel)
    assert seen == [
        x for lr in (0.25, 2.0) for x in [(2, 0.5, 0.9, 0.999, 1e-8, 0.0625), (1, lr, 0.5, 0.75, 0.125, 0.0625)]
    ]
    assert {type(number) for call in seen for number in call[1:]} == {float}
    with phi.trace() as trace:
        train(optimizer, [2])
    assert len(trace.events) == 1


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, _, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, function(*args, **kwargs))


@pytest.mark.parametrize("grouped", [False, True], ids=["one_group", "two_groups"])
@pytest.mark.parametrize("wraps_grad", [False, True], ids=["plain_grad", "wrapped_grad"])
@pytest.mark.parametrize("name", quick_for("AdamW", among=["AdamW", "SGD", "Lion"]))
def test_a_wrapper_subclass_beside_a_plain_param(name, wraps_grad, grouped):
    inner, plain = torch.ones(4), torch.ones(4)
    params = [Wrapper(inner).requires_grad_(), plain]
    groups = [{"params": [param]} for param in params] if grouped else params
    optimizer = getattr(phi.optim, name)(groups, lr=0.1, weight_decay=0)
    for _ in range(3):
        params[0].grad, plain.grad = Wrapper(torch.ones(4)) if wraps_grad else torch.ones(4), torch.ones(4)
        with phi.trace() as trace:
            optimizer.step()
        copies = [(each.argument, each.kind) for event in trace.events for each in event.transforms]
        assert any(argument.startswith("param") and kind == "write_back" for argument, kind in copies)
        assert any(argument.startswith("grad") for argument, _ in copies) == wraps_grad
        assert not any("[1]" in argument for argument, _ in copies)
    assert [*inner.tolist(), *plain.tolist()] == pytest.approx([0.7] * 8, rel=1e-6)


def on_the_gpu(name, count, **options):
    """Two optimizers with the same groups, which have taken a step."""
    rng = random.Random(0)
    groups = [{"params": new_params("cuda", shapes=SHAPES), **numbers(name, rng)} for _ in range(count)]
    copies = [group | {"params": twins_of(group["params"])} for group in groups]
    return [train(getattr(phi.optim, name)(each, **options), [0]) for each in (groups, copies)]


@pytest.mark.cuda
@pytest.mark.parametrize("name", FLOATS)
def test_a_captured_step_of_several_groups(name):
    graphed, eager = on_the_gpu(name, 3, capturable=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graphed.step()
    for _ in range(8):
        for param, twin in zip(params_of(graphed), params_of(eager), strict=True):
            twin.grad.copy_(param.grad.normal_())
        torch.full((64,), -1, pin_memory=True)  # it would overwrite a table that the graph does not own
        graph.replay()
        eager.step()
    assert_same(graphed, eager)
    assert graphed.state[params_of(graphed)[-1]]["step"] == 9


@pytest.mark.cuda
@pytest.mark.no_sanitizer("the sanitizer waits for the GPU")
@pytest.mark.parametrize("name", ["AdamW", "SGD", "Lamb"])
def test_changing_rates_never_make_the_host_wait(name):
    def take_steps(optimizer, steps, between=lambda: None):
        for step in steps:
            for number, group in enumerate(optimizer.param_groups):
                group["lr"] = (step + 1) * 0.9**number / 1000
            optimizer.step()
            between()

    hurried, patient = on_the_gpu(name, 62)
    take_steps(hurried, range(2))
    torch.cuda.synchronize()
    torch.cuda._sleep(LONG_SLEEP)
    take_steps(hurried, range(2, 22))  # each step's rates are sent while those before have not been read
    assert not torch.cuda.current_stream().query()
    take_steps(patient, range(22), torch.cuda.synchronize)
    assert_same(hurried, patient)
