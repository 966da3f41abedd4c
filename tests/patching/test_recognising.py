"""A layer is swapped for what it computes, and one that only looks alike is left as it is."""

import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import phi
from tests.patching.models import WIDTH, Gated, Scaler, assert_as_before, patched_copy, randomised, turn

CALLS = []
SHIFT = 1e-3


def defined(source, **names):
    """As at a prompt, with no source to read."""
    scope = {"torch": torch, "nn": nn, "F": functional, "random": random, "math": math, **names}
    scope |= {"CALLS": CALLS, "SHIFT": SHIFT, "ONE": torch.ones((), requires_grad=True)}
    exec(source, scope)
    return scope["It"]


def norm(*lines):
    body = "\n        ".join((*lines[:-1], f"return {lines[-1]}"))
    return defined(
        f"""
def unit(x, eps): return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
class SomeNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.ones({WIDTH})), nn.Parameter(torch.zeros({WIDTH}))
        self.eps, self.seen = 1e-3, []
    def forward(self, x):
        {body}
It = SomeNorm""",
        Halved=Halved,
    )()


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: gradient.clamp(-1e4, 1e4))


NORMS = {
    "torch's RMS norm": ("rms_norm", lambda: nn.RMSNorm(WIDTH)),
    "without a weight": ("rms_norm", lambda: nn.RMSNorm(WIDTH, 1e-2, elementwise_affine=False)),
    "torch's layer norm": ("layer_norm", lambda: nn.LayerNorm(WIDTH, 1e-12)),
    "without a bias": ("layer_norm", lambda: nn.LayerNorm(WIDTH, bias=False)),
    "over two dimensions": ("layer_norm", lambda: nn.LayerNorm((3, WIDTH))),
    "with any name": ("rms_norm", Scaler),
    "one plus the weight": ("rms_norm", lambda: norm("(unit(x.float(), self.eps) * (1 + self.w.float())).type_as(x)")),
    "by a vector's length": (
        "rms_norm",
        lambda: norm("x / (x.norm(dim=-1, keepdim=True) ** 2 / x.shape[-1] + SHIFT).sqrt() * self.w"),
    ),
    "centred by hand": (
        "layer_norm",
        lambda: norm(
            "variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)",
            "self.b + self.w * (x - mean) / (variance + 1e-2).sqrt()",
        ),
    ),
}
LOOK_ALIKES = {
    "epsilon outside the root": ["self.w * x / ((x * x).mean(-1, keepdim=True).sqrt() + 1e-8)"],
    "epsilon beside the sum": ["self.w * 4 * x * ((x * x).sum(-1, keepdim=True) + 1e-8).rsqrt()"],
    "an epsilon that only zeros reach": ["self.w * x / ((x * x).mean(-1, keepdim=True).sqrt() + 1e-17)"],
    "a scaled output": ["self.w * unit(x, self.eps) * 1.0001"],
    "a clamp that large values reach": ["self.w * unit(x.clamp(-1e6, 1e6), self.eps)"],
    "NaNs made numbers": ["(self.w * unit(x, self.eps)).nan_to_num()"],
    "a rare dropout": ["F.dropout(self.w * unit(x, self.eps), 1e-9, self.training)"],
    "noise in evaluation": ["self.w * unit(x if self.training else x + 1e-9 * torch.randn_like(x), self.eps)"],
    "Python's random numbers": ["self.w * unit(x, self.eps) * (2 if random.random() < 1e-9 else 1)"],
    "an unbiased variance": ["self.w * (x - x.mean(-1, True)) * (x.var(-1, keepdim=True) + self.eps).rsqrt()"],
    "a detached scale": ["self.w * x * ((x * x).mean(-1, keepdim=True) + self.eps).rsqrt().detach()"],
    "its own backward": ["Halved.apply(self.w * unit(x, self.eps))"],
    "rounded to half": ["(self.w * unit(x, self.eps)).half().float()"],
    "a branch on the length": ["self.w * unit(x, self.eps) * (2 if x.shape[0] * 2 > 100_000 else 1)"],
    "a ratio of lengths": ["self.w * unit(x, self.eps) * max(1, x.shape[0] / 4096)"],
    "a length's logarithm": ["self.w * unit(x, self.eps) * max(1, math.log(x.size(0), 4096))"],
    "a global tensor": ["self.w * unit(x, self.eps) * ONE"],
    "a branch on the count": ["self.w * unit(x, self.eps) * (2 if x.numel() > 100_000 else 1)"],
    "a caught refusal": ["try: x = x.clamp(max=1e9)", "except Exception: pass", "self.w * unit(x, self.eps)"],
    "an RMS norm with a bias": ["self.w * unit(x, self.eps) + self.b"],
    "it keeps its input": ["self.last = x", "self.w * unit(x, self.eps)"],
    "it fills a list": ["self.seen.append(1)", "self.w * unit(x, self.eps)"],
    "it fills a global list": ["CALLS.append(1)", "self.w * unit(x, self.eps)"],
    "it prints": ["print(end='')", "self.w * unit(x, self.eps)"],
    "it overwrites its input": ["if not x.requires_grad: x.mul_(1)", "self.w * unit(x, self.eps)"],
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(place, name):
    op, make = NORMS[name]
    original = randomised(make()).to(place)
    patched, report = patched_copy(original)
    assert [(item.name, item.kind, item.runs) for item in report.patched] == [("", "norm", op)]
    for x in (torch.randn(2, 3, WIDTH) / 20, torch.randn(3, 4, WIDTH).transpose(0, 1)):
        assert op in assert_as_before(patched, original, x := x.to(place))
        assert patched(x).stride() == original(x).stride()


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alike_norms(name):
    module, state = norm(*LOOK_ALIKES[name]), random.getstate()
    kind, report = type(module), phi.patch(module)
    assert report.patched == []
    assert [(item.kind, bool(item.reason)) for item in report.skipped] == [("norm", True)]
    assert type(module) is kind
    assert (module.seen, CALLS, hasattr(module, "last")) == ([], [], False)
    assert random.getstate() == state


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["torch's layer norm", "with any name", "one plus the weight", "by a vector's length"])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_norm_keeps_its_own_dtypes(where, name, autocast):
    for weights in (torch.bfloat16, *[torch.float32] * (autocast or "torch" not in name)):
        original = randomised(NORMS[name][1]()).to(where, weights)
        with torch.autocast(where, torch.bfloat16, enabled=autocast):
            x = torch.randn(4, WIDTH, device=where).bfloat16()
            assert assert_as_before(patched_copy(original)[0], original, x, tolerance=2e-2)


