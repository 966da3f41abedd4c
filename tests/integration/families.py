"""Tiny random models of transformers' families, and a step of one with and without the patch."""

import copy
import warnings
from contextlib import suppress

import torch
import transformers

import phi

VOCABULARY = 160
_SMALL = {
    "vocab_size vocab_size_per_layer_input": VOCABULARY,
    "hidden_size n_embd d_model emb_dim embed_dim embedding_size word_embed_proj_dim dim lru_width": 64,
    "input_embedding_size output_embedding_size pooler_hidden_size": 64,
    "intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff": 96,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 32,
    "intermediate_size_mlp dense_intermediate_size moe_shared_expert_intermediate_size": 32,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": 2,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim d_head d_kv v_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank global_head_dim": 16,
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input index_head_dim": 16,
    "qk_rope_head_dim rotary_dim state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num": 4,
    "linear_num_key_heads linear_num_value_heads mamba_n_heads index_n_heads": 4,
    "num_experts_per_tok moe_k moe_topk top_k_experts": 2,
    "n_group topk_group first_k_dense_replace n_groups mamba_n_groups": 1,
    "pad_token_id num_kv_shared_layers": 0,
    "bos_token_id eos_token_id decoder_start_token_id": 1,
    "max_position_embeddings n_positions": 128,
}
_SMALL = {name: value for names, value in _SMALL.items() for name in names.split()}


def _shrunk(config, changes):
    stored = config.to_dict()
    given = {name: value for name, value in (_SMALL | changes).items() if type(stored.get(name)) is int}
    given |= {name: 0.0 for name, value in stored.items() if type(value) is float and "drop" in name}
    given |= {name: value for name, value in changes.items() if name in stored}
    if "kv_lora_rank" in given:
        given |= {"num_key_value_heads": 4}
        given.pop("head_dim", None)
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PretrainedConfig):
            given[name] = _shrunk(part, changes).to_dict()
    return type(config)(**given)


def tiny(family, kind=transformers.AutoModelForCausalLM, **changes):
    """Its norms' weights are not ones, and its biases are not zeros."""
    config = _shrunk(transformers.AutoConfig.for_model(family), changes)
    with torch.device("meta"):
        size = sum(each.numel() for each in kind.from_config(copy.deepcopy(config)).parameters())
    if size > 30_000_000:
        raise ValueError(f"it has {size:,} params")
    torch.manual_seed(0)
    model = kind.from_config(config).float().train()
    with torch.no_grad():
        for param in model.parameters():
            param.add_(torch.randn_like(param), alpha=0.2 if param.ndim == 1 else 0.03)
    return model


def any_tiny(family):
    """None if none of a few sizes gives a model that trains."""
    for changes in ({}, {"num_hidden_layers": 4}, {"num_key_value_heads": 4}, {"num_hidden_layers": 8}):
        with suppress(Exception):
            model = tiny(family, **changes)
            loss, gradients = step(model, {"input_ids": (ids := batch()["input_ids"]), "labels": ids})
            if all(each.isfinite().all() for each in (loss, *gradients.values())):
                return model
    return None


def batch(tokens=12, device="cpu"):
    """With padding, ignored labels, and positions that differ by row."""
    ids = torch.randint(2, VOCABULARY, (2, tokens), generator=torch.Generator().manual_seed(tokens))
    mask = torch.arange(tokens) < torch.tensor([[tokens], [tokens - 3]])
    labels = ids.masked_fill(~mask | (torch.arange(tokens) < 2), -100)
    positions = torch.arange(tokens) + torch.tensor([[0], [5]])
    given = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels, "position_ids": positions}
    return {name: each.to(device) for name, each in given.items()}


def step(model, inputs):
    """The loss, and each gradient."""
    model.zero_grad()
    torch.manual_seed(1)
    loss = model(**inputs).loss
    loss.backward()
    return loss.detach(), {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_same_step(found, expected, tolerance=2e-4):
    """A gradient that cancels, as that of a key's bias does, is held to the size of the largest."""
    assert found[0].dtype is expected[0].dtype
    torch.testing.assert_close(found[0], expected[0], rtol=tolerance, atol=0)
    assert found[1].keys() == expected[1].keys()
    floor = 1e-3 * max(each.norm() for each in expected[1].values())
    for name, wanted in expected[1].items():
        assert (found[1][name].float() - wanted).norm() <= tolerance * max(wanted.norm(), floor), name


_KINDS = {"rms_norm": "norm", "layer_norm": "norm", "swiglu": "mlp", "geglu": "mlp", "rope": "rope"}
_KINDS |= {"rms_norm_rope": "rope"}
_KINDS |= {"add_rms_norm": "add", "dropout_add_layer_norm": "add"}
_KINDS |= {"cross_entropy": "loss", "linear_cross_entropy": "loss"}


def traced_step(model, inputs):
    """Also the kinds of layer that have really run on phi."""
    with phi.trace() as trace, warnings.catch_warnings():
        warnings.simplefilter("ignore", phi.PatchWarning)
        result = step(model, inputs)
    return result, {_KINDS[event.op] for event in trace.events if event.op in _KINDS}
