"""The optimizers follow torch's plain ones in float64."""

import inspect
import random

import pytest
import torch

import phi
from tests.optim_support import NAMES, Pair, give_grads, new_params, params_of, widened
from tests.support import EMULATED, FLOATS, GPU_DEVICE, threads
from tests.view_support import GUARD, random_dims, random_view


@pytest.mark.parametrize("name", NAMES)
def test_arguments_and_defaults_are_torchs(name):
    ours, theirs = (getattr(module, name) for module in (phi.optim, torch.optim))
    listed = [(x.name, x.kind, x.default) for x in inspect.signature(ours).parameters.values()]
    expected = [(x.name, x.kind, x.default) for x in inspect.signature(theirs).parameters.values()]
    assert listed[: len(expected)] == expected
    params = new_params("cpu")
    assert ours(params).defaults == theirs(params).defaults
    assert isinstance(ours(params), theirs)


@pytest.mark.parametrize("name", NAMES)
def test_defaults(device, name):
    pair = Pair(name, new_params(device), lr=0.01)
    with phi.trace() as trace:
        for _ in range(8):
            pair.step().check()
    assert [(event.op, event.transforms) for event in trace.events] == [(f"merged_{name.lower()}", [])] * 8


def random_options(rng, name):
    options = {
        "lr": rng.choice([0, 1e-3, 0.05]),
        "betas": (rng.choice([0.0, 0.5, 0.9]), rng.choice([0.0, 0.9, 0.999])),
        "eps": rng.choice([1e-8, 1e-3]),
        "weight_decay": rng.choice([0, 0.1]),
        "maximize": rng.random() < 0.3,
    }
    if name != "RAdam":
        options["amsgrad"] = rng.random() < 0.3
    if name != "AdamW":
        options["decoupled_weight_decay"] = rng.random() < 0.5
    return options


@pytest.mark.slow
@pytest.mark.parametrize("backend", [pytest.param("gpu", marks=pytest.mark.gpu), "cpu"])
@pytest.mark.parametrize("seed", range(12))
def test_random_configurations(backend, seed):
    rng, device = random.Random(seed), GPU_DEVICE if backend == "gpu" else "cpu"
    name, dtypes = NAMES[seed % 3], rng.sample([torch.float32, torch.float64, torch.cfloat, torch.bfloat16], 2)

    def view(dims, dtype):
        plain = rng.random() < 0.85
        return (
            torch.randn(dims, device=device, dtype=dtype) if plain else random_view(rng, dims, dtype, device, False)[0]
        )

    def group():
        params = [
            view(random_dims(rng, most=1500), rng.choice(dtypes)).requires_grad_() for _ in range(rng.randint(1, 4))
        ]
        return {"params": params, **random_options(rng, name)}

    pair = Pair(name, group(), group(), master_weights=True, max_grad_norm=rng.choice([None, 3.0]))
    for step in range(8):
        if step == 3:
            pair.theirs.add_param_group(pair.copy_of(added := group()))
            pair.ours.add_param_group(added)
        give_grads(params_of(pair.ours))
        for param in params_of(pair.ours):
            param.grad = None if rng.random() < 0.2 else param.grad
        pair.step(new_grads=False).check(tolerance=2e-4)


def test_every_dtype_and_layout_in_one_group(device):
    storage = torch.full((3000,), float(GUARD), device=device)
    params = [
        *(param for dtype in FLOATS for param in new_params(device, dtype, [(40, 30)])),
        torch.randn(5, 3, dtype=torch.cfloat, device=device),
        torch.randn(4, 3, 5, 5, device=device).contiguous(memory_format=torch.channels_last),
        storage[:60].view(6, 10)[:, ::2].normal_(),
        storage[101:1201].normal_(),
        storage[1303:2403].normal_(),
    ]
    guards, strides = storage == GUARD, [param.stride() for param in params]
    pair = Pair("AdamW", params, lr=0.01, master_weights=True)
    with phi.flags(forbid_copies=True):
        for _ in range(3):
            for param in params:
                param.grad = torch.randn(param.shape, dtype=param.dtype, device=device)  # row-major
            pair.step(new_grads=False).check()
    assert [param.stride() for param in params] == strides
    assert torch.equal(storage == GUARD, guards)