def test_code_that_differs_for_a_dtype_runs_for_that_dtype():
    original = norm("self.w * unit(x * 2 if x.dtype is torch.float64 else x, self.eps)")
    patched, x = patched_copy(original)[0], torch.randn(4, WIDTH) / 50
    assert assert_as_before(patched, original, x)
    assert not assert_as_before(patched, original, x.double())


def test_code_that_differs_for_a_rank_runs_for_that_rank():
    original = norm("self.w * x * ((x * x).mean(-2 if x.ndim == 5 else -1, keepdim=True) + self.eps).rsqrt()")
    patched = patched_copy(original)[0]
    for leading in ((), (2,), (2, 1, 2, 3), (2, 1, 1, 2, 3)):
        assert bool(assert_as_before(patched, original, torch.randn(*leading, WIDTH))) == (len(leading) != 4)


def test_changes_after_the_patch_count():
    original = randomised(norm("self.w * unit(x, self.eps) * getattr(self, 'gain', 1.0) + 0 * SHIFT"))
    x, scope = torch.randn(4, WIDTH) / 20, original.forward.__globals__
    for change in (
        lambda m: setattr(m, "eps", 0.5),
        lambda m: setattr(m, "gain", 2.0),
        lambda _: scope.update(SHIFT=2),
    ):
        patched, changed = patched_copy(original)[0], patched_copy(original, only=[])[0]
        assert assert_as_before(patched, original, x)
        change(patched), change(changed)
        assert not assert_as_before(patched, changed, x)


