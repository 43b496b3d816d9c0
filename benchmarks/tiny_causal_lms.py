"""Tiny random versions of the causal language models of transformers."""

from contextlib import suppress

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

LARGEST = 8_000_000
SIZES = {
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size": 97,
    "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim": 32,
    "embedding_dim lru_width attention_hidden_size input_embedding_size output_embedding_size": 32,
    "intermediate_size ffn_dim d_ff dff n_inner d_inner decoder_ffn_dim encoder_ffn_dim": 32,
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size moe_intermediate_size": 32,
    "shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 32,
    "moe_shared_expert_intermediate_size prefix_dense_intermediate_size": 32,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads": 4,
    "encoder_attention_heads num_key_value_heads num_kv_heads num_decoder_attention_heads": 4,
    "linear_num_key_heads linear_num_value_heads linear_num_heads num_encoder_attention_heads": 4,
    "head_dim d_head d_kv kv_channels v_head_dim linear_key_head_dim linear_value_head_dim": 8,
    "swa_head_dim global_head_dim linear_head_dim hidden_size_per_layer_input": 8,
    "kv_lora_rank q_lora_rank mamba_d_state state_size ssm_state_size": 8,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim": 4,
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num": 4,
    "num_experts_per_tok moe_topk moe_k top_k_experts num_experts_per_token": 2,
    "n_group topk_group n_groups mamba_n_groups first_k_dense_replace": 1,
    "num_kv_shared_layers": 0,
    "mamba_n_heads mamba_num_heads n_mamba_heads": 4,
    "mamba_d_head mamba_head_dim": 16,
    "mamba_d_ssm": 64,
    "mamba_chunk_size chunk_size sliding_window attention_chunk_size": 8,
}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers"
PER_LAYER = "layer_types mlp_layer_types layers_block_type no_rope_layers indexer_types"
SPECIAL = {
    "big_bird": {"block_size": 4, "num_random_blocks": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "mamba2": {"head_dim": 16},
    "roc_bert": {"shape_vocab_size": 9, "pronunciation_vocab_size": 9},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "attention_head_size": 8},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 16, "mamba_headdim": 16},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
    "xlm": {"causal": True},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
}


def shrunk(config):
    """The settings that make a config tiny, its sub-configs included."""
    given, changes = config.to_dict(), {}
    for names, size in SIZES.items():
        changes |= {n: size for n in names.split() if type(given.get(n)) is int and given[n]}
    for name in ("num_key_value_heads", "head_dim"):
        if name in given and given[name] is None:
            changes[name] = 4 if name == "num_key_value_heads" else 8
    if "qk_rope_head_dim" in changes:
        changes.pop("head_dim", None)
    changes |= {name: 2 for name in DEPTHS.split() if type(given.get(name)) is int}
    for name in PER_LAYER.split():
        if isinstance(kinds := given.get(name), list) and kinds:
            distinct = list(dict.fromkeys(kinds))
            changes[name] = [distinct[0], distinct[-1]]
    for name, value in given.items():
        if name.endswith(("token_id", "_index")) and type(value) is int and value >= 97:
            changes[name] = 1
        if name in config.sub_configs and isinstance(getattr(config, name), PreTrainedConfig):
            changes[name] = value | shrunk(getattr(config, name))
    if isinstance(given.get("intermediate_size"), list):
        changes["intermediate_size"] = 32
    if given.get("per_layer_config"):
        changes["per_layer_config"] = {}
    if given.get("activation_sparsity_pattern"):
        changes["activation_sparsity_pattern"] = [0.95, 0.0]
    return changes | {"is_decoder": True} if "is_decoder" in given else changes


def tiny(model_type, **options):
    config = AutoConfig.for_model(model_type)
    changes = shrunk(config) | SPECIAL.get(model_type, {})
    config = AutoConfig.for_model(model_type, **changes)
    with torch.device("meta"), suppress(NotImplementedError):
        size = sum(p.numel() for p in AutoModelForCausalLM.from_config(config).parameters())
        if size > LARGEST:
            raise ValueError(f"still has {size} parameters")
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options).eval()