def test_a_channels_last_param_with_row_major_moments(device):
    (param,) = params = new_params(device, shapes=[(4, 3, 5, 5)])
    pair = Pair("AdamW", params, lr=0.01).step()
    param.data = param.data.contiguous(memory_format=torch.channels_last)
    pair.step().step().check()
    assert pair.ours.state[param]["exp_avg"].is_contiguous()


def test_aligned_then_misaligned(device):
    (param,) = params = new_params(device, shapes=[(2048,)])
    pair = Pair("AdamW", params, lr=0.01).step()
    for offset in (1, 3):
        storage = torch.full((2056,), float(GUARD), device=device)
        param.data = storage[offset : offset + 2048].copy_(param.data)
        pair.step().check()
        assert (storage == GUARD).sum() == 8


@pytest.mark.parametrize("beta2", [0.999, 0.9999])
def test_radam_rectifies_from_step_6(device, beta2):
    (param,) = params = [torch.zeros(4, device=device, requires_grad=True)]
    pair, moves = Pair("RAdam", params, lr=1.0, betas=(0.9, beta2)), []
    for _ in range(10):
        param.grad, before = torch.ones_like(param), param[0].item()
        pair.step(new_grads=False).check()
        moves.append(before - param[0].item())
    assert [move > 0.99 for move in moves] == [True] * 5 + [False] * 5


def test_each_param_counts_its_own_steps(device):
    params = new_params(device, shapes=[(5,), (1100,), (7,), (3,)])
    pair = Pair("AdamW", params, lr=0.01, max_grad_norm=1.0)
    for absent in [(3,), (1, 3), (0, 2, 3), (0, 1, 2, 3), (1, 3)]:
        give_grads(params)
        for index in absent:
            params[index].grad = None
        versions = [param._version for param in params]
        pair.step(new_grads=False).check()
        assert tuple(index for index, param in enumerate(params) if param._version == versions[index]) == absent
        assert pair.ours.grad_norm.item() == pytest.approx(pair.norm.item(), rel=1e-6)
    assert [pair.ours.state[param]["step"].item() for param in params[:3]] == [3, 2, 3]
    assert params[3] not in pair.ours.state


@pytest.mark.parametrize("flags", [{}, {"use_stride_kernel": False}, {"check_nan_inf": True}], ids=str)
def test_missing_grads_beside_views(device, flags):
    params = [torch.randn(6, 10, device=device)[:, ::2].requires_grad_() for _ in range(3)]
    pair = Pair("AdamW", params, lr=0.01, max_grad_norm=1.0)
    with phi.flags(flags):
        for absent in (None, 0, 2):
            for index, param in enumerate(params):
                param.grad = None if index == absent else torch.randn(6, 10, device=device)[:, ::2]
            pair.step(new_grads=False).check()


def test_another_missing_grad_needs_no_new_plan():
    params = new_params("cpu")
    pair = Pair("AdamW", params)
    with phi.trace() as trace:
        pair.step()
        for param in params:
            give_grads(params)
            param.grad = None
            pair.step(new_grads=False)
    assert len({id(event.plan) for event in trace.events}) == 1


def test_odd_grads(device):
    params = [*new_params(device, shapes=[(4, 5)] * 3), *new_params(device, torch.cfloat, [(6,)])]
    pair, shared = Pair("AdamW", params, lr=0.01, max_grad_norm=1.0), torch.randn(4, 5, device=device)
    expanded = torch.randn(1, device=device).expand(4, 5)
    for param, grad in zip(params, [shared, shared, expanded, torch.randn_like(params[3]).conj()], strict=True):
        param.grad = grad
    pair.step(new_grads=False).check()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_param_that_is_listed_twice_steps_twice(device):
    (param,) = new_params(device, torch.double, [(5,)])
    twin = widened(param).requires_grad_()
    give_grads([param], [twin])
    phi.optim.AdamW([param, param], lr=0.1).step()
    torch.optim.AdamW([twin, twin], lr=0.1, foreach=False).step()
    torch.testing.assert_close(widened(param), twin.detach())


@pytest.mark.skipif(EMULATED, reason="CPU kernels")
def test_threads_give_the_same_bits(isa):
    results = []
    for count in (1, 3):
        torch.manual_seed(0)
        params = new_params("cpu", shapes=[(300_001,), (5,), (0,), (70_000,), *[(129,)] * 20])
        with threads(count):
            pair = Pair("AdamW", params, lr=0.01, max_grad_norm=1.0).step().step()
        pair.check()
        results.append(torch.cat([*params, pair.ours.grad_norm[None]]))
    assert torch.equal(*results)
