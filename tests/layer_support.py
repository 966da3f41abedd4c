"""The layers of `phi.nn`, each beside the same math in torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from phi import nn
from phi.registry.define.op import Op
from tests.properties.programs import in_torch

EPS = 1e-5


def rotated(x, cos, sin, interleaved=False):
    turned, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        partners = torch.stack((-turned[..., 1::2], turned[..., ::2]), -1).flatten(-2)
    else:
        first, second = turned.chunk(2, -1)
        partners = torch.cat((-second, first), -1)
    return torch.cat((turned * cos[:, None] + partners * sin[:, None], rest), -1)


def labels_for(x):
    """The second is ignored."""
    rows = torch.arange(x.shape[0], device=x.device)
    return torch.where(rows == 1, -100, (rows * 7919 + x.shape[1] - 1) % x.shape[1])


def loss_with_extras(logits, target, softcap, z_loss, **options):
    """Of each token."""
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    extra = z_loss * logits.logsumexp(min(1, logits.ndim - 1)) ** 2
    counts = 1 if target.is_floating_point() else target != options.get("ignore_index", -100)
    return functional.cross_entropy(logits, target, reduction="none", **options) + extra * counts


class Layer(NamedTuple):
    ours: Callable
    theirs: Callable
    inputs: str  # a letter for each: x has rows, and w is one row

    def tensors(self, rows, width, dtype=torch.float32, device="cpu"):
        dims = {"x": (rows, width), "w": (width,)}
        return [torch.randn(dims[kind]).to(device, dtype) for kind in self.inputs]


def _heads(x):
    return x[None, None]


LAYERS = {
    "rms_norm": Layer(
        lambda x, w: nn.rms_norm(x, x.shape[-1:], w, EPS), lambda x, w: functional.rms_norm(x, w.shape, w, EPS), "xw"
    ),
    "layer_norm": Layer(
        lambda x, w, b: nn.layer_norm(x, x.shape[-1:], w, b),
        lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        "xww",
    ),
    "add_rms_norm": Layer(
        lambda x, r, w: nn.add_rms_norm(x, r, w, EPS),
        lambda x, r, w: (functional.rms_norm(total := x + r, w.shape, w, EPS), total),
        "xxw",
    ),
    "add_layer_norm": Layer(
        lambda x, r, w, b: nn.dropout_add_layer_norm(x, r, w, b, training=False),
        lambda x, r, w, b: (functional.layer_norm(total := x + r, w.shape, w, b), total),
        "xxww",
    ),
    "softmax": Layer(lambda x: nn.softmax(x, -1), lambda x: x.softmax(-1), "x"),
    "log_softmax": Layer(lambda x: nn.log_softmax(x, -1), lambda x: x.log_softmax(-1), "x"),
    "cross_entropy": Layer(
        lambda x: nn.cross_entropy(x, labels_for(x), reduction="none"),
        lambda x: functional.cross_entropy(x, labels_for(x), reduction="none"),
        "x",
    ),
    "soft_cross_entropy": Layer(
        lambda x, t: nn.cross_entropy(x, t.abs()), lambda x, t: functional.cross_entropy(x, t.abs()), "xx"
    ),
    "swiglu": Layer(nn.swiglu, lambda gate, up: functional.silu(gate) * up, "xx"),
    "geglu": Layer(nn.geglu, lambda gate, up: functional.gelu(gate) * up, "xx"),
    "geglu_tanh": Layer(
        lambda gate, up: nn.geglu(gate, up, "tanh"),
        lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
        "xx",
    ),
    "rope": Layer(
        lambda q, k, cos, sin: nn.rope(_heads(q), _heads(k), cos[None], sin[None]),
        lambda q, k, cos, sin: tuple(rotated(_heads(x), cos[None], sin[None]) for x in (q, k)),
        "xxxx",
    ),
}


def _held_to_its_own_math(op):
    inputs = "".join("w" if name in ("weight", "bias") else "x" for name in op.inputs)
    return Layer(op, lambda *tensors: in_torch(op.math.function, tensors[0].shape)(*tensors), inputs)


# An op that `phi.nn` exports as it is needs no entry above.
BARE_OPS = [name for name in nn.__all__ if isinstance(getattr(nn, name), Op)]
LAYERS |= {name: _held_to_its_own_math(getattr(nn, name)) for name in BARE_OPS if name not in LAYERS}
LAYER_OPS = {{"add_layer_norm": "dropout_add_layer_norm", "geglu_tanh": "geglu"}.get(name, name) for name in LAYERS}
OVER_ANY_WIDTH = ["rms_norm", "layer_norm", "add_rms_norm", "softmax", "log_softmax", "cross_entropy"]


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple) else (result,)


def both_ways(function, tensors, dtype=None):
    """The results, and then the gradients for upstream ones that any float holds. With a `dtype`, on the host."""
    leaves = [(x.detach() if dtype is None else x.detach().to("cpu", dtype)).requires_grad_() for x in tensors]
    results, generator = as_tuple(function(*leaves)), torch.Generator().manual_seed(1)
    upstream = [(torch.randint(-32, 32, x.shape, generator=generator) / 16).to(x) for x in results]
    gradients = torch.autograd.grad(results, leaves, upstream, allow_unused=True, materialize_grads=True)
    return [each.detach() for each in (*results, *gradients)]


def error_of(got, exact):
    """The root of the mean square, against that of the values."""
    assert got.shape == exact.shape
    got, finite = got.cpu().double(), exact.isfinite()
    torch.testing.assert_close(got[~finite], exact[~finite], equal_nan=True)
    return ((got - exact)[finite].norm() / exact[finite].norm().clamp(min=1e-30)).item()


def assert_matches(ours, theirs, tensors, tolerance=2e-6):
    """An exact result of all zeros counts as one of ones."""
    for at, (got, exact) in enumerate(
        zip(both_ways(ours, tensors), both_ways(theirs, tensors, torch.float64), strict=True)
    ):
        is_tiny = exact.nan_to_num().abs().sum() < 1e-3
        error = error_of(got + 1, exact + 1) if is_tiny else error_of(got, exact)
        assert error < tolerance, f"result {at} is off by {error}"
