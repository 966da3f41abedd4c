"""Random rules under `@phi.optimizer`. Each step is held to the same function in torch, in float64."""

import math
import random
from typing import NamedTuple

import pytest
import torch

import phi
from tests.optim_support import assert_same, everything_of, params_of
from tests.properties.fuzzing import seeds_of_its_own
from tests.properties.programs import OVER_ALL, InTorch, Program, with_spread
from tests.properties.stored import assert_stores, draw_format, draw_shape
from tests.small_support import in_floats
from tests.support import EMULATED, FLOATS
from tests.view_support import guards_are_intact, random_view

OPTIONS = "lr=0.1, betas=(0.9, 0.99), decay: phi.NoneIfZero = 0.0, extra=False, first=0.25"


class State(NamedTuple):
    annotation: str
    update: str  # from its old value, and any other
    start: float | str = 0.0
    when: str | None = None


STATES = {
    "mean": State("phi.FirstMoment", "betas[0] * mean + (1 - betas[0]) * {}"),
    "square": State("phi.SecondMoment", "betas[1] * square + (1 - betas[1]) * (0.01 + {0} * {0})"),
    "total": State("phi.State(start='first')", "total + {}", start="first"),
    "peak": State("phi.State(when='extra', start=-1.0)", "fn.maximum(peak, {})", start=-1.0, when="extra"),
    "drift": State("Annotated[phi.FirstMoment, phi.State(when='decay')]", "drift * decay - {}", when="decay"),
    "size": State("phi.State(per_tensor=True, start=1.0)", "fn.where(step == 1, size, 0.5 * size) + {}", start=1.0),
}


def draw_rule(rng):
    """Its program, its signature, and its states."""
    states, reduces = rng.sample(list(STATES), rng.randint(0, 4)), rng.random() < 0.5
    program, results = Program(rng, {"param": True, "grad": True}, OVER_ALL * reduces), {}
    program.let("grad if decay is None else grad + decay * param", True)
    for name in states:
        value = program.grow(rng.randint(0, 2))
        if name == "size":
            value = program.reduce() if reduces else "lr * step"
        update = STATES[name].update.format(value)
        if STATES[name].when:
            program.lines.append(f"{name} = None if {name} is None else {update}")
            program.let(f"{value} if {name} is None else {value} + {name} * fn.sigmoid(grad)", program.varies[value])
            program.varies[program.last], results[name] = True, name
        else:
            results[name] = program.let(update, name != "size")
    program.grow(rng.randint(0, 3))
    rate = rng.choice(("lr", "lr / (1 - betas[0] ** step)", "lr * fn.rsqrt(step)", "fn.where(step > 2, lr, lr / 4)"))
    program.returns(results | {"param": f"param - {rate} * (fn.tanh({program.last}) + 0.1 * {program.pick()})"})
    listed = [f"{name}: {STATES[name].annotation}" for name in states]
    return program, ", ".join(["param", "grad", *listed, "step", "*", OPTIONS]), states


def draw_numbers(rng, device):
    lr = rng.uniform(0.01, 0.3)
    lr = torch.tensor(lr, device=rng.choice((device, "cpu"))) if rng.random() < 0.15 else lr
    return {"lr": lr, "betas": (rng.uniform(0.5, 0.95), rng.uniform(0.9, 0.999))}


def draw_switches(rng):
    return {"decay": rng.choice((0.0, 0.125)), "extra": rng.random() < 0.5, "maximize": rng.random() < 0.2}


def draw_tensor(rng, shape, dtype, device, is_view):
    """With its storage, if it is a view."""
    if is_view:
        return random_view(rng, shape, dtype, device, expanded=False)
    return torch.randn(shape).to(device, dtype), None


def draw_groups(rng, device, states):
    """Most are of one kind, since each other kind is compiled anew. Also returns each view with its storage."""
    groups, views, has_moments = [], [], not {"mean", "square", "drift"}.isdisjoint(states)
    for at in range(rng.randint(1, 3)):
        if not at or rng.random() < 0.25:
            dtype = rng.choice((*FLOATS, torch.float32, torch.bfloat16))
            kind = draw_format(rng, dtype, has_moments) | draw_switches(rng)
        shapes = [draw_shape(rng, large=0.25) for _ in range(rng.randint(1, 3))]
        made = [draw_tensor(rng, shape, dtype, device, rng.random() < 0.15) for shape in shapes]
        views += [each for each in made if each[1] is not None]
        numbers = draw_numbers(rng, device) | {"first": rng.randrange(16) / 8}  # which every dtype holds
        groups.append({"params": [x for x, _ in made], **kind, **numbers})
    return groups, views


