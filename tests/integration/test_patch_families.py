"""`phi.patch` on transformers' models, against the same models without it."""

import collections
import copy
import warnings

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import phi
from tests.integration.families import any_tiny, assert_same_step, batch, step, tiny, traced_step
from tests.integration.training import DEVICE

_ALL = {"norm", "add", "mlp", "rope", "loss"}
# What must run on phi in each. Without "add" no residual add comes just before a norm.
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "granite"), _ALL),
    "qwen3_moe": _ALL - {"mlp"},
    "olmo2": _ALL - {"add"},
    "gpt2": {"norm", "loss"},
    "gpt_neox": {"norm", "rope", "loss"},
    "bert": {"norm", "add", "loss"},
    "vit": {"norm", "add"},
}
_KINDS = {"bert": transformers.AutoModelForMaskedLM, "vit": transformers.AutoModelForImageClassification}
_CHANGES = {
    "vit": {"image_size": 32, "patch_size": 8},
    "gemma2": {"final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 4.0, "residual_multiplier": 0.3},
    "qwen3_moe": {"output_router_logits": True},
}


def pair(family):
    original = tiny(family, _KINDS.get(family, transformers.AutoModelForCausalLM), **_CHANGES.get(family, {}))
    patched = copy.deepcopy(original.to(DEVICE))
    phi.patch(patched)
    return patched, original


def inputs_of(family, tokens=12):
    if family == "vit":
        return {"pixel_values": torch.randn(2, 3, 32, 32).to(DEVICE), "labels": torch.tensor([0, 1], device=DEVICE)}
    return batch(tokens, DEVICE)


@pytest.fixture(autouse=True)
def _in_chunks(monkeypatch):
    for name in ("_CHUNK_ON_A_CPU", "_CHUNK_ON_A_GPU"):
        monkeypatch.setattr(phi.nn.linear_loss, name, (10, 1 << 20))


@pytest.mark.filterwarnings("error::phi.PatchWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_every_gradient(family):
    (patched, original), inputs = pair(family), inputs_of(family)
    found, kinds = traced_step(patched, inputs)
    assert kinds == FAMILIES[family]
    assert_same_step(found, step(original, inputs))
    assert (patched(**inputs).logits is None) == ("loss" in kinds)
    torch.testing.assert_close(*(each.eval()(**inputs).logits for each in (patched, original)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_fifty_steps(family):
    batches, curves = [inputs_of(family, tokens) for tokens in (12, 9, 15)], []
    for model, kind in zip(pair(family), (phi.optim.AdamW, torch.optim.AdamW), strict=True):
        optimizer, losses = kind(model.parameters(), lr=1e-3, eps=1e-5), []
        for at in range(50):
            losses.append(step(model, batches[at % 3])[0].item())
            optimizer.step()
        curves.append(losses)
    assert curves[0] == pytest.approx(curves[1], rel=2e-3, abs=1e-4)
    assert curves[0][48] < 0.9 * curves[0][0]


@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "olmo2", "gpt_neox", "bert"])
def test_half_precision_is_as_accurate_as_without_the_patch(family, precision):
    (patched, original), inputs = pair(family), inputs_of(family)
    exact = torch.cat([each.flatten() for each in step(original, inputs)[1].values()])
    errors, dtypes = [], []
    for model in (patched, original):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "autocast"):
            (loss, found), kinds = traced_step(model if precision == "autocast" else model.bfloat16(), inputs)
            dtypes.append([each.dtype for each in (loss, *model(**inputs, output_hidden_states=True).hidden_states)])
        assert kinds == (FAMILIES[family] if model is patched else set())
        errors.append((torch.cat([each.flatten() for each in found.values()]) - exact).norm())
    assert dtypes[0] == dtypes[1]
    assert errors[0] < 1.25 * errors[1]


def test_no_causal_family_is_patched_wrongly(record_property):
    counts, wrong, ids = collections.Counter(), [], batch()["input_ids"]
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with warnings.catch_warnings(action="ignore"):
            if (model := any_tiny(family)) is None:
                counts["not built"] += 1
                continue
            expected = step(model, {"input_ids": ids, "labels": ids})
            report = phi.patch(model)
            try:
                found, kinds = traced_step(model, {"input_ids": ids, "labels": ids})
                assert_same_step(found, expected)
            except Exception as error:
                wrong.append(f"{family}: {error!r:.200}")
                continue
        ran = {"norm" if kind == "add" else kind for kind in kinds}
        counts.update(["built", *ran, *(f"{kind} skipped" for kind in {x.kind for x in report.skipped} - ran)])
    record_property("summary", f"Causal families: {dict(sorted(counts.items()))}; wrong: {len(wrong)}")
    assert wrong == []
    least = {"norm": 134, "mlp": 63, "rope": 83, "loss": 112}
    assert {kind: counts[kind] for kind in least if counts[kind] < least[kind]} == {}
