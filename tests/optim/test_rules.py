"""A user's own optimizer, from one function."""

import copy
import math
import pickle
import re
from typing import Annotated, Literal

import numpy as np
import pytest
import torch
from pydantic import Field

import phi
from phi import functor as fn
from phi.registry.define.table import registered
from tests.optim_support import MODES, assert_same, everything_of, give_grads, new_params, train, twins_of, widened


@phi.optimizer
def MyLion(param, grad, exp_avg: phi.FirstMoment, *, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0):
    beta1, beta2 = betas
    direction = fn.sign(beta1 * exp_avg + (1 - beta1) * grad)
    return {"param": param * (1 - lr * weight_decay) - lr * direction, "exp_avg": beta2 * exp_avg + (1 - beta2) * grad}


@phi.optimizer
def Layerwise(
    param,
    grad,
    spread: phi.State(per_tensor=True, start="floor"),
    velocity: Annotated[fn.Value, phi.State(when="momentum")],
    step,
    *,
    lr=0.1,
    floor=0.5,
    momentum: phi.NoneIfZero = 0.0,
    kind: Literal["range", "deviation"] = "range",
):
    """Every reduction, one of them after another, and each kind of state."""
    centred = grad - fn.mean(grad)
    size = fn.amax(grad) - fn.amin(grad) if kind == "range" else fn.sqrt(fn.sum(centred * centred))
    spread = 0.5 * spread + size * floor**step
    update = centred / spread if momentum is None else momentum * velocity + centred / spread
    return {"param": param - lr * update, "spread": spread, "velocity": update}


def layerwise(param, grad, state, lr=0.1, floor=0.5, momentum=0.0, kind="range"):
    if grad.numel():
        state["step"] = state.get("step", 0) + 1
        centred = grad - grad.mean()
        size = grad.max() - grad.min() if kind == "range" else centred.norm()
        state["spread"] = 0.5 * state.get("spread", floor) + size * floor ** state["step"]
        state["velocity"] = momentum * state.get("velocity", 0) + centred / state["spread"]
        param -= lr * state["velocity"]


@pytest.fixture(autouse=True)
def no_op_is_left():
    before = set(registered())
    yield
    for op in set(registered()) - before:
        phi.unregister(op)


def test_it_is_an_optimizer_with_a_list_op(device):
    param = torch.ones(3, device=device)
    param.grad, optimizer = torch.full_like(param, -0.1), MyLion([param], 0.1, weight_decay=0.5)
    with phi.trace() as trace:
        optimizer.step()
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert [(event.op, event.transforms) for event in trace.events] == [("merged_mylion", [])]
    assert param.tolist() == pytest.approx([1.05] * 3)
    assert optimizer.state[param].keys() == {"step", "exp_avg"}
    result = phi.run("merged_mylion", [param], [param.grad], [param.grad], [torch.zeros((), device=device)])
    assert result.param_out[0].tolist() == pytest.approx([1.05 + 1e-4] * 3), "with the rule's defaults"


@pytest.mark.parametrize("options", [{}, {"kind": "deviation", "momentum": 0.5}], ids=["plain", "more"])
def test_reductions_and_each_kind_of_state(device, options):
    params = [*new_params(device, shapes=[(3,), (70, 71), (0, 4)]), torch.randn(6, 10, device=device)[:, ::2]]
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.3, "floor": 0.9}]
    optimizer, twins = Layerwise(groups, **options), [(widened(param), {}) for param in params]
    for absent in (None, 1, 3):
        give_grads(params)
        for index, (param, (twin, state)) in enumerate(zip(params, twins, strict=True)):
            if index == absent:
                param.grad = None
            else:
                layerwise(
                    twin, widened(param.grad), state, **options, **({"lr": 0.3, "floor": 0.9} if index > 1 else {})
                )
        with phi.trace() as trace:
            optimizer.step()
        assert [event.transforms for event in trace.events] == [[]]
    torch.testing.assert_close(list(map(widened, params)), [twin for twin, _ in twins], rtol=1e-5, atol=1e-5)
    state = optimizer.state[params[1]]
    assert state["spread"].item() == pytest.approx(twins[1][1]["spread"].item(), rel=1e-5)
    assert ("velocity" in state) == bool(options)


@pytest.mark.parametrize("at", [0, 4999])
def test_a_maximum_keeps_a_nan(device, at):
    @phi.optimizer
    def Peak(param, grad):
        return param - fn.amax(grad)

    params = new_params(device, shapes=[(5000,), (7,)])
    give_grads(params)
    params[0].grad[at], params[1].grad = math.nan, torch.full_like(params[1], -2)
    expected = params[1] + 2
    Peak(params).step()
    assert params[0].isnan().all()
    assert torch.equal(params[1], expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [MyLion, Layerwise])
