"""SGD, Adagrad, RMSprop, Adadelta, Adamax and NAdam are held to torch's, and Lion and Lamb to their papers.

An optimizer that is not listed here is held to torch's of its name, or else to its own function in plain torch.
"""

import copy
import functools
import inspect
import io
import math
import pickle
import random

import pytest
import torch
from torch.optim import lr_scheduler

import phi
from tests.optim_support import (
    MODES,
    PHI_OPTIONS,
    UNLISTED,
    assert_same,
    everything_of,
    give_grads,
    new_params,
    params_of,
    rule_of,
    train,
    twins_of,
    widened,
)
from tests.properties.programs import in_torch
from tests.view_support import guards_are_intact, random_dims, random_view


def _taken_by(name, **options):
    return {key: value for key, value in options.items() if key in rule_of(name).options}


# With all of the optional state.
FULL = {
    "SGD": {"momentum": 0.9, "dampening": 0.25},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adadelta": {"rho": 0.8},
    "Adamax": {"betas": (0.8, 0.9)},
    "NAdam": {"momentum_decay": 0.1},
    "Lion": {"betas": (0.8, 0.9)},
    "Lamb": {"betas": (0.8, 0.9)},
}
FULL = {name: _taken_by(name, lr=0.02, weight_decay=0.1) | FULL.get(name, {}) for name in (*FULL, *UNLISTED)}
ALL, DROP_INS = list(FULL), list(FULL)[:6]
BOTH_WAYS = pytest.mark.parametrize("modules", [(phi, torch), (torch, phi)], ids=["to_torch", "from_torch"])
ONE = torch.nn.Parameter(torch.ones(1))


def real(tensor):
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class FromThePaper(torch.optim.Optimizer):
    def __init__(self, params, foreach=False, **options):
        super().__init__(params, {"maximize": False, **self.DEFAULTS, **options})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                state = self.state[param]
                state["step"] = state.get("step", torch.tensor(0.0)) + 1
                moments = [real(state.setdefault(key, torch.zeros_like(param))) for key in self.MOMENTS]
                grad = real(-param.grad if group["maximize"] else param.grad)
                real(param).sub_(group["lr"] * self.update(real(param), grad, *moments, state["step"].item(), group))


class PlainLion(FromThePaper):
    DEFAULTS, MOMENTS = {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.0}, ("exp_avg",)

    def update(self, param, grad, mean, step, group):
        beta1, beta2 = group["betas"]
        direction = (beta1 * mean + (1 - beta1) * grad).sign()
        mean.copy_(beta2 * mean + (1 - beta2) * grad)
        return direction + group["weight_decay"] * param


class PlainLamb(FromThePaper):
    DEFAULTS, MOMENTS = (
        {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.01},
        ("exp_avg", "exp_avg_sq"),
    )

    def update(self, param, grad, mean, square, step, group):
        beta1, beta2 = group["betas"]
        mean.copy_(beta1 * mean + (1 - beta1) * grad)
        square.copy_(beta2 * square + (1 - beta2) * grad**2)
        ratio = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + group["eps"])
        update = ratio + group["weight_decay"] * param
        return update * (param.norm() / update.norm() if param.norm() > 0 and update.norm() > 0 else 1)


class FromItsRule(torch.optim.Optimizer):
    def __init__(self, rule, params, foreach=False, **options):
        super().__init__(params, {name: each.default for name, each in rule.options.items()} | options)
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                self.update(param, self.state[param], group)

    def update(self, param, state, group):
        rule, state["step"] = self.rule, state.get("step", torch.tensor(0.0).double()) + 1
        for key, kind in rule.states.items():
            if key not in state and rule.needs(key, group):
                state[key] = param.new_empty(() if kind.per_tensor else param.shape)
                real(state[key]).fill_(group.get(kind.start, kind.start))
        tensors = state | {"param": param, "grad": -param.grad if group["maximize"] else param.grad}
        given = {key: real(x).flatten().clone() for key, x in tensors.items()}
        given |= {key: None if rule.may_be_none(key) and not group[key] else group[key] for key in rule.options}
        results = in_torch(rule.function, given["param"].shape)(**{key: given.get(key) for key in rule.parameters})
        for key in results.keys() & tensors:
            real(tensors[key]).copy_(results[key].view_as(real(tensors[key])))


