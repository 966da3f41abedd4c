"""PEFT's LoRA layers under `phi.patch`, against their own code and against float64."""

import copy
import pickle

import peft
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils import checkpoint

import phi
from phi.patching.layers import low_rank
from tests.integration.training import DEVICE

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def adapted(dtype=F32, bias=True, widths=(72, 40), config=None, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"target_modules": ["0"], "lora_alpha": 24, "init_lora_weights": False} | (config or {}))
    return peft.get_peft_model(nn.Sequential(nn.Linear(*widths, bias=bias)).to(DEVICE, dtype), config, **options)


def pair(*arguments, **options):
    original = adapted(*arguments, **options)
    patched = copy.deepcopy(original)
    assert [item.kind for item in phi.patch(patched).patched] == ["lora"]
    return patched, original


def layer_of(model):
    return model.base_model.model[0]


def rows(dtype=F32, dims=(3, 50, 72)):
    values = torch.randn(dims, generator=torch.Generator().manual_seed(1)).bfloat16()
    return values.to(DEVICE, dtype).requires_grad_()


def results(model, x, call=lambda model, x: model(x)):
    """The output, and the gradients of the input and of each trained parameter."""
    torch.manual_seed(2)
    out = call(model, x)
    inputs = [each for each in (x, *model.parameters()) if each.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, inputs, rows(out.dtype, out.shape), materialize_grads=True)]


def runs_on_phi(model, x):
    return "LowRank" in type(model(x).grad_fn).__name__


def errors(found, exact):
    return [((each.double() - wanted).norm() / wanted.norm()).item() for each, wanted in zip(found, exact, strict=True)]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rank", [1, 8])
@pytest.mark.parametrize(
    ("dtype", "widens_adapter", "autocast"),
    [
        (F32, True, None),
        (BF16, True, None),
        (BF16, False, None),
        (BF16, True, BF16),
        (F32, True, BF16),
        (F32, True, F16),
    ],
    ids=str,
)
def test_it_is_as_accurate_as_its_own_code(dtype, widens_adapter, autocast, rank, bias):
    patched, original = pair(dtype, bias, config={"r": rank, "bias": "all"}, autocast_adapter_dtype=widens_adapter)
    exact = results(copy.deepcopy(original).double(), rows(torch.float64))
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        assert runs_on_phi(patched, rows(dtype))
        found, expected = results(patched, rows(dtype)), results(original, rows(dtype))
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    floor = 2**-15 if dtype is BF16 else 1e-6
    assert all(
        ours <= max(1.5 * its, floor) for ours, its in zip(*map(errors, (found, expected), [exact] * 2), strict=True)
    )


def saved_bytes(model):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda _: None):
        model(rows(BF16, (4096, 512)))
    return sum(sizes)


def test_a_frozen_first_matrix_keeps_no_input():
    patched, _ = pair(BF16, widths=(512, 8))
    layer_of(patched).lora_A.requires_grad_(False)
    assert saved_bytes(patched) < 0.1 * rows(BF16, (4096, 512)).nbytes


def test_a_bfloat16_layer_keeps_no_float32_copy_of_its_input():
    patched, original = pair(BF16, widths=(512, 8))
    assert saved_bytes(patched) < 0.55 * saved_bytes(original)


@pytest.mark.parametrize("dims", [(0, 72), (2, 0, 72), (1, 72), (2, 3, 4, 72), (72,)], ids=str)
@pytest.mark.parametrize("needs_grad", [False, True])
def test_any_batch(dims, needs_grad):
    (patched, original), x = pair(BF16), rows(BF16, dims).requires_grad_(needs_grad)
    doubled = [results(model, x, lambda model, x: model(x).mul_(2)) for model in (patched, original)]
    torch.testing.assert_close(*doubled, atol=0.04, rtol=0.02)


