"""Checkpoints keep the small forms, and pass between them and floats."""

import copy
import functools
import io
import math
import random
from typing import Annotated

import pytest
import torch

import phi
from phi.optim.state import recoding
from tests.optim_support import assert_same, everything_of, give_grads, new_params, params_of, train, twins_of
from tests.small_support import CODED, SHAPES, SMALL, all_in_floats, assert_is_a_neighbour, in_floats


@pytest.fixture(autouse=True)
def _converted_in_several_parts(monkeypatch):
    monkeypatch.setattr(recoding, "_AT_ONCE", 2048)


def through_a_file(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")


def resumed(optimizer, params=None, **options):
    other = phi.optim.AdamW(params or twins_of(params_of(optimizer)), **options)
    other.load_state_dict(through_a_file(optimizer))
    return other


def trained(device="cpu", shapes=SHAPES, **options):
    return train(phi.optim.AdamW(new_params(device, torch.bfloat16, shapes), lr=0.01, **options), range(3))


@pytest.mark.slow_when_emulated
def test_a_resumed_run_equals_an_unbroken_one(place):
    other = resumed(optimizer := trained(place, SHAPES[:2], **SMALL), **SMALL)
    assert {key: (x.dtype, x.shape) for key, x in through_a_file(other)["state"][1].items()} == {
        "step": (torch.float32, ()),
        "exp_avg_codes": (torch.int8, (33, 129)),
        "exp_avg_scales": (torch.uint8, (33, 9)),
        "exp_avg_sq_codes": (torch.uint8, (33, 129)),
        "exp_avg_sq_scales": (torch.uint8, (33, 9)),
        "master_bits": (torch.int8, (33, 129)),
    }
    copied = copy.deepcopy(optimizer)
    assert_same(train(other, range(3, 6)), train(optimizer, range(3, 6)))
    assert_same(train(copied, range(3, 6)), optimizer)


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("options", [{}, {"master_weights": True, "moment_dtype": torch.float32}])
def test_a_small_checkpoint_loads_into_floats_and_back_without_loss(place, options):
    floats = resumed(optimizer := trained(place, **SMALL), **options)
    torch.testing.assert_close(all_in_floats(floats), all_in_floats(optimizer), rtol=0, atol=0)
    assert {x.dtype for state in floats.state.values() for x in state.values()} == {torch.float32}
    group = floats.param_groups[0]
    assert (group["master_weights"], group.get("moment_dtype")) == (True, options.get("moment_dtype"))
    torch.testing.assert_close(all_in_floats(resumed(floats, **SMALL)), all_in_floats(optimizer), rtol=0, atol=0)


@pytest.mark.parametrize("source", ["phi", "torch"])
def test_a_checkpoint_in_floats_loads_into_the_small_form(source):
    options = {"master_weights": True, "moment_dtype": "float32"} if source == "phi" else {}
    kind = phi.optim.AdamW if source == "phi" else torch.optim.AdamW
    floats = train(kind(new_params("cpu", torch.bfloat16, SHAPES), **options), range(3))
    small = resumed(floats, **SMALL)
    for param, got, exact in zip(params_of(small)[:4], all_in_floats(small), all_in_floats(floats), strict=False):
        torch.testing.assert_close(got["param"], exact["param"], rtol=2**-15, atol=0)
        for key in ("exp_avg", "exp_avg_sq"):
            assert_is_a_neighbour(got[key], exact[key], small.state[param][f"{key}_scales"], key == "exp_avg")
    assert "exp_avg_codes" in train(small, [3]).state[params_of(small)[0]]


@pytest.mark.parametrize("seed", range(12))
def test_any_moments_of_any_shape_get_a_neighbouring_code_and_keep_it(seed):
    draw = random.Random(seed)
    inner = [draw.choice([1, 3, 16, 17, 48]) for _ in range(draw.randrange(4))]
    (param,) = params = new_params("cpu", shapes=[(8200 // math.prod(inner) + draw.randrange(1, 9), *inner)])
    first = torch.randn_like(param) * (draw.uniform(0, 6) * torch.randn_like(param) + draw.uniform(-20, 10)).exp()
    first = first.clamp(-1e18, 1e18) * (first.abs() > 1e-15) * (torch.rand_like(param) > draw.random())
    floats = torch.optim.AdamW(params)
    floats.state[param] = {"step": torch.tensor(1.0), "exp_avg": first, "exp_avg_sq": first * first}
    small = resumed(floats, params, **CODED)
    (got,) = all_in_floats(small)
    for key in ("exp_avg", "exp_avg_sq"):
        exact = floats.state[param][key].double()
        assert_is_a_neighbour(got[key], exact, small.state[param][f"{key}_scales"], key == "exp_avg")
    torch.testing.assert_close(all_in_floats(resumed(resumed(small), **CODED)), [got], rtol=0, atol=0)


def test_the_optimizer_may_be_loaded_before_its_params():
    floats = trained(master_weights=True)
    small = resumed(floats, params := new_params("cpu", torch.bfloat16, SHAPES), **SMALL)
    for param, loaded in zip(params, params_of(floats), strict=True):
        param.data.copy_(loaded)
    for got, exact in zip(all_in_floats(small), all_in_floats(floats), strict=True):
        torch.testing.assert_close(got["param"], exact["param"], rtol=2**-15, atol=0)


@pytest.mark.slow_when_emulated
def test_a_compact_master_keeps_its_bits_as_a_float_whichever_is_loaded_first(place):
    small = trained(place, SHAPES[:2], **SMALL)
    early = resumed(small, params := [torch.nn.Parameter(torch.zeros_like(param)) for param in params_of(small)])
    for param, loaded in zip(params, params_of(small), strict=True):
        param.data.copy_(loaded)
    assert_same(train(early, [3]), train(resumed(small), [3]))


@pytest.mark.parametrize("options", [SMALL, {}], ids=["small", "floats"])
def test_another_memory_format(options):
    (plain,) = params_of(optimizer := trained(shapes=[(16, 32, 3, 3)], **SMALL))
    turned = torch.nn.Parameter(plain.detach().clone(memory_format=torch.channels_last))
    other, same = resumed(optimizer, [turned], **options), resumed(optimizer, **options)
    with phi.trace() as trace:
        assert_same(train(other, [3]), train(same, [3]))
    assert len(trace.events[0].transforms) == (3 if options else 0)
    assert_same(resumed(other, twins_of([plain.data.copy_(turned)]), **options), same)


def test_a_group_may_change_its_form_between_steps():
    optimizer = trained(master_weights=True)
    for options in (SMALL, {"moment_dtype": None, "master_weights": True}):
        loaded = resumed(optimizer, **options)
        optimizer.param_groups[0].update(options)
        assert_same(train(optimizer, [3, 4]), train(loaded, [3, 4]))


def test_a_coded_moment_may_start_from_another_value(restored_registry):
    @phi.optimizer
    def Halve(param, grad, size: Annotated[phi.SecondMoment, phi.State(start=3.0)]):
        return {"param": param - grad, "size": size / 2}

    (param,) = params = new_params("cpu", shapes=[(33, 129)])
    assert (in_floats(param, train(Halve(params, **CODED), [0]).state[param])["size"] == 1.5).all()


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("exp_avg_scales", None, "has no exp_avg_scales"),
        ("exp_avg_sq_codes", None, "has no exp_avg_sq_codes"),
        ("exp_avg_scales", lambda x: x[:-1], r"exp_avg_scales has shape \(32, 9\), but the param needs \(33, 9\)"),
        ("exp_avg_codes", lambda x: x.T, r"exp_avg_codes has shape \(129, 33\)"),
        ("exp_avg_codes", torch.Tensor.bfloat16, "exp_avg_codes is torch.bfloat16; expected torch.int8"),
        ("exp_avg_sq_codes", torch.Tensor.char, "exp_avg_sq_codes is torch.int8; expected torch.uint8"),
        ("master_bits", torch.Tensor.tolist, "master_bits is no dense tensor"),
        ("master_bits", lambda x: None, "master_bits is no dense tensor"),
        ("exp_avg", lambda _: torch.ones(33, 129), "both exp_avg and its small form"),
    ],
)
@pytest.mark.parametrize("options", [SMALL, {}], ids=["small", "floats"])
def test_a_damaged_checkpoint_changes_nothing(key, damage, message, options):
    checkpoint, optimizer = through_a_file(trained(shapes=SHAPES[:2], **SMALL)), trained(shapes=SHAPES[:2], **options)
    before, held = everything_of(optimizer), checkpoint["state"][1].pop(key, None)
    checkpoint["state"][1] |= {key: damage(held)} if damage else {}
    with pytest.raises(phi.InvalidArgumentError, match=f"does not fit this AdamW: param 1: .*{message}"):
        optimizer.load_state_dict(checkpoint)
    assert_same(optimizer, before)


def test_torchs_optimizer_does_not_take_codes_for_floats():
    theirs = torch.optim.AdamW(twins_of(params_of(optimizer := trained(**SMALL))))
    theirs.load_state_dict(optimizer.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):
        train(theirs, [3])


def test_a_trace_lists_the_copies_of_state_or_says_that_it_has_not_seen_them():
    optimizer = phi.optim.AdamW(new_params("cpu", torch.bfloat16, [(8, 8)]), master_weights=True)

    def traced(work, **options):
        with phi.trace(**options) as trace:
            work()
        summary = trace.summary()
        return summary.copied_bytes, sum(each.count for each in summary.unseen if "optimizer's state" in each.what)

    give_grads(params_of(optimizer))
    assert [traced(optimizer.step) for _ in range(2)] == [(0, 1), (0, 0)]  # the master
    load = functools.partial(optimizer.load_state_dict, through_a_file(optimizer))
    assert [traced(load), traced(load, torch_copies="all")] == [(0, 3), (3 * 64 * 4, 0)]