class Pair:
    """phi's optimizer, and a plain one on float64 copies. Each group is a dict with `params`, or a list of them."""

    def __init__(self, name, *groups, **options):
        groups = [group if isinstance(group, dict) else {"params": group} for group in groups]
        plain = {"Lion": PlainLion, "Lamb": PlainLamb}.get(name) or getattr(torch.optim, name, None)
        plain = plain or functools.partial(FromItsRule, rule_of(name))
        its_options = {key: value for key, value in options.items() if key not in PHI_OPTIONS}
        self.theirs = plain([self.copy_of(group) for group in groups], **its_options, foreach=False)
        self.ours = getattr(phi.optim, name)(groups, **options)

    @staticmethod
    def copy_of(group):
        return {**group, "params": [torch.nn.Parameter(widened(param)) for param in group["params"]]}

    def set(self, **options):
        for group in (*self.ours.param_groups, *self.theirs.param_groups):
            group.update(options)
        return self

    def step(self, absent=(), tolerance=2e-5):
        """Steps both, and compares them."""
        twins = list(zip(params_of(self.ours), params_of(self.theirs), strict=True))
        give_grads(params_of(self.ours))
        for number, (ours, theirs) in enumerate(twins):
            ours.grad, theirs.grad = (None, None) if number in absent else (ours.grad, widened(ours.grad))
        if clips := self.ours.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(params_of(self.theirs), clips, foreach=False)
        self.ours.step()
        self.theirs.step()
        for ours, theirs in twins:
            state, expected = self.ours.state.get(ours, {}), self.theirs.state.get(theirs, {})
            assert state.keys() - {"master_param", "step"} == expected.keys() - {"step"}
            bound = 1e-10 if ours.dtype in (torch.double, torch.cdouble) and not clips else tolerance
            got = {"param": state.get("master_param", ours)} | {key: state[key] for key in expected}
            got, wanted = ({key: widened(x) for key, x in each.items()} for each in (got, {"param": theirs} | expected))
            torch.testing.assert_close(got, wanted, rtol=bound, atol=bound)
            assert "master_param" not in state or torch.equal(ours, state["master_param"].to(ours.dtype))
        return self


def resumed(optimizer, kind, **options):
    """Through a file, on copies of the params."""
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    new = kind([{"params": twins_of(group["params"])} for group in optimizer.param_groups], **options)
    new.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return new


def assert_close(first, second):
    """But for the count, which torch's SGD lacks."""
    first, second = (
        {key: x for key, x in everything_of(each).items() if key[1] != "step" or not isinstance(each, torch.optim.SGD)}
        for each in (first, second)
    )
    torch.testing.assert_close(first, second, rtol=2e-5, atol=2e-5, check_device=False)


@pytest.mark.parametrize("name", DROP_INS)
def test_arguments_and_defaults_are_torchs(name):
    ours, theirs = (getattr(module, name) for module in (phi.optim, torch.optim))
    listed, expected = (
        [(x.name, x.kind, x.default) for x in inspect.signature(each).parameters.values()] for each in (ours, theirs)
    )
    assert listed[: len(expected)] == expected
    assert {each[1] for each in listed[len(expected) :]} == {inspect.Parameter.KEYWORD_ONLY}
    assert {each[0] for each in listed} >= set(PHI_OPTIONS)
    assert ours([ONE]).defaults == theirs([ONE]).defaults
    assert ours([ONE]).state_dict()["param_groups"] == theirs([ONE]).state_dict()["param_groups"]
    assert isinstance(ours([ONE]), theirs)
    assert ours.__name__ == name


@pytest.mark.parametrize(("kind", "plain"), [(phi.optim.Lion, PlainLion), (phi.optim.Lamb, PlainLamb)])
def test_arguments_and_defaults_of_lion_and_lamb(kind, plain):
    listed = [(x.name, x.default) for x in inspect.signature(kind).parameters.values() if x.kind < x.KEYWORD_ONLY]
    assert listed[1:] == list(plain.DEFAULTS.items())
    assert kind([ONE]).defaults.items() >= plain.DEFAULTS.items()
    assert isinstance(kind([ONE]), torch.optim.Optimizer)


@pytest.mark.parametrize("name", ALL)
def test_each_kernel_follows_the_plain_form(device, name):
    pair = Pair(name, new_params(device), **FULL[name])
    with phi.trace() as trace:
        pair.step(absent=[0]).step().step(absent=[1])
    assert [(event.op, event.transforms) for event in trace.events] == [(f"merged_{name.lower()}", [])] * 3
    assert pair.ours.state[params_of(pair.ours)[0]]["step"] == 2