def selectively(model, x):
    products = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = lambda: checkpoint.create_selective_checkpoint_contexts(products)  # noqa: E731
    return checkpoint.checkpoint(model, x, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("call", [lambda model, x: model(x), selectively], ids=["plainly", "checkpointed"])
def test_dropout_is_torchs(call):
    patched, original = pair(config={"lora_dropout": 0.3})
    assert runs_on_phi(patched, rows())
    torch.testing.assert_close(results(patched, rows(), call), results(original, rows()), atol=1e-4, rtol=1e-4)
    assert torch.equal(patched.eval()(rows()), patched(rows()))


def test_a_pass_without_grad_drops_the_same_elements():
    """A reentrant checkpoint takes its value from that pass, and its gradient from another."""
    patched, _ = pair(BF16, config={"lora_dropout": 0.3})
    torch.manual_seed(2)
    with torch.no_grad():
        out = patched(rows(BF16))
    assert torch.equal(out, results(patched, rows(BF16))[0])


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_second_derivatives(dtype):
    def penalty(model, x):
        firsts = torch.autograd.grad(
            model(x).sin().sum(), (x, layer_of(model).lora_B.default.weight), create_graph=True
        )
        return sum(each.float().square().mean() for each in firsts)

    found, expected = (results(model, rows(dtype), penalty) for model in pair(dtype))
    assert max(errors(found, expected)) < (1e-5 if dtype is F32 else 0.03)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_batch_of_upstream_gradients(dtype):
    def gradients(model):
        out = model(x := rows(dtype))
        inputs = [each for each in (x, *model.parameters()) if each.requires_grad]
        return torch.autograd.grad(out, inputs, rows(dtype, (2, *out.shape)), is_grads_batched=True)

    assert max(errors(*map(gradients, pair(dtype, config={"bias": "all"})))) < (1e-5 if dtype is F32 else 0.01)


def test_a_first_call_under_fake_tensors_leaves_none_behind():
    (patched, original), x = pair(BF16), rows(BF16)
    low_rank._selector.cache_clear()
    with FakeTensorMode(allow_non_fake_inputs=True):
        patched(x)
    assert max(errors(results(patched, x), results(original, x))) < 0.01


def second_adapter(model, active):
    torch.manual_seed(3)
    model.add_adapter("other", peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False))
    model.base_model.set_adapter(active)


def doubling(module):
    module.register_forward_hook(lambda *call: 2 * call[-1])


# Each with whether phi still runs the layer.
CHANGES = {
    "another scale": (lambda model: layer_of(model).set_scale("default", 0.25), True),
    "another adapter": (lambda model: second_adapter(model, "other"), True),
    "a frozen first matrix": (lambda model: layer_of(model).lora_A.requires_grad_(False), False),
    "a frozen second matrix": (lambda model: layer_of(model).lora_B.requires_grad_(False), True),
    "two adapters": (lambda model: second_adapter(model, ["default", "other"]), False),
    "merged": (lambda model: model.merge_adapter(), False),
    "disabled": (lambda model: model.disable_adapter_layers(), False),
    "a trained base": (lambda model: layer_of(model).base_layer.requires_grad_(), False),
    "a hook on the base": (lambda model: doubling(layer_of(model).base_layer), False),
    "a hook on a matrix": (lambda model: doubling(layer_of(model).lora_A.default), False),
    "a hook on the dropout": (lambda model: doubling(layer_of(model).lora_dropout.default), False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_it_follows_a_change_after_the_patch(name):
    (patched, original), (change, stays_on_phi) = pair(), CHANGES[name]
    change(patched), change(original)
    assert runs_on_phi(patched, rows()) == stays_on_phi
    torch.testing.assert_close(results(patched, rows()), results(original, rows()), atol=1e-4, rtol=1e-4)


def test_a_scale_that_changes_in_every_step():
    patched, original = pair()
    for step in range(40):
        for model in (patched, original):
            layer_of(model).set_scale("default", 1 + step)
        torch.testing.assert_close(patched(rows()), original(rows()), atol=1e-3, rtol=1e-4)


def test_it_comes_back_after_a_pass_without_the_adapter_and_in_copies():
    patched, _ = pair()
    with patched.disable_adapter():
        assert torch.equal(patched(rows()), layer_of(patched).base_layer(rows()))
    assert runs_on_phi(patched, rows())
    assert runs_on_phi(copy.deepcopy(patched), rows())
    assert runs_on_phi(pickle.loads(pickle.dumps(patched.base_model.model)), rows())


@pytest.mark.parametrize("config", [{"use_dora": True}, {"lora_bias": True, "init_lora_weights": True}], ids=str)
def test_variants_are_left_alone(config):
    report = phi.patch(adapted(config=config))
    assert (report.patched, [item.kind for item in report.skipped]) == ([], ["lora"])


@pytest.mark.parametrize("more", [lambda out, x: out.clamp(max=1e9), lambda out, x: out + 1e-3, lambda out, x: out + x])
def test_a_layer_that_does_more_is_left_alone(more):
    class Other(peft.tuners.lora.Linear):
        def forward(self, x):
            return more(super().forward(x), x)

    layer_of(model := adapted(widths=(24, 24))).__class__ = Other
    assert phi.patch(model).patched == []


@pytest.mark.parametrize("widths", [(1, 1), (1, 5), (5, 1)], ids=str)
def test_layers_of_one_feature(widths):
    found, expected = (results(model, rows(BF16, (3, widths[0]))) for model in pair(BF16, widths=widths))
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0.02)