def test_every_option_of_adamw_resumes_and_pickles(kind, mode):
    dtype, options = MODES[mode]
    unbroken = train(kind(params := new_params("cpu", dtype), lr=0.01, **options), range(2))
    resumed = kind(twins_of(params), **options)
    resumed.load_state_dict(copy.deepcopy(unbroken.state_dict()))
    unpickled = pickle.loads(pickle.dumps(unbroken))
    for optimizer in (unbroken, resumed, unpickled):
        train(optimizer, range(2, 4))
    assert_same(resumed, unbroken)
    assert_same(unpickled, unbroken)


def test_clipping_skipping_and_maximize(device):
    @phi.optimizer
    def Plain(param, grad, *, lr):
        return {"param": param - lr * grad}

    param = torch.zeros(2, device=device)
    optimizer = Plain([param], 2.0, max_grad_norm=1.0, skip_nonfinite=True, maximize=True)
    for param.grad in torch.tensor([[3.0, 4.0], [math.inf, 0]], device=device):
        optimizer.step()
    assert (param.tolist(), optimizer.state[param]["step"]) == (pytest.approx([1.2, 1.6]), 1)


def test_small_updates_add_up_with_either_remedy(device):
    for options in ({"master_weights": True}, {"stochastic_rounding": True}):
        param = torch.ones(1024, dtype=torch.bfloat16, device=device)
        param.grad, optimizer = torch.ones_like(param), MyLion([param], lr=2**-10, **options)
        for _ in range(8):
            optimizer.step()
        assert param.float().mean().item() == pytest.approx(1 - 2**-7, abs=6e-4)


def test_options_may_be_tensors_and_change_in_place(device):
    params = new_params(device)
    rate, betas = torch.tensor(0.25, device=device), [0.5, 0.75]
    ours, plain = MyLion(params, rate, betas), MyLion(twins_of(params), 0.25, (0.5, 0.75))
    for step in range(4):
        rate.fill_(2.0**-step), betas.__setitem__(1, step / 8)
        plain.param_groups[0] |= {"lr": 2.0**-step, "betas": (0.5, step / 8)}
        assert_same(train(ours, [step]), train(plain, [step]))


@pytest.mark.parametrize(("base", "step"), [(0.0, 2), (-0.5, 2), (-0.5, 3), (1.0, 4), (0.9, 7)])
def test_a_power_of_the_step(base, step):
    @phi.optimizer
    def Power(param, grad, step, *, base=0.5):
        return base**step

    param = torch.zeros(1, dtype=torch.double)
    train(Power([param], base), range(step))
    assert param.item() == pytest.approx(base**step, rel=1e-14)


def test_loaded_state_without_a_count_has_been_started():
    optimizer = train(Layerwise(new_params("cpu", shapes=[(3,)])), range(3))
    checkpoint = copy.deepcopy(optimizer.state_dict())
    del checkpoint["state"][0]["step"]
    optimizer.load_state_dict(checkpoint)
    assert everything_of(optimizer)[0, "step"] == 1


def test_an_optimizer_keeps_its_rule_when_the_name_is_taken():
    def define(sign):
        @phi.optimizer
        def Twice(param, grad):
            return param + sign * grad

        return Twice

    param = torch.zeros(1)
    param.grad, first = torch.ones(1), define(1)([param])
    first.step()
    second = define(-10)([param])
    for optimizer in (first, second):
        optimizer.step()
    assert param.item() == -8


def test_a_function_of_whole_matrices(device):
    def rolled(stack, *, shift: int = 1):
        return stack.roll(shift, 1)

    @phi.optimizer(on_matrices=rolled)
    def Roll(param, grad, matrix, *, lr=1.0):
        return param + lr * matrix(grad) * matrix.columns

    params = [torch.zeros(shape, device=device) for shape in [(3, 2), (2, 3, 2), (3, 2), (3, 1, 2, 2)]]
    for param in params:
        param.grad = torch.randint_like(param, 9)
    Roll(params, shift=2).step()
    for param, dim, columns in zip(params, (0, 1, 0, 0), (2, 2, 2, 4), strict=True):
        assert torch.equal(param, param.grad.roll(2, dim) * columns)


def unknown_name(param, grad, exp_avg):
    return {
        "param": param,
        "exp_avgs": grad,
    }


def branches(param, grad, *, careful=False, weight_decay=0.0):
    if careful and weight_decay > 0:
        return param
    return grad


def branches_beside_a_required_option(param, grad, *, k: int):
    return param if grad > k else grad


def too_many_numbers(param, grad, total: Annotated[fn.Value, phi.State(per_tensor=True)]):
    return {"total": total + grad}


@pytest.mark.parametrize(
    ("rule", "line", "message"),
    [
        (unknown_name, 3, "returns an unknown name 'exp_avgs'; did you mean 'exp_avg'"),
        (branches, 1, "cannot be traced: .*`if`"),
        (branches_beside_a_required_option, 1, "cannot be traced"),
        (too_many_numbers, 1, "returns a total for each element"),
    ],
)
def test_a_fault_is_named_with_its_line_when_the_rule_is_defined(rule, line, message):
    before, place = registered(), f"{re.escape(__file__)}:{rule.__code__.co_firstlineno + line}"
    with pytest.raises(phi.InvalidArgumentError, match=f"optimizer {rule.__name__}: {place} `.*` {message}"):
        phi.optimizer(rule)
    assert registered() == before