def random_options(rng, name):
    betas, eps = (rng.choice([0.0, 0.5, 0.9]), rng.choice([0.0, 0.9, 0.999])), rng.choice([1e-8, 1e-3])
    momentum, switch = rng.choice([0, 0.5, 0.9]), rng.random() < 0.5
    own = {
        "SGD": {"momentum": momentum} | ({"nesterov": True} if momentum and switch else {"dampening": betas[0]}),
        "Adagrad": {"lr_decay": momentum, "eps": eps},
        "RMSprop": {"alpha": rng.choice([0.9, 0.99]), "eps": eps, "momentum": momentum, "centered": switch},
        "Adadelta": {"rho": rng.choice([0.0, 0.9, 1.0]), "eps": eps},
        "Adamax": {"betas": betas, "eps": eps},
        "NAdam": {"betas": betas, "eps": eps, "momentum_decay": momentum / 10, "decoupled_weight_decay": switch},
        "Lion": {"betas": betas},
        "Lamb": {"betas": betas, "eps": eps},
    }.get(name, {})
    lr, weight_decay = rng.choice([0, 1e-3, 0.05]), rng.choice([0, 0.1])
    return _taken_by(name, lr=lr, weight_decay=weight_decay, maximize=rng.random() < 0.3) | own


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ALL)
def test_random_configurations(place, name, seed):
    rng, views = random.Random(f"{name}{seed}"), []
    dtypes = rng.sample([torch.float32, torch.float64, torch.cfloat, torch.cdouble, torch.bfloat16], 2)

    def param(dims, dtype):
        if rng.random() < 0.85:
            return torch.randn(dims, device=place, dtype=dtype)
        views.append(random_view(rng, dims, dtype, place, False))
        return views[-1][0]

    def group():
        params = [param(random_dims(rng, most=1500), rng.choice(dtypes)) for _ in range(rng.randint(1, 3))]
        return {"params": params, **random_options(rng, name)}

    options = {"initial_accumulator_value": rng.choice([0, 0.3])} if name == "Adagrad" else {}
    pair = Pair(name, group(), group(), master_weights=True, max_grad_norm=rng.choice([None, 3.0]), **options)
    for step in range(6):
        if step == 2 and name != "Adagrad":  # some versions of torch make no state for a later group
            pair.theirs.add_param_group(pair.copy_of(added := group()))
            pair.ours.add_param_group(added)
        pair.step([number for number in range(9) if rng.random() < 0.2], tolerance=2e-4)
    assert all(guards_are_intact(*each) for each in views)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.slow
def test_one_cycle_moves_the_rate_and_the_momentum(name):
    params = new_params("cpu", shapes=[(3,), (5, 7)])
    pair = Pair(name, params[:1], params[1:], **FULL[name])
    cycles = {"cycle_momentum": bool(_taken_by(name, momentum=0, betas=0)), "total_steps": 8}
    schedules = [lr_scheduler.OneCycleLR(each, [0.1, 0.03], **cycles) for each in (pair.ours, pair.theirs)]
    for _ in range(8):
        pair.step()
        for schedule in schedules:
            schedule.step()
    pair.step()  # with a rate from past the schedule's end


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_a_rate_that_is_a_tensor(name):
    pair = Pair(name, new_params("cpu"), **FULL[name] | {"lr": torch.tensor(0.03125)})
    for _ in range(3):
        pair.step().ours.param_groups[0]["lr"].mul_(0.5)  # which both have


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_grads_that_are_zero_or_not_finite(name, value):
    pair = Pair(name, params := new_params("cpu"), **FULL[name]).step()
    for param, twin in zip(params, params_of(pair.theirs), strict=True):
        param.grad.view(-1)[:1] = twin.grad.view(-1)[:1] = value
    pair.ours.step()
    pair.theirs.step()
    expected = widened(params_of(pair.theirs)[1])
    if name == "Lion" and math.isnan(value):  # torch's sign of NaN is 0
        expected[0, 0] = math.nan
    if name != "Lamb" or not value:
        torch.testing.assert_close(widened(params[1]), expected, rtol=2e-5, atol=2e-5, equal_nan=True)
    else:
        assert params[1].isnan().all()


