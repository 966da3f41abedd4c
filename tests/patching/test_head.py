"""The head's logits reach a loss without being computed, and any other use gets the true ones."""

import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import phi
from tests.patching.models import VOCABULARY, Model, assert_as_before, both_ways, patched_copy, tokens, usual_loss

pytestmark = pytest.mark.filterwarnings("error::phi.PatchWarning")


def changed_in_place(logits, labels):
    earlier = logits * 2
    logits[..., 0] = -9.0
    return usual_loss(logits, labels) + usual_loss(earlier, labels)


def with_accuracy(logits, labels):
    with torch.no_grad():
        hits = (logits.argmax(-1) == labels).float().mean()
    return usual_loss(logits, labels) + hits


FUSED = {
    "usual": usual_loss,
    "scaled": lambda z, y: usual_loss(0.5 * z / 3, y),
    "capped": lambda z, y: usual_loss(torch.tanh(z / 0.5) * 0.5, y),
    "capped and scaled": lambda z, y: usual_loss((z * 2).tanh() * -3, y),
    "a module": lambda z, y: nn.CrossEntropyLoss(label_smoothing=0.1, ignore_index=3)(z.flatten(0, 1), y.flatten()),
    "for each token": lambda z, y: cross_entropy(
        z[..., 1:, :].contiguous().view(y[:, 1:].numel(), -1), y[:, 1:].flatten(), reduction="none"
    ),
    "twice": lambda z, y: usual_loss(z, y) + usual_loss(z / 2, y.flip(0)),
}
COMPUTED = {
    "shifted": lambda z, y: usual_loss(z + torch.arange(VOCABULARY), y),
    "fewer classes": lambda z, y: cross_entropy(z[..., :-1].flatten(0, 1), y.flatten() % 3),
    "mixed rows": lambda z, y: cross_entropy(z.view(VOCABULARY, -1), y.new_zeros(VOCABULARY)),
    "classes second": lambda z, y: cross_entropy(z.transpose(1, 2), y),
    "rounded": lambda z, y: usual_loss(z.to(torch.bfloat16), y),
    "after the loss": lambda z, y: usual_loss(z, y) + torch.logsumexp(z, -1).square().mean(),
    "in a list": lambda z, y: usual_loss(torch.cat([z, z]), torch.cat([y, y])),
    "changed in place": changed_in_place,
    "without a gradient": with_accuracy,
}


@pytest.mark.parametrize("keep_logits", [False, True])
@pytest.mark.parametrize("name", FUSED)
def test_uses_that_are_fused(name, keep_logits):
    original, ids = Model(FUSED[name], blocks=0), tokens(length=200)
    patched = patched_copy(original, keep_logits=keep_logits)[0]
    assert ("cross_entropy" if keep_logits else "linear_cross_entropy") in assert_as_before(patched, original, ids, ids)
    torch.testing.assert_close(patched(ids, ids)["logits"], original(ids)["logits"] if keep_logits else None)


@pytest.mark.parametrize("name", COMPUTED)
def test_uses_that_need_the_logits(name):
    original, ids = Model(COMPUTED[name], blocks=0), tokens()
    patched = patched_copy(original)[0]
    with pytest.warns(phi.PatchWarning, match="head computes all of its logits: the model passes its logits to"):
        assert_as_before(patched, original, ids, ids)
    with pytest.warns(phi.PatchWarning):
        assert torch.equal(patched(ids, ids)["logits"], original(ids, ids)["logits"])


def test_logits_come_back_in_evaluation_and_without_labels():
    original, ids = Model(blocks=0), tokens()
    patched, report = patched_copy(original)
    assert "keep_logits=True" in str(report)
    assert torch.equal(patched(ids)["logits"], original(ids)["logits"])
    with torch.inference_mode():
        torch.testing.assert_close(patched.eval()(ids, labels=ids), original(ids, ids))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("length", [6, 1100])
def test_autocast_and_half_models(where, length):
    original, ids = Model(blocks=1).to(where), tokens(where, length)
    with torch.autocast(where, torch.bfloat16):
        assert_as_before(patched_copy(original)[0], original, ids, ids, tolerance=4e-2)
    # Against float32, since torch's own sums over so many rows stall in bfloat16 on a CPU.
    patched = patched_copy(original.bfloat16())[0]
    for found, exact in zip(both_ways(patched, ids, ids)[0], both_ways(original.float(), ids, ids)[0], strict=True):
        assert (found - exact).norm() < 5e-2 * exact.norm()
    patched.loss = FUSED["a module"]
    assert patched(ids, ids)["loss"].dtype is torch.bfloat16


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Packed(torch.Tensor):
    pass


def _replaced(model):
    head = Doubled(16, VOCABULARY)
    head.load_state_dict(model.head.state_dict())
    model.head = head


OBSTACLES = {
    "has hooks": lambda model: model.head.register_forward_hook(lambda *given: given[2].clamp(max=1)),
    "Doubled, and no plain Linear": _replaced,
    "holds a Packed": lambda m: setattr(m.head, "weight", nn.Parameter(m.head.weight.detach().as_subclass(Packed))),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_a_head_that_is_not_plain(reason):
    original, ids = Model(blocks=0), tokens()
    patched = patched_copy(original)[0]
    OBSTACLES[reason](original), OBSTACLES[reason](patched)
    with pytest.warns(phi.PatchWarning, match=reason):
        assert assert_as_before(patched, original, ids, ids) == []
    (item,) = phi.patch(patched).skipped
    assert (item.name, item.kind, reason in item.reason) == ("head", "loss", True)
    assert type(patched) is Model


def test_a_custom_function_cannot_drop_the_gradient():
    class Loss(torch.autograd.Function):
        forward = staticmethod(lambda _, logits: logits.sum())

    patched = patched_copy(Model(lambda z, y: Loss.apply(z) + usual_loss(z, y), blocks=0))[0]
    with pytest.raises(phi.UnsupportedError, match="passes its logits to an autograd.Function"):
        patched(tokens(), tokens())
    assert isinstance(patched.head(torch.ones(2, 16)), torch.Tensor)


def test_another_thread_gets_real_logits():
    found = []

    def loss(logits, labels):
        thread = threading.Thread(target=lambda: found.append(patched(labels)["logits"]))
        thread.start(), thread.join()
        return usual_loss(logits, labels)

    patched = patched_copy(Model(loss, blocks=0))[0]
    assert patched(tokens(), tokens())["logits"] is None
    assert type(found[0]) is torch.Tensor


def test_nothing_waits_for_the_garbage_collector():
    patched, seen = Model(blocks=1), []
    phi.patch(patched)
    patched.blocks[0].register_forward_hook(lambda *given: seen.append(weakref.ref(given[2])))
    gc.disable()
    try:
        patched(tokens(), tokens())["loss"].backward()
        seen += map(weakref.ref, patched.parameters())
        del patched
        assert [each() for each in seen] == [None] * len(seen)
    finally:
        gc.enable()