def never(param, grad, peak: Annotated[fn.Value, phi.State(when="lr")], *, lr=0.1): ...


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (lambda p, g: p, {}, "it takes param, grad and its state"),
        (lambda param, grad, lr=0.1: param, {}, "lr is state, and so has no default"),
        (lambda param, grad, *, max_grad_norm=1.0: param, {}, "its own use for the name 'max_grad_norm'"),
        (lambda param, grad, *, rate=1.0: param, {"like": torch.optim.SGD}, "SGD has no argument rate"),
        (lambda param, grad: param - fn.sum(grad), {"sparse": True}, "cannot take sparse grads"),
        (lambda param, grad: (param, grad), {}, "returns a tuple for param"),
        (lambda param, grad, matrix: param, {}, "go together"),
        (lambda param, grad, *, maximize=False: param, {}, "its own use for the name 'maximize'"),
        (lambda param, grad, *, table={}: param, {}, "table is a dict, which can change"),
        (lambda param, grad: param - 1, {"sparse": True}, "does not always read grad"),
        (lambda param, grad: param, {"like": phi.optim.AdamW}, "give torch's"),
        (never, {}, "peak exists when an unknown switch"),
    ],
)
def test_bad_rules(rule, options, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        phi.optimizer(op="merged_bad", **options)(rule)


def test_state_that_is_never_returned_gets_a_warning():
    with pytest.warns(UserWarning, match="never returns a new mean"):
        phi.optimizer(op="merged_forgetful")(lambda param, grad, mean: param - (mean + grad))
    with pytest.warns(UserWarning, match="never returns a new param"):
        phi.optimizer(op="merged_standing")(lambda param, grad, mean: {"mean": mean + grad})


def test_a_rule_like_one_of_torchs_has_its_own_defaults_and_ignores_no_argument():
    @phi.optimizer(like=torch.optim.SGD)
    def Simple(param, grad, *, lr=0.5, weight_decay):
        return param - lr * (grad + weight_decay * param)

    params = [torch.ones(1), torch.ones(1)]
    with pytest.raises(ValueError, match=r"momentum=0\.9 would have no effect"):
        Simple(params, momentum=0.9)
    for param in params:
        param.grad = torch.ones(1)
    with phi.trace() as trace:
        Simple([{"params": params[:1]}, {"params": params[1:], "weight_decay": 0.5}]).step()
    assert (torch.cat(params).tolist(), len(trace.events)) == ([0.5, 0.25], 1)


def test_options_keep_their_order_and_their_types():
    @phi.optimizer
    def Picky(param, grad, *, lr=0.1, k: Annotated[int, Field(ge=1)], trusts=False, size=None):
        return param - lr * grad**k * (size * 2 if trusts else 1)

    param = torch.zeros(1)
    for options, message in [({"k": 0}, "k is 0"), ({"k": 1, "trusts": 0.01}, "expected True or False")]:
        with pytest.raises(ValueError, match=message):
            Picky([param], **options)
    param.grad = torch.full((1,), 3.0)
    Picky([param], 0.5, k=np.int64(2), trusts=True, size=4).step()
    assert param.item() == -36


def test_bad_options_are_refused_before_anything_moves():
    @phi.optimizer
    def Bounded(param, grad, *, lr=0.1, share: Annotated[float, Field(le=1)] = 0.5):
        return param - lr * share * grad

    params = new_params("cpu")
    for options, message in [
        ({"share": 2}, "share is 2.0"),
        ({"lr": "fast"}, "lr is 'fast'"),
        ({"lr": math.nan}, "nan"),
    ]:
        with pytest.raises(ValueError, match=message):
            Bounded(params, **options)
    optimizer = train(Bounded([{"params": params[:2]}, {"params": params[2:]}]), range(2))
    before, optimizer.param_groups[1]["share"] = everything_of(optimizer), 1.5
    for _ in range(2):
        with pytest.raises(ValueError, match=r"share is 1\.5"):
            optimizer.step()
    assert_same(optimizer, before)


@pytest.mark.cuda
def test_reductions_over_more_blocks_than_one_load_takes():
    params = new_params("cuda", shapes=[(5,), (20_000_003,), (9,)])
    twins = list(map(widened, params))
    train(Layerwise(params, kind="deviation", lr=1000.0), [0])
    for param, twin in zip(params, twins, strict=True):
        layerwise(twin, widened(param.grad), {}, lr=1000.0, kind="deviation")
        torch.testing.assert_close(widened(param), twin, rtol=1e-4, atol=1e-4)