def test_lions_decay_is_decoupled(device):
    param = torch.ones(4, device=device)
    param.grad = torch.full_like(param, -0.1)
    phi.optim.Lion([param], lr=0.1, weight_decay=0.5).step()
    assert param.tolist() == pytest.approx([1.05] * 4)


def test_lamb_trusts_fully_where_a_norm_is_zero(device):
    params = [torch.full((4,), value, device=device) for value in (0.0, 3.0, 3.0)]
    for param, grad in zip(params, (2.0, 0.0, 2.0), strict=True):
        param.grad = torch.full_like(param, grad)
    phi.optim.Lamb(params, lr=0.1, weight_decay=0).step()
    assert torch.cat(params).tolist() == pytest.approx([-0.1] * 4 + [3.0] * 4 + [2.7] * 4, rel=1e-5)


@pytest.mark.parametrize("name", DROP_INS)
@BOTH_WAYS
def test_loads_both_ways(name, modules):
    writer, reader = (getattr(module.optim, name) for module in modules)
    first = train(writer(new_params("cpu"), **FULL[name]), range(3))
    second = resumed(first, reader)
    assert first.state_dict()["param_groups"] == second.state_dict()["param_groups"]
    assert_close(first, second)
    assert_close(train(first, range(3, 6)), train(second, range(3, 6)))


@pytest.mark.parametrize("name", DROP_INS)
@BOTH_WAYS
def test_loads_before_the_first_step(name, modules):
    writer, reader = (getattr(module.optim, name) for module in modules)
    first = writer(new_params("cpu"), **FULL[name])
    second = resumed(first, reader)
    assert_close(train(first, range(2)), train(second, range(2)))


def test_torchs_sgd_has_no_count_and_has_started():
    param = torch.zeros(1)
    param.grad, theirs = torch.ones(1), torch.optim.SGD([param], lr=1.0, momentum=0.5, dampening=0.75)
    theirs.step()
    assert "step" not in theirs.state[param]
    ours = resumed(theirs, phi.optim.SGD)
    (twin,) = params_of(ours)
    twin.grad = torch.ones(1)
    ours.step()
    assert (ours.state[twin]["momentum_buffer"].item(), twin.item()) == (0.75, -1.75)


def test_an_sgd_whose_first_step_was_skipped_has_not_started_for_torch():
    param = torch.zeros(1)
    param.grad = torch.full((1,), math.nan)
    ours = phi.optim.SGD([param], lr=1.0, momentum=0.5, dampening=0.75, skip_nonfinite=True)
    ours.step()
    theirs = resumed(ours, torch.optim.SGD)
    (twin,) = params_of(theirs)
    twin.grad = torch.ones(1)
    theirs.step()
    assert twin.item() == -1


def test_an_old_sgds_buffer_of_none_has_not_started():
    pair = Pair("SGD", new_params("cpu"), **FULL["SGD"])
    for optimizer in (pair.ours, pair.theirs):
        optimizer.load_state_dict(
            optimizer.state_dict() | {"state": {at: {"momentum_buffer": None} for at in range(5)}}
        )
    pair.step().step()


def test_a_momentum_that_is_switched_on_and_off():
    pair = Pair("SGD", new_params("cpu"), lr=0.1, dampening=0.5).step().step()
    pair.set(momentum=0.9).step(absent=[1]).step().set(momentum=0).step().set(momentum=0.5).step()


@pytest.mark.parametrize("stored", [0, 0.9], ids=["after_loading", "before_saving"])
@BOTH_WAYS
def test_a_momentum_that_is_switched_on_beside_a_checkpoint(modules, stored):
    writer, reader = (module.optim.SGD for module in modules)
    first = train(writer(new_params("cpu"), lr=0.1, dampening=0.5), range(2))
    first.param_groups[0]["momentum"] = stored
    second = resumed(first, reader)
    first.param_groups[0]["momentum"] = second.param_groups[0]["momentum"] = 0.9
    assert_close(train(first, [2, 3]), train(second, [2, 3]))