def expected_step(optimizer, program, signature, states):
    """For each param that has a grad: its values and state after the next step, each with its spread."""
    present = [(x, group) for group in optimizer.param_groups for x in group["params"] if x.grad is not None]
    norm = math.hypot(*(param.grad.double().norm().item() for param, _ in present))
    factor = min(1, optimizer.max_grad_norm / (norm + 1e-6)) if optimizer.max_grad_norm else 1
    expected = {}
    for param, group in (each for each in present if each[0].numel()):
        held = in_floats(param, optimizer.state.get(param, {}))
        needed = [name for name in states if not STATES[name].when or group[STATES[name].when]]
        if needed and held.keys().isdisjoint(states):
            held.pop("step", None)  # its first state starts the count again
        held["step"] = held.get("step", torch.tensor(0.0).double()) + 1
        for name in (name for name in needed if name not in held):
            start = torch.tensor(group.get(STATES[name].start, STATES[name].start), dtype=torch.double)
            held[name] = start if name == "size" else start.expand(param.shape)
        given = {name: held[name].flatten() if name in (*needed, "param", "step") else None for name in held}
        given = dict.fromkeys(states) | given | {"decay": group["decay"] or None}
        given |= {name: group[name] for name in ("betas", "extra", "first")}
        given["lr"] = torch.tensor(float(group["lr"]), dtype=torch.double)
        given["grad"] = param.grad.cpu().double().flatten() * (-factor if group["maximize"] else factor)
        rule = program.function("Drawn", signature, InTorch((param.numel(),)))

        def reference(rule=rule, given=given, held=held):
            new = {name: x for name, x in rule(**given).items() if x is not None}
            return [new[name].reshape(old.shape) if name in new else old for name, old in held.items()]

        compute_type = torch.float32 if factor < 1 else torch.promote_types(param.dtype, torch.float32)
        expected[param] = dict(zip(held, with_spread(reference, compute_type), strict=True))
    return expected


def check_step(rng, optimizer, *rule):
    params = params_of(optimizer)
    for param in params:
        grad, _ = draw_tensor(rng, param.shape, param.dtype, param.device, rng.random() < 0.04)
        param.grad = None if rng.random() < 0.15 else grad
    spoiled = [x.grad for x in params if x.grad is not None and x.numel() and optimizer.skip_nonfinite]
    if is_skipped := spoiled and optimizer.state and rng.random() < 0.25:
        (grad := rng.choice(spoiled))[(-1,) * grad.ndim] = rng.choice((math.inf, math.nan))
    before, expected = everything_of(optimizer), {} if is_skipped else expected_step(optimizer, *rule)
    optimizer.step()
    for param, values in expected.items():
        assert_stores(param, optimizer.state[param], values)
    # A param that stays may get its first state, or lose its count to that.
    stay = [key for key in before if params[key[0]] not in expected and params[key[0]].numel()]
    after = everything_of(optimizer)
    stay = [key for key in stay if key[1] != "step" or before.keys() == after.keys()]
    assert_same({key: after[key] for key in stay}, {key: before[key] for key in stay})


def check(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    program, signature, states = rule = draw_rule(rng)
    groups, views = draw_groups(rng, device, states)
    guards = {"max_grad_norm": rng.choice((None, None, 0.5, 1e3)), "skip_nonfinite": rng.random() < 0.25}
    described = [group | {"params": [(x.dtype, x.shape, x.stride()) for x in group["params"]]} for group in groups]
    with program.shown_on_failure(*described, guards):
        optimizer = phi.optimizer(replace=True)(program.function("Drawn", signature))(groups, **guards)
        for _ in range(rng.randint(3, 5)):
            check_step(rng, optimizer, *rule)
            change, group = rng.random(), rng.choice(optimizer.param_groups)
            group.update(draw_switches(rng) if change < 0.1 else draw_numbers(rng, device) if change < 0.5 else {})
        assert all(guards_are_intact(*each) for each in views)


@pytest.mark.slow
@pytest.mark.usefixtures("restored_registry")
@pytest.mark.filterwarnings("ignore::UserWarning")  # of float16 moments, and of options that change nothing
def test_rules(device, fuzz, request):
    fuzz(lambda seed: check(seed, device), seeds_of_its_own(request.node, 1 if EMULATED else 3))
