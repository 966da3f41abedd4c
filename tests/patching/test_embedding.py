"""A table that is both the embedding and the head has the gradient that torch gives it, without a second table."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import phi
from tests.patching.models import assert_as_before, patched_copy
from tools.bench.training.measures import extra_bytes

pytestmark = pytest.mark.filterwarnings("error::phi.PatchWarning")
DEVICES = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
ROWS = 2000
IDS = torch.tensor([[3, 0, 3, 1999], [7, 3, 1999, 0]])


def plainly(model, ids):
    return model.embedding(ids).tanh()


class Tied(nn.Module):
    def __init__(self, body=plainly, kind=nn.Embedding, width=8, **options):
        super().__init__()
        self.embedding, self.head = kind(ROWS, width, **options), nn.Linear(width, ROWS, bias=False)
        self.head.weight, self.body = self.embedding.weight, body

    def get_output_embeddings(self):
        return self.head

    def forward(self, ids, labels=None):
        logits = self.head(self.body(self, ids))
        return functional.cross_entropy(logits.view(-1, ROWS), labels.flatten(), reduction="sum")


def gradient_of(model, ids, **options):
    return torch.autograd.grad(model(ids, ids.long()), model.head.weight, **options)[0]


@DEVICES
@pytest.mark.parametrize("seed", range(12))
def test_it_is_the_sum_of_the_two_gradients(where, seed):
    draw = random.Random(seed)
    count, distinct = draw.choice([1, 40, 250, 600]), draw.choice([1, 5, ROWS])
    ids = torch.randint(distinct, (count, 2), device=where, dtype=draw.choice([torch.int32, torch.int64])).T
    dtype = draw.choice([torch.float64, torch.float32, torch.bfloat16])
    tied = Tied(padding_idx=draw.choice([None, 0, 3 - ROWS])).to(where, dtype)
    apart = copy.deepcopy(tied)
    apart.head.weight = nn.Parameter(apart.head.weight.detach().clone())
    phi.patch(tied), phi.patch(apart)

    apart(ids, ids.long()).backward()
    assert type(apart.embedding) is nn.Embedding
    torch.testing.assert_close(gradient_of(tied, ids), apart.head.weight.grad + apart.embedding.weight.grad)


class Scaled(nn.Embedding):
    def forward(self, input):
        return super().forward(input) * 3 + self.weight[0]


def after_new_data(model, ids):
    hidden = plainly(model, ids)
    model.head.weight.data = model.head.weight.data * 2
    return hidden


def after_a_change_in_place(model, ids):
    hidden = plainly(model, ids)
    with torch.no_grad():
        model.head.weight.mul_(2)
    return hidden


VARIANTS = {
    "a class of its own": {"kind": Scaled},
    "by frequency": {"scale_grad_by_freq": True},
    "with a largest norm": {"max_norm": 1.0},
    "sparse": {"sparse": True},
    "looked up twice": {"body": lambda model, ids: model.embedding(ids) * model.embedding(input=ids.flip(0))},
    "changed in place": {"body": lambda model, ids: model.embedding(ids).mul_(2)},
    "detached": {"body": lambda model, ids: model.embedding(ids).detach()},
    "not looked up": {"body": lambda model, ids: torch.ones(*ids.shape, 8)},
    "checkpointed": {"body": lambda model, ids: checkpoint(plainly, model, ids, use_reentrant=False)},
    "new data": {"body": after_new_data},
    "a changed weight": {"body": after_a_change_in_place},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_other_embeddings_and_uses(name):
    original = Tied(**VARIANTS[name])
    assert "cross_entropy" in assert_as_before(patched_copy(original)[0], original, IDS, IDS)


def test_a_loss_that_does_without_the_head():
    def gradient(model):
        seen = []
        model.embedding.register_forward_hook(lambda *given: seen.append(given[2]))
        model(IDS, IDS)
        return torch.autograd.grad(seen[0].square().sum(), model.head.weight)[0]

    original = Tied()
    assert torch.equal(gradient(patched_copy(original)[0]), gradient(original))


@pytest.mark.parametrize("order", [list, reversed])
def test_two_losses_that_share_only_the_weight_go_backward_in_turn(order):
    def gradient(model):
        seen = []
        model.embedding.register_forward_hook(lambda *given: seen.append(given[2]))
        for loss in order([model(IDS, IDS), seen[0].square().sum()]):
            loss.backward()
        return model.head.weight.grad

    original = Tied(**VARIANTS["detached"])
    torch.testing.assert_close(gradient(patched_copy(original)[0]), gradient(original))


def test_ids_that_change_before_the_backward_pass_count_as_they_were_read():
    original, ids = Tied(), IDS.clone()
    loss = (patched := patched_copy(original)[0])(ids, IDS)
    ids.zero_()
    loss.backward()
    torch.testing.assert_close(patched.head.weight.grad, gradient_of(original, IDS))


def test_a_retained_graph_and_a_second_derivative():
    def gradients(model):
        loss = model(IDS.repeat(1, 50), IDS.repeat(1, 50))
        loss.backward(retain_graph=True), loss.backward()
        return model.head.weight.grad, *torch.autograd.grad(
            gradient_of(model, IDS, create_graph=True).square().sum(), model.head.weight
        )

    original = Tied().double()
    torch.testing.assert_close(gradients(patched_copy(original)[0]), gradients(original))


def test_no_ids_and_one_out_of_range():
    patched = patched_copy(Tied())[0]
    assert not gradient_of(patched, IDS[:0]).any()
    with pytest.raises(IndexError):
        patched(IDS + 1, IDS)


@DEVICES
@pytest.mark.parametrize("restored", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.no_sanitizer("it measures torch's allocator")
def test_it_makes_no_second_table(where, restored):
    patched, ids = restored(patched_copy(Tied(width=256).to(where))[0]), IDS.to(where)
    gradient_of(patched, ids)
    assert extra_bytes(lambda: gradient_of(patched, ids), ids.device) < 1.5 * patched.head.weight.nbytes
    phi.unpatch(patched)
    assert extra_bytes(lambda: gradient_of(patched, ids), ids.device) >= 2 * patched.head.weight.nbytes
    assert type(patched.embedding) is nn.Embedding
