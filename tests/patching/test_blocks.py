"""What is fused across a block's statements, and when it must not be."""

import importlib.util

import pytest
import torch
from torch import nn

from tests.patching.models import WIDTH, Attention, Model, assert_as_before, patched_copy, randomised, tokens

_FILE = """
import torch
from torch import nn
from tests.patching.models import WIDTH, turn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.f, self.g = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.other = nn.LayerNorm(WIDTH)

    def forward(self, x):
        x = x * 1
        {}
"""
_ROTATED = "cos = sin = x[:, 0].detach()"
# Each body, with an op that must run, and one that must not.
BODIES = {
    "after the add": (["return self.norm(x + self.f(x))"], "add_rms_norm", "rms_norm"),
    "with a copy of the name": (["x = x + self.f(x)", "r = x", "x = self.norm(x)", "return r + x"], "add_rms_norm", ""),
    "before the add": (["r = x", "x = self.norm(x)", "return r + self.f(x)"], "add_rms_norm_grad", "rms_norm_grad"),
    "in a loop": (["for _ in 1, 2:", "    x = x + self.f(x)", "    x = self.norm(x)", "return x"], "add_rms_norm", ""),
    "a broadcast term": (["return self.norm(x + self.f.bias)"], "rms_norm", "add_rms_norm"),
    "a number": (["return self.norm(x + 1)"], "rms_norm", "add_rms_norm"),
    "changed in between": (["x = x + self.f(x)", "x.mul_(2)", "return self.norm(x)"], "rms_norm", "add_rms_norm"),
    "changed in the call": (["x = x + self.f(x)", "return x.mul_(2) + self.norm(x)"], "rms_norm", "add_rms_norm"),
    "on one branch": (["x = x + self.f(x)", "return x if self.training else self.norm(x)"], "", "add_rms_norm"),
    "only the copy is used": (["r = x", "y = self.norm(x)", "return r + 1"], "rms_norm", "rms_norm_grad"),
    "rotated": (
        [_ROTATED, "q = self.norm(x)", "q, k = turn(q, x, cos, sin)", "return q + k"],
        "rms_norm_rope",
        "rms_norm",
    ),
    "rotated and kept": (
        [_ROTATED, "q = self.norm(x)", "a, k = turn(q, x, cos, sin)", "return a + k + q"],
        "rope",
        "rms_norm_rope",
    ),
    "used before it is rotated": (
        [_ROTATED, "q = self.norm(x)", "k = q * 2", "q, k = turn(q, k, cos, sin)", "return q + k"],
        "rope",
        "rms_norm_rope",
    ),
    "rotated by a param": (
        ["cos = sin = nn.Parameter(x[:, 0])", "q = self.norm(x)", "q, k = turn(q, x, cos, sin)", "return q + k"],
        "rms_norm",
        "rms_norm_rope",
    ),
    "two norms in a statement": (["x = x + self.f(x)", "return self.norm(x) + self.other(x) + x"], "layer_norm", ""),
    "projections of two values": (
        [_ROTATED, "q = self.f(x)", "x = x * 2", "k = self.g(x)", "q, k = turn(q, k, cos, sin)", "return q + k"],
        "rope",
        "",
    ),
    "a projection changed in place": (
        [_ROTATED, "q = self.f(x)", "k = self.g(x)", "q.mul_(2)", "q, k = turn(q, k, cos, sin)", "return q"],
        "rope",
        "",
    ),
}


def block_from(lines, folder):
    (path := folder / "block.py").write_text(_FILE.format("\n        ".join(lines)))
    spec = importlib.util.spec_from_file_location("block", path)
    spec.loader.exec_module(file := importlib.util.module_from_spec(spec))
    return randomised(file.Block())


@pytest.mark.parametrize("name", BODIES)
def test_bodies(name, tmp_path):
    lines, runs, does_not = BODIES[name]
    original = block_from(lines, tmp_path)
    ops = assert_as_before(patched_copy(original)[0], original, torch.randn(2, 2, 3, WIDTH))
    assert runs in ops or not runs
    assert does_not not in ops


def test_a_file_that_has_changed_since_its_import_is_not_trusted(tmp_path):
    original = block_from(["return self.norm(x + self.f(x))"], tmp_path)
    (tmp_path / "block.py").write_text(_FILE.format("return self.norm(x + self.g(x))"))
    assert assert_as_before(patched_copy(original)[0], original, torch.randn(3, WIDTH)) == ["rms_norm", "rms_norm_grad"]


def test_a_whole_model_runs_fused(place):
    original = Model(blocks=1).to(place)
    ops = assert_as_before(patched_copy(original)[0], original, ids := tokens(place), ids)
    forward = "rms_norm rms_norm_rope rms_norm_rope dropout_add_layer_norm swiglu cross_entropy"
    assert [op for op in ops if not op.endswith("_grad")] == forward.split()
    assert "add_rms_norm_grad" in ops


@pytest.mark.parametrize("child", ["first", "second", "attention.q_norm", "attention.k", "mlp.b"])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_hook_on_a_fused_child_still_runs(child, kind):
    hooks = {
        "forward_hook": lambda _, given, out: out + given[0].mean(),
        "forward_pre_hook": lambda _, given: given[0] + 1,
        "full_backward_hook": lambda _, found, given: (2 * found[0],),
    }
    original = Model(blocks=1)
    patched = patched_copy(original)[0]
    for each in (original, patched):
        getattr(each.blocks[0].get_submodule(child), f"register_{kind}")(hooks[kind])
    assert_as_before(patched, original, ids := tokens(), ids)


def test_frozen_projections_keep_no_input_and_get_no_gradient():
    original = Attention()
    for param in (original.q.weight, original.k.weight, original.v.weight, original.v.bias):
        param.requires_grad_(False)
    patched, x, table = patched_copy(original)[0], torch.randn(2, 3, WIDTH), torch.randn(1, 3, 8)
    assert_as_before(patched, original, x, table, table)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.data_ptr()), lambda _: None):
        patched(x.requires_grad_(), table, table)
    assert x.data_ptr() not in saved


def test_second_derivatives_and_torch_func():
    original, ids = Model(blocks=1), tokens()

    def derivatives(model):
        first = torch.autograd.grad(model(ids, ids)["loss"], [*model.parameters()], create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), [*model.parameters()])
        loss = lambda params: torch.func.functional_call(model, params, (ids, ids))["loss"]  # noqa: E731
        return second, torch.func.grad(loss)(dict(model.named_parameters()))

    torch.testing.assert_close(derivatives(patched_copy(original)[0]), derivatives(original), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_own_transformer(norm_first):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.1, batch_first=True, norm_first=norm_first)
    original = randomised(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
    patched, report = patched_copy(original)
    assert len(report.patched) == 4
    assert assert_as_before(patched, original, torch.randn(2, 3, WIDTH))


def test_a_backward_pass_under_autocast_after_a_forward_pass_without():
    def gradients(model):
        loss = model(tokens(), tokens())["loss"]
        with torch.autocast("cpu", torch.bfloat16):
            return torch.cat([each.flatten() for each in torch.autograd.grad(loss, [*model.parameters()])])

    found, expected = gradients(patched_copy(original := Model(blocks=1))[0]), gradients(original)
    assert (found - expected).norm() < 3e-2 * expected.norm()


def test_results_of_joined_projections_may_be_changed_in_place():
    original = Model(blocks=1)
    patched = patched_copy(original)[0]
    for each in (original, patched):
        each.blocks[0].mlp.register_forward_hook(lambda *given: given[2].mul_(2))
    assert_as_before(patched, original, ids := tokens(), ids)