def test_rmsprops_momentum_may_be_switched_on_later():
    """torch's needs to be given its buffer."""
    pair = Pair("RMSprop", new_params("cpu"), centered=True).step()
    for param, state in pair.theirs.state.items():
        state["momentum_buffer"] = torch.zeros_like(param)
    pair.set(momentum=0.9).step().step()


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str)
def test_nadams_product_is_one_float32_for_each_param(dtype):
    optimizer = train(phi.optim.NAdam(new_params("cpu", dtype), momentum_decay=0.5), range(3))
    expected = math.prod(0.9 * (1 - 0.5 * 0.96 ** (step * 0.5)) for step in (1, 2, 3))
    for state in resumed(optimizer, phi.optim.NAdam).state.values():
        assert (state["mu_product"].shape, state["mu_product"].dtype) == ((), torch.float32)
        assert state["mu_product"].item() == pytest.approx(expected, rel=1e-6)


def test_nadams_product_loads_from_a_number():
    theirs = train(torch.optim.NAdam(new_params("cpu"), **FULL["NAdam"]), range(2))
    checkpoint, ours = copy.deepcopy(theirs.state_dict()), phi.optim.NAdam(twins_of(params_of(theirs)))
    for state in checkpoint["state"].values():
        state.update(step=int(state["step"]), mu_product=state["mu_product"].item())
    ours.load_state_dict(checkpoint)
    assert_close(train(ours, [2]), train(theirs, [2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.cfloat], ids=str)
def test_adagrad_makes_its_state_at_once(dtype):
    params = [torch.ones(2, 3, dtype=dtype), torch.ones(4, dtype=dtype)]
    ours, theirs = (
        kind([{"params": params[:1]}, {"params": params[1:], "initial_accumulator_value": 2.0}], 0.1, 0, 0, 0.5)
        for kind in (phi.optim.Adagrad, torch.optim.Adagrad)
    )
    assert_same(ours, theirs)
    assert real(ours.state[params[1]]["sum"]).eq(0.5).all()
    ours.share_memory()
    assert all(state["sum"].is_shared() for state in ours.state.values())


def test_adagrads_first_sum_is_not_rounded_beside_a_master():
    param = torch.ones(3, dtype=torch.bfloat16)
    state = phi.optim.Adagrad([param], initial_accumulator_value=0.1, master_weights=True).state[param]
    assert torch.equal(state["sum"], torch.full((3,), 0.1))


def test_adagrad_starts_a_later_group_from_its_value():
    optimizer, param = phi.optim.Adagrad([ONE], lr=1.0, initial_accumulator_value=16.0), torch.ones(2)
    optimizer.add_param_group({"params": [param]})
    param.grad = torch.full((2,), 3.0)
    optimizer.step()
    assert (optimizer.state[param]["sum"].tolist(), param.tolist()) == ([25, 25], pytest.approx([0.4, 0.4]))


@pytest.mark.slow
def test_a_master_may_start_after_adagrad_is_made():
    """As when weights are loaded into the model afterwards."""
    pair = Pair("Adagrad", params := new_params("cpu", torch.bfloat16), master_weights=True, **FULL["Adagrad"])
    for param, twin in zip(params, params_of(pair.theirs), strict=True):
        twin.data.copy_(param.data.normal_())
    pair.step().step()


SLOW_MODES = [pytest.param(mode, marks=pytest.mark.slow) for mode in ("master", "stochastic", "clipped")]


@pytest.mark.parametrize("mode", ["plain", *SLOW_MODES])
@pytest.mark.parametrize("name", ALL)
def test_a_resumed_run_and_a_copy_equal_an_unbroken_one(name, mode):
    (dtype, options), kind = MODES[mode], getattr(phi.optim, name)
    unbroken = train(kind(new_params("cpu", dtype), **FULL[name], **options), range(2))
    loaded = resumed(unbroken, kind, **options if mode == "clipped" else {})
    copies, before = [loaded, copy.deepcopy(unbroken), pickle.loads(pickle.dumps(unbroken))], everything_of(unbroken)
    train(unbroken, range(2, 5))
    for each in copies:
        assert type(each) is kind
        assert_same(each, before)
        assert_same(train(each, range(2, 5)), unbroken)


@pytest.mark.parametrize("name", ALL)
def test_another_optimizers_checkpoint_changes_nothing(name):
    optimizer = train(getattr(phi.optim, name)(new_params("cpu"), **FULL[name]), [0])
    other = torch.optim.Adagrad if name != "Adagrad" else torch.optim.Adadelta
    before, groups = everything_of(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=f"does not fit this {name}"):
        optimizer.load_state_dict(train(other(new_params("cpu")), [0]).state_dict())
    assert_same(optimizer, before)
    assert optimizer.state_dict()["param_groups"] == groups


REFUSED = [{"lr": -1.0}, {"lr": "0.1"}, {"lr": torch.ones(2)}, {"weight_decay": -1.0}, {"amsgrad": True}]
REFUSED += [{"params": each} for each in ([], ONE, [1.0], [ONE * 2], [{"params": {ONE}}], [{"params": [ONE]}] * 2)]
BAD_BETAS = [{"betas": (1.0, 0.9)}, {"betas": (0.9, -0.1)}, {"betas": (0.9, math.nan)}]
ALSO_REFUSED = {
    "SGD": [{"momentum": -1.0}, {"nesterov": True}, {"nesterov": True, "momentum": 0.9, "dampening": 0.1}],
    "Adagrad": [{"lr_decay": -1.0}, {"initial_accumulator_value": -1.0}, {"eps": -1.0}],
    "RMSprop": [{"alpha": -1.0}, {"momentum": -1.0}, {"eps": -1.0}, {"lr": math.nan}],
    "Adadelta": [{"rho": 1.5}, {"rho": -0.5}, {"eps": -1.0}],
    "Adamax": [*BAD_BETAS, {"betas": (0.9,)}, {"eps": -1.0}],
    "NAdam": [*BAD_BETAS, {"momentum_decay": -1.0}, {"eps": -1.0}],
}


@pytest.mark.parametrize("name", DROP_INS)
def test_the_same_exception_as_torchs(name):
    both = [{"fused": True, "foreach": True}] * (name in ("SGD", "Adagrad"))
    for arguments in REFUSED + ALSO_REFUSED[name] + both:
        with pytest.raises((ValueError, TypeError, RuntimeError, IndexError)) as theirs:
            getattr(torch.optim, name)(**{"params": [ONE], **arguments})
        with pytest.raises(theirs.type):
            getattr(phi.optim, name)(**{"params": [ONE], **arguments})


@pytest.mark.parametrize("name", ["Lion", "Lamb"])
def test_lion_and_lamb_refuse_what_adamw_does(name):
    for arguments in [*REFUSED, *BAD_BETAS, {"lr": math.nan}, *[{"eps": -1.0}] * (name == "Lamb")]:
        is_unknown = arguments.keys() == {"amsgrad"}
        with pytest.raises(TypeError if is_unknown else (ValueError, TypeError)):
            getattr(phi.optim, name)(**{"params": [ONE], **arguments})


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("name", ALL)
def test_a_sparse_grad_in_the_last_group_moves_nothing(name, steps_before):
    """SGD and Adagrad refuse it for their weight decay."""
    params = new_params("cpu")
    pair = Pair(name, params[:4], params[4:], **FULL[name])
    for _ in range(steps_before):
        pair.step()
    give_grads(params, params_of(pair.theirs))
    before = everything_of(pair.ours)
    for optimizer in (pair.ours, pair.theirs) if name in DROP_INS else (pair.ours,):
        params_of(optimizer)[4].grad = params_of(optimizer)[4].grad.to_sparse()
        with pytest.raises(RuntimeError, match=r"(?i)sparse"):
            optimizer.step()
    assert_same(pair.ours, before)


@pytest.mark.parametrize("name", ALL)
def test_a_bad_number_in_the_last_group_moves_nothing(name):
    params = new_params("cpu")
    optimizer = train(getattr(phi.optim, name)([{"params": params[:4]}, {"params": params[4:]}], **FULL[name]), [0, 1])
    before, group = everything_of(optimizer), optimizer.param_groups[1]
    for key, value in [
        ("lr", math.nan),
        ("lr", "0.1"),
        ("lr", None),
        ("lr", torch.ones(2)),
        ("weight_decay", math.inf),
    ]:
        if key not in FULL[name]:
            continue
        group[key] = value
        with pytest.raises(phi.PhiError, match=key):
            optimizer.step()
        assert_same(optimizer, before)
        group[key] = FULL[name][key]
    assert train(optimizer, [2]).state[params[4]]["step"] == 3


@pytest.mark.parametrize("name", ALL)
def test_differentiable_is_refused(name):
    with pytest.raises(phi.UnsupportedError, match="differentiable=True is not supported"):
        getattr(phi.optim, name)([ONE], differentiable=True)
