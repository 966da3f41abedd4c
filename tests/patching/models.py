"""Hand-written layers and a language model, which know nothing of phi or of transformers."""

import copy

import torch
from torch import nn
from torch.nn import functional

import phi

WIDTH, HEADS, VOCABULARY = 16, 2, 41


def randomised(module):
    with torch.no_grad():
        for param in module.parameters():
            param.add_(torch.randn_like(param), alpha=0.3 if param.ndim == 1 else 0.05)
    return module


class Scaler(nn.Module):
    def __init__(self, width=WIDTH, eps=1e-3):
        super().__init__()
        self.gain, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x):
        wide = x.float()
        return self.gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class Gated(nn.Module):
    def __init__(self, activation=None):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(*dims, bias=False) for dims in ((WIDTH, 32), (WIDTH, 32), (32, WIDTH)))
        self.activation = activation or nn.SiLU()

    def forward(self, x):
        return self.c(self.activation(self.a(x)) * self.b(x))


def turn(q, k, cos, sin):
    def turned(x):
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]

    return turned(q), turned(k)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH, bias=bias) for bias in (True, False, True))
        self.q_norm, self.k_norm = nn.RMSNorm(WIDTH // HEADS), Scaler(WIDTH // HEADS)

    def forward(self, x, cos, sin):
        dims = (*x.shape[:-1], HEADS, -1)
        q = self.q_norm(self.q(x).view(dims)).transpose(1, 2)
        k = self.k(x).view(dims).transpose(1, 2)
        v = self.v(x).view(dims).transpose(1, 2)
        k = self.k_norm(k)
        q, k = turn(q, k, cos, sin)
        return ((q @ k.mT).softmax(-1).to(v.dtype) @ v).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.attention, self.mlp = Scaler(), nn.LayerNorm(WIDTH), Attention(), Gated()

    def forward(self, x, cos, sin):
        x = x + self.attention(self.first(x), cos, sin)
        return x + self.mlp(self.second(x))


def usual_loss(logits, labels):
    return functional.cross_entropy(logits[:, :-1].float().reshape(-1, VOCABULARY), labels[:, 1:].reshape(-1))


class Model(nn.Module):
    def __init__(self, loss=usual_loss, blocks=2):
        super().__init__()
        self.embedding, self.head, self.loss = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY), loss
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.head.weight = self.embedding.weight
        randomised(self)

    def get_output_embeddings(self):
        return self.head

    def forward(self, ids, labels=None):
        x = self.embedding(ids) / 4
        angles = torch.arange(ids.shape[1] * 4.0, device=ids.device).view(1, -1, 4).repeat(1, 1, 2)
        for block in self.blocks:
            x = block(x, angles.cos().to(x.dtype), angles.sin().to(x.dtype))
        logits = self.head(x)
        return {"loss": None if labels is None else self.loss(logits, labels), "logits": logits}


def tokens(device="cpu", length=6):
    return torch.randint(VOCABULARY, (2, length), generator=torch.Generator().manual_seed(0)).to(device)


def both_ways(module, *inputs):
    """The result or the loss, with the gradients of the params and the inputs; and the ops that phi has run."""
    inputs = [x.detach().requires_grad_() if x.is_floating_point() else x for x in inputs]
    leaves = [each for each in (*module.parameters(), *inputs) if each.requires_grad]
    torch.manual_seed(1)
    with phi.trace() as trace:
        out = module(*inputs)
        out = out["loss"] if isinstance(out, dict) else out
        upstream = torch.linspace(1, 2, out.numel()).view(out.shape).to(out)
        gradients = torch.autograd.grad(out, leaves, upstream, materialize_grads=True)
    return (out.detach(), *gradients), [event.op for event in trace.events]


def assert_as_before(patched, original, *inputs, tolerance=1e-5):
    """Gives the ops that the patched one has run."""
    (found, ops), (expected, none) = both_ways(patched, *inputs), both_ways(original, *inputs)
    assert none == []
    floor = 1e-2 * max(each.double().norm() for each in expected[1:])
    for got, wanted in zip(found, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert (got.double() - wanted).norm() <= tolerance * max(wanted.double().norm(), floor)
    return ops


def patched_copy(module, **options):
    twin = copy.deepcopy(module)
    return twin, phi.patch(twin, **options)
