"""A patched model of transformers under PEFT, `Trainer`, checkpointing, the compiler and two ranks."""

import copy
import math
import pickle

import peft
import pytest
import torch
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import phi
from tests.integration.families import VOCABULARY, assert_same_step, batch, step, tiny, traced_step
from tests.integration.training import DEVICE
from tests.support import fresh_python

ALL = {"norm", "add", "mlp", "rope", "loss"}


def pair(family="qwen3", device=DEVICE, **options):
    original = tiny(family).to(device)
    phi.patch(patched := copy.deepcopy(original), **options)
    return patched, original


@pytest.mark.parametrize("as_count", [int, torch.tensor])
def test_micro_batches_share_their_count(as_count):
    patched, original = (tiny("llama", vocab_size=8).to(DEVICE) for _ in range(2))
    phi.patch(patched)
    ids = torch.arange(16, device=DEVICE).view(2, 8) % 8
    labels = ids.masked_fill(torch.arange(16, device=DEVICE).view(2, 8) < 7, -100)
    for model in (patched, original):
        torch.nn.init.zeros_(model.lm_head.weight)
    losses = [patched(ids[[at]], labels=labels[[at]], num_items_in_batch=as_count(8)).loss for at in (0, 1)]
    assert [each.item() for each in losses] == pytest.approx([0.2599, 1.8195], abs=1e-4)
    sum(losses).backward()
    original(ids, labels=labels).loss.backward()
    torch.testing.assert_close(patched.lm_head.weight.grad, original.lm_head.weight.grad)


def test_the_other_ways_to_call_it():
    (patched, original), inputs = pair(), batch(device=DEVICE)
    shifted = {"shift_labels": inputs["labels"].flip(1)}
    assert_same_step(step(patched, inputs | shifted), step(original, inputs | shifted))
    loss, logits, *_ = patched(**inputs, return_dict=False)
    assert (logits, patched(**inputs)[1]) == (None, None)
    torch.testing.assert_close(loss, original(**inputs).loss)
    assert patched(**inputs | {"labels": torch.full_like(inputs["labels"], -100)}).loss.isnan()
    found, expected = (each(**inputs, output_hidden_states=True).hidden_states for each in (patched, original))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    prompt = {"input_ids": inputs["input_ids"][:, :5], "max_new_tokens": 8, "do_sample": False}
    assert torch.equal(*(each.eval().generate(**prompt) for each in (patched, original)))


def test_a_loss_function_of_ones_own_gets_real_logits():
    patched, _ = pair()
    patched.loss_function = lambda logits, **_: logits.sum() if type(logits) is torch.Tensor else None
    with pytest.warns(phi.PatchWarning, match="has been given a loss_function"):
        assert patched(**batch(device=DEVICE)).loss is not None


def test_copies_and_saved_models(tmp_path):
    (patched, original), inputs = pair(device="cpu"), batch()
    loss = patched(**inputs).loss.item()
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert traced_step(twin, inputs)[1] == ALL
        torch.nn.init.zeros_(twin.lm_head.weight)
        assert twin(**inputs).loss.item() == pytest.approx(math.log(VOCABULARY))
    assert patched(**inputs).loss.item() == loss

    patched.save_pretrained(tmp_path / "patched"), original.save_pretrained(tmp_path / "original")
    files = [{each.name: each.read_bytes() for each in (tmp_path / name).iterdir()} for name in ("patched", "original")]
    assert files[0] == files[1]
    script = "import sys, transformers as t; print(type(t.AutoModelForCausalLM.from_pretrained(sys.argv[1])).__name__)"
    assert fresh_python("-c", f"{script}; assert 'phi' not in sys.modules", tmp_path / "patched").stdout.split() == [
        "Qwen3ForCausalLM"
    ]


def test_resizing_the_vocabulary():
    (patched, original), inputs = pair(), batch(device=DEVICE)
    for model in (patched, original):
        torch.manual_seed(0)
        model.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    phi.patch(patched)
    found, kinds = traced_step(patched, inputs)
    assert_same_step(found, step(original, inputs))
    assert kinds == ALL


LORA = {
    "the layers": {"target_modules": "all-linear"},
    "the head": {"target_modules": ["lm_head", "q_proj", "up_proj"]},
    "a saved head": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "post_attention_layernorm"]},
}


