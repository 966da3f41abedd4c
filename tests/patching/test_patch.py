"""A patched model is the same model: to its class, its copies, its checkpoints and torch's tools."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import phi
from tests.patching import models
from tests.patching.models import VOCABULARY, Model, Scaler, assert_as_before, both_ways, patched_copy, tokens
from tests.support import jit_script, jit_trace


def classes(model):
    return [type(each) for each in model.modules()]


def test_the_report():
    model = Model()
    model.blocks[1].second = nn.GroupNorm(1, 6)
    assert str(phi.patch(model)).splitlines() == [
        "Patched 12:",
        "  loss  head: linear_cross_entropy",
        "  norm  blocks.*.first (2): rms_norm, fused with a residual add",
        "  norm  blocks.0.second: layer_norm, fused with a residual add",
        "  rope  blocks.*.attention (2): rope",
        "  norm  blocks.*.attention.q_norm (2): rms_norm, fused with the rotation",
        "  norm  blocks.*.attention.k_norm (2): rms_norm, fused with the rotation",
        "  mlp   blocks.*.mlp (2): swiglu",
        "Left alone 1:",
        "  norm  blocks.1.second: it uses group_norm",
        "In training with labels the model returns logits=None; pass keep_logits=True to keep them.",
    ]


def test_nothing_to_patch():
    report = phi.patch(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.LazyLinear(3)))
    assert (report.patched, report.skipped, str(report)) == ([], [], "Nothing to patch: the model is unchanged.")
    assert phi.patch(phi.nn.RMSNorm(4)).skipped[0].reason == "it runs on phi already"


def test_only_that_instance_changes():
    ids, names = tokens(), dict(vars(models))
    a, b = Model(), Model()
    before, _ = both_ways(b, ids, ids)
    members, state = [dict(vars(each)) for each in classes(a)], torch.get_rng_state()
    phi.patch(a)
    a(ids, ids)
    assert torch.equal(torch.get_rng_state(), state)
    c = Model()
    c.load_state_dict(b.state_dict())
    for other in (b, c):
        after, ops = both_ways(other, ids, ids)
        assert ops == []
        assert all(map(torch.equal, after, before))
    assert (vars(models), [dict(vars(each)) for each in classes(b)]) == (names, members)


def test_patching_twice_and_unpatching():
    original, ids = Model(), tokens()
    model, report = patched_copy(original)
    once, params = classes(model), [*model.parameters()]
    assert (repr(model), [*model.state_dict()]) == (repr(original), [*original.state_dict()])
    assert all(map(isinstance, model.modules(), classes(original)))
    assert (phi.patch(model), classes(model)) == (report, once)
    phi.unpatch(model)
    assert classes(model) == classes(original)
    assert [vars(each).keys() for each in model.modules()] == [vars(each).keys() for each in original.modules()]
    assert all(a is b for a, b in zip(params, model.parameters(), strict=True))
    assert assert_as_before(model, original, ids, ids, tolerance=0) == []


@pytest.mark.parametrize("only", [["mlp", "loss"], ("LOSS", "mlp"), "mlp, loss", {"mlp", "loss"}])
def test_only(only):
    original, ids = Model(), tokens()
    model, report = patched_copy(original, only=only)
    assert {item.kind for item in report.patched} == {"mlp", "loss"}
    assert {op.removesuffix("_grad") for op in assert_as_before(model, original, ids, ids)} == {
        "swiglu",
        "cross_entropy",
    }


def test_kinds_add_up_over_calls():
    model, ids = Model(), tokens()
    whole = both_ways(patched_copy(model)[0], ids, ids)[1]
    for kind in ("rope", "loss", "norm", "mlp"):
        phi.patch(model, only=[kind])
    assert both_ways(model, ids, ids)[1] == whole


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": Model}, "model is <class 'type'>; expected a torch.nn.Module"),
        ({"only": ["norm", "ropes"]}, "unknown kind 'ropes'; did you mean 'rope'"),
        ({"model": type("Trainer", (), {"train_dataset": None})()}, "A Trainer goes to phi.patch_trainer"),
        ({"only": 3}, "only is 3; expected a list of kinds"),
        ({"keep_logits": "no"}, "keep_logits is 'no'"),
    ],
)
def test_bad_input_changes_nothing(arguments, message):
    before = classes(model := Model())
    with pytest.raises(phi.InvalidArgumentError, match=message):
        phi.patch(**{"model": model} | arguments)
    assert classes(model) == before


def test_an_error_midway_changes_nothing():
    class Broken(Model):
        def get_output_embeddings(self):
            raise KeyboardInterrupt

    before = classes(model := Broken())
    with pytest.raises(KeyboardInterrupt):
        phi.patch(model)
    assert classes(model) == before


def test_modules_that_cannot_be_swapped_are_reported():
    class Final(Scaler):
        def __init_subclass__(cls):
            raise TypeError("it is final")

    model = nn.Sequential(Final(), nn.LayerNorm(16), nn.utils.parametrizations.weight_norm(nn.LayerNorm(16)))
    model[1].forward = torch.neg
    report = phi.patch(model)
    assert report.patched == []
    for item, cause in zip(report.skipped, ("it is final", "replaced on the instance", "parametrized"), strict=False):
        assert cause in item.reason
    assert len(report.skipped) >= 3


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded, lambda x: pickle.loads(pickle.dumps(x, 0))])
def test_a_copy_is_patched_and_has_its_own_weights(clone):
    model, ids = Model(), tokens()
    phi.patch(model, keep_logits=True)
    (loss, *_), ops = both_ways(model, ids, ids)
    twin = clone(clone(model))
    assert both_ways(twin, ids, ids)[1] == ops
    assert twin(ids, ids)["logits"] is not None
    for param in twin.head.parameters():
        nn.init.zeros_(param)
    assert twin(ids, ids)["loss"].item() == pytest.approx(math.log(VOCABULARY))
    assert model(ids, ids)["loss"] == loss


def test_a_weight_that_is_parametrized_after_the_patch():
    original, x = models.randomised(nn.LayerNorm(16)), torch.randn(3, 16)
    patched = patched_copy(original)[0]
    for each in (original, patched):
        nn.utils.parametrize.register_parametrization(each, "weight", nn.Softplus())
    assert assert_as_before(copy.deepcopy(patched), original, x)
    nn.utils.parametrize.remove_parametrizations(patched, "weight")
    torch.testing.assert_close(patched(x), original(x))


@pytest.mark.filterwarnings("ignore::phi.PatchWarning")  # its loss narrows float64 logits
def test_a_model_is_patched_on_the_meta_device_and_then_moved(place):
    original, ids = Model().to(place, torch.float64), tokens(place)
    with torch.device("meta"), torch.no_grad():
        phi.patch(model := Model())
    model.load_state_dict(Model().state_dict(), assign=True)
    model.head.weight = model.embedding.weight
    model.to(place, torch.float64).load_state_dict(original.state_dict())
    assert "swiglu" in assert_as_before(model, original, ids, ids)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    original, ids = Model(), tokens()
    model = patched_copy(original)[0]
    for block in model.blocks:
        block.forward = lambda *given, run=block.forward: checkpoint(run, *given, use_reentrant=reentrant)
    for each in (model, original):
        each(ids, ids)["loss"].backward()
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (model, original)))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["usual", "capped"])
def test_compiled_whole(where, name):
    from tests.patching.test_head import FUSED

    original, ids = Model(FUSED[name], blocks=1).to(where), tokens(where, 1100)
    torch.compiler.reset()
    model = torch.compile(
        patched_copy(original)[0], fullgraph=True, backend="aot_eager" if where == "cpu" else "inductor"
    )
    assert "linear_cross_entropy" in assert_as_before(model, original, ids, ids, tolerance=1e-4)
    assert model(ids, ids)["logits"] is None


@pytest.mark.cuda
def test_a_whole_step_in_a_cuda_graph():
    original, ids = Model().cuda(), tokens("cuda", 1100)
    model, graph = patched_copy(original)[0], torch.cuda.CUDAGraph()
    optimizers = [phi.optim.AdamW(each.parameters(), eps=1e-4, capturable=True) for each in (model, original)]

    def step(at):
        loss = (model, original)[at](ids, ids)["loss"]
        loss.backward()
        optimizers[at].step()
        optimizers[at].zero_grad()
        return loss.detach()

    step(0), step(1)
    with torch.cuda.graph(graph):
        loss = step(0)
    for _ in range(4):
        ids.random_(VOCABULARY)
        graph.replay()
        torch.testing.assert_close(loss, step(1), rtol=1e-4, atol=0)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_tracers_and_scripted_children():
    original = nn.Sequential(Scaler(), models.Gated(), nn.LayerNorm(16), jit_script(nn.LayerNorm(16)))
    (model, report), x, other = patched_copy(original), torch.randn(3, 16), torch.randn(3, 16)
    assert len(report.patched) == 3
    for trace in (
        jit_trace,
        lambda m, x: torch.export.export(m, (x,)).module(),
        lambda m, _: torch.fx.symbolic_trace(m),
    ):
        torch.testing.assert_close(trace(model[:3], x)(other), original[:3](other))