def test_instances_of_one_class_may_differ():
    original = nn.Sequential(Scaler(eps=1e-3), Scaler(eps=0.5), Scaler(eps=1e-3))
    assert assert_as_before(patched_copy(original)[0], original, torch.randn(4, WIDTH)).count("rms_norm") == 3


def test_a_bad_input_gets_the_layers_own_error():
    with pytest.raises(RuntimeError, match="normalized_shape"):
        patched_copy(nn.LayerNorm(WIDTH))[0](torch.ones(2, WIDTH + 1))


def mlp(*lines):
    body = "\n        ".join((*lines[:-1], f"return {lines[-1]}"))
    return defined(
        f"""
class SomeMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear({WIDTH}, 32), nn.Linear({WIDTH}, 32), nn.Linear(32, {WIDTH})
        self.both, self.dropout, self.p = nn.Linear({WIDTH}, 64), nn.Dropout(0.5), 0.1
    def forward(self, x):
        {body}
It = SomeMLP"""
    )()


def without_biases(module):
    module.a.bias = module.b.bias = module.c.bias = None
    return module


MLPS = {
    "a module": ("swiglu", Gated),
    "gelu": ("geglu", lambda: Gated(nn.GELU())),
    "gelu with tanh": ("geglu", lambda: Gated(nn.GELU("tanh"))),
    "in place": ("swiglu", lambda: Gated(nn.SiLU(inplace=True))),
    "spelled out": ("swiglu", lambda: mlp("up, gate = self.b(x), self.a(x)", "self.c(up * gate * gate.sigmoid())")),
    "up first": ("swiglu", lambda: without_biases(mlp("self.dropout(self.c(self.b(x) * F.silu(self.a(x))))"))),
    "packed": ("swiglu", lambda: mlp("up, gate = self.both(x).chunk(2, -1)", "self.c(F.silu(gate) * up)")),
    "with dropout": ("swiglu", lambda: mlp("self.dropout(self.c(F.silu(self.a(x)) * self.b(x)))")),
}
OTHER_MLPS = {
    "relu": ["self.c(F.relu(self.a(x)) * self.b(x))"],
    "a steeper sigmoid": ["gate = self.a(x)", "self.c(gate * (1.702 * gate).sigmoid() * self.b(x))"],
    "a clamp": ["self.c(F.silu(self.a(x).clamp(max=1e4)) * self.b(x))"],
    "a scaled product": ["self.c(F.silu(self.a(x)) * self.b(x) * 1.0001)"],
    "a scaled output": ["self.c(F.silu(self.a(x)) * self.b(x)) * 1.0001"],
    "scaled in place": ["self.c(F.silu(self.a(x)) * self.b(x)).mul_(2)"],
    "a scaled input": ["self.c(F.silu(self.a(2 * x)) * self.b(x))"],
    "a residual": ["x + self.c(F.silu(self.a(x)) * self.b(x))"],
    "a widened output": ["self.c(F.silu(self.a(x)) * self.b(x)).float()"],
    "a dropout": ["self.c(F.dropout(F.silu(self.a(x)) * self.b(x), self.p, self.training))"],
    "interleaved halves": ["both = self.both(x)", "self.c(F.silu(both[..., ::2]) * both[..., 1::2])"],
    "no gate": ["self.c(F.gelu(self.a(x)))"],
}


@pytest.mark.parametrize("name", MLPS)
def test_mlps(place, name):
    op, make = MLPS[name]
    original = make().to(place)
    patched, report = patched_copy(original)
    assert [(item.kind, item.runs) for item in report.patched] == [("mlp", op)]
    assert assert_as_before(patched, original, 3 * torch.randn(2, 3, WIDTH, device=place)) == [op, f"{op}_grad"]


@pytest.mark.parametrize("name", OTHER_MLPS)
def test_look_alike_mlps(name):
    report = phi.patch(mlp(*OTHER_MLPS[name]))
    assert (report.patched, [item.kind for item in report.skipped]) == ([], ["mlp"])