@pytest.mark.parametrize("order", ["patch first", "LoRA first"])
@pytest.mark.parametrize("name", LORA)
def test_lora(name, order):
    def with_lora(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **LORA[name]))

    (patched, original), inputs = pair(only=None if order == "patch first" else []), batch(device=DEVICE)
    patched, original = with_lora(patched), with_lora(original)
    if order == "LoRA first":
        assert [item.kind for item in phi.patch(patched).skipped if item.kind == "loss"] == ["loss"] * ("head" in name)
    found, kinds = traced_step(patched, inputs)
    assert_same_step(found, step(original, inputs))
    assert kinds >= {"norm", "mlp", "rope"}
    assert ("loss" in kinds) == ("head" not in name)
    merged = (each.merge_and_unload().eval()(**inputs).logits for each in (patched, original))
    torch.testing.assert_close(*merged, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    (patched, original), inputs, calls = pair(), batch(device=DEVICE), []
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    patched.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(None))
    found, kinds = traced_step(patched, inputs)
    assert_same_step(found, step(original, inputs))
    assert (kinds, len(calls)) == (ALL, 2)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_compiled_whole(family):
    (patched, original), inputs = pair(family), batch(140, DEVICE) | {"use_cache": False}
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend="aot_eager" if DEVICE == "cpu" else "inductor")
    found, kinds = traced_step(patched, inputs)
    assert_same_step(found, step(original, inputs))
    assert "loss" in kinds
    assert patched(**inputs).logits is None


def test_compiled_again_after_eager_calls_and_for_new_lengths():
    patched, original = pair("granite")
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    for tokens in (140, 150, 12):
        inputs = batch(tokens, DEVICE) | {"use_cache": False}
        for each in (compiled, patched):
            torch.testing.assert_close(each(**inputs).loss, original(**inputs).loss)


def test_compiled_whole_with_a_loss_module():
    original, inputs = tiny("bert", transformers.AutoModelForMaskedLM).to(DEVICE), batch(device=DEVICE)
    phi.patch(patched := copy.deepcopy(original))
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_same_step(step(patched, inputs), step(original, inputs))


def test_layers_that_are_compiled_one_by_one_share_their_code():
    (patched, original), inputs, graphs = pair(), batch(device=DEVICE) | {"use_cache": False}, []
    torch.compiler.reset()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for layer in patched.model.layers:
        layer.compile(fullgraph=True, backend=backend)
    assert_same_step(step(patched, inputs), step(original, inputs))
    assert len(graphs) == 1


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize("bf16", [False, True])
def test_trainer(tmp_path, bf16):
    ids, logs = torch.randint(VOCABULARY, (16, 10)), []
    labels = ids.masked_fill(torch.arange(10) < torch.randint(9, (16, 1)), -100)
    data = [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1, "bf16": bf16}
    options |= {"use_cpu": DEVICE == "cpu", "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    for model in pair():
        arguments = transformers.TrainingArguments(str(tmp_path), max_steps=4, learning_rate=1e-3, **options)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, compute_metrics=lambda found: {"top": found.predictions.max()}
        )
        with phi.trace() as trace:
            trainer.train()
        assert any(event.op == "cross_entropy" for event in trace.events) == (not logs)
        steps = [each[key] for each in trainer.state.log_history[:4] for key in ("loss", "grad_norm")]
        logs.append([*steps, *map(trainer.evaluate(data).get, ("eval_loss", "eval_top"))])
        phi.unpatch(model)  # under Accelerate's own forward
        assert traced_step(model.train(), batch(device=DEVICE))[1] == set()
    assert logs[0] == pytest.approx(logs[1], rel=3e-2 if bf16 else 1e-3)


def step_on_ranks(how, order):
    """On one batch, whose mean over the ranks is itself. Gives the kinds that ran, before and after `unpatch`."""
    original = tiny("qwen3", tie_word_embeddings="tied" in how, vocab_size=1200 if "tied" in how else VOCABULARY)
    phi.patch(model := copy.deepcopy(original), only=None if order == "patch first" else [])
    wrapped, inputs = model, batch(140)
    if how.startswith("DDP"):
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    elif how == "a head sharded by vocabulary":
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        parallelize_module(model.lm_head, mesh, ColwiseParallel(output_layouts=Replicate()))
    else:
        for each in (*model.model.layers, *[model.lm_head] * (how == "FSDP2, with the head apart"), model):
            fully_shard(each)
    if order != "patch first":
        phi.patch(wrapped)
    (loss, gradients), kinds = traced_step(wrapped, inputs)
    whole = {name.removeprefix("module."): getattr(x, "full_tensor", x.clone)() for name, x in gradients.items()}
    assert_same_step((loss, whole), step(original, inputs))
    phi.unpatch(wrapped)
    return kinds, traced_step(wrapped, inputs)[1]


@pytest.mark.parametrize("order", ["patch first", "wrap first"])
@pytest.mark.parametrize(
    "how", ["DDP", "DDP, tied", "FSDP2", "FSDP2, tied", "FSDP2, with the head apart", "a head sharded by vocabulary"]
)
def test_on_two_ranks(on_two_ranks, how, order):
    assert list(on_two_ranks(step_on_ranks, how, order)) == [(ALL - {"loss"} if "head" in how else ALL, set())] * 2