@pytest.mark.parametrize("change", ["a hook", "another activation", "another option"])
def test_an_activation_that_changes_after_the_patch_runs(change):
    original = Gated(nn.GELU())
    patched = patched_copy(original)[0]
    for each in (original, patched):
        if change == "a hook":
            each.activation.register_forward_hook(lambda *given: 2 * given[2])
        elif change == "another activation":
            each.activation = nn.ReLU()
        else:
            each.activation.approximate = "tanh"
    assert assert_as_before(patched, original, torch.randn(3, WIDTH)) == []


def rotary(*lines, call="turn(q, k, cos, sin)"):
    body = "\n    ".join((*lines[:-1], f"return {lines[-1]}"))
    return defined(
        f"""
def halves(x): return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1)
def pairs(x): return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
def turn(q, k, cos, sin, axis=1):
    cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
    {body}
class It(nn.Module):
    def forward(self, q, k, cos, sin):
        return torch.cat({call}, -1)"""
    )()


_WHOLE = "tuple(x * cos + halves(x) * sin for x in (q, k))"
ROTATIONS = {
    "halves": (8, lambda: rotary(_WHOLE)),
    "pairs": (8, lambda: rotary("tuple(x * cos + pairs(x) * sin for x in (q, k))")),
    "tokens first": (8, lambda: rotary(_WHOLE, call="turn(q, k, cos, sin, axis=2)")),
    "a column for each pair": (4, lambda: rotary("cos, sin = (torch.cat((t, t), -1) for t in (cos, sin))", _WHOLE)),
    "the first columns": (
        4,
        lambda: rotary(
            "n = cos.shape[-1]",
            "tuple(torch.cat((x[..., :n] * cos + halves(x[..., :n]) * sin, x[..., n:]), -1) for x in (q, k))",
        ),
    ),
}


def heads(columns, device="cpu"):
    return [torch.randn(dims, device=device) for dims in [(2, 5, 5, 8)] * 2 + [(2, 5, columns)] * 2]


@pytest.mark.parametrize("name", ROTATIONS)
def test_rotations(place, name):
    columns, make = ROTATIONS[name]
    original = make()
    patched, report = patched_copy(original)
    assert [item.kind for item in report.patched] == ["rope"]
    assert assert_as_before(patched, original, *heads(columns, place)).count("rope") == 2


@pytest.mark.parametrize(
    "lines",
    [
        ["tuple(x * cos - halves(x) * sin for x in (q, k))"],
        ["q = q * 1.0001", _WHOLE],
        ["q * cos + halves(q) * sin, k"],
        ["cos = cos.clamp(-1e9, 1e9)", _WHOLE],
        ["sin = sin if q.shape[2] < 4096 else -sin", _WHOLE],
        ["sin = torch.cat((sin[:, :, :4096], -sin[:, :, 4096:]), 2)", _WHOLE],
        ["sin = sin[:, :, -q.shape[2] :]", _WHOLE],
        ["q = q * ONE", _WHOLE],
        ["CALLS.append(1)", _WHOLE],
    ],
    ids=lambda lines: lines[0],
)
def test_look_alike_rotations(lines):
    report = phi.patch(rotary(*lines))
    assert (report.patched, [item.kind for item in report.skipped]) == ([], ["rope"])


def test_a_rotation_is_proved_at_the_calls_own_width_and_dtypes():
    original = rotary("q = 2 * q if q.shape[-1] == 8 else q", _WHOLE)
    assert assert_as_before(patched_copy(original)[0], original, *heads(8)) == []
    original, (q, k, *tables) = rotary(_WHOLE), heads(8)
    assert assert_as_before(patched_copy(original)[0], original, q.bfloat16(), k.bfloat16(), *tables, tolerance=1e-2)


def test_a_rotation_that_is_replaced_after_the_patch_runs():
    original = rotary("q * cos + pairs(q) * sin, k * cos + pairs(k) * sin")
    patched = patched_copy(original)[0]
    original.forward.__globals__["turn"] = turn
    assert assert_as_before(patched, original, *heads(8)) == []
