"""A config's architecture with narrow random weights."""

from typing import Any

_VOCABULARY = 97
_MOST_PARAMETERS = 20_000_000
_SIZES = {
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size": _VOCABULARY,
    "encoder_hash_byte_group_vocab ngram_vocab_size_base": _VOCABULARY,
    "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim": 32,
    "embedding_dim lru_width attention_hidden_size input_embedding_size output_embedding_size": 32,
    "intermediate_size ffn_dim d_ff dff n_inner d_inner decoder_ffn_dim encoder_ffn_dim": 32,
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size moe_intermediate_size": 32,
    "shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 32,
    "moe_shared_expert_intermediate_size prefix_dense_intermediate_size": 32,
    "mlp_only_intermediate_size hidden_size_global ple_embed_dim": 32,
    "adapter_in_dim adapter_input_size adapter_out_dim": 32,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads": 4,
    "encoder_attention_heads num_key_value_heads num_kv_heads num_decoder_attention_heads": 4,
    "linear_num_key_heads linear_num_value_heads linear_num_heads num_encoder_attention_heads": 4,
    "head_dim d_head d_kv kv_channels v_head_dim linear_key_head_dim linear_value_head_dim": 8,
    "swa_head_dim global_head_dim linear_head_dim hidden_size_per_layer_input": 8,
    "kv_lora_rank q_lora_rank mamba_d_state state_size ssm_state_size": 8,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim": 4,
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num": 4,
    "num_experts_per_tok moe_topk moe_k top_k_experts num_experts_per_token": 2,
    "n_group topk_group n_groups num_expert_group mamba_n_groups first_k_dense_replace": 1,
    "num_kv_shared_layers": 0,
    "mamba_n_heads mamba_num_heads n_mamba_heads": 4,
    "mamba_d_head mamba_head_dim": 16,
    "mamba_d_ssm": 64,
    "mamba_chunk_size chunk_size sliding_window attention_chunk_size": 8,
    "local_attention_window_len index_topk indexer_budget": 8,
    "max_source_positions": 16,
}
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers"
_DEPTHS += " encoder_layers num_encoder_layers"
_PER_LAYER = "layer_types mlp_layer_types layers_block_type no_rope_layers indexer_types"
_SPECIAL: dict[str, dict[str, Any]] = {
    "big_bird": {"block_size": 4, "num_random_blocks": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "mamba2": {"head_dim": 16},
    "roc_bert": {"shape_vocab_size": 9, "pronunciation_vocab_size": 9},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "attention_head_size": 8},
    "zamba": {
        "num_hidden_layers": 3,
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
    },
    "zamba2": {
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
        "mamba_headdim": 16,
        "hybrid_layer_ids": [1],
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    # A random patcher's entropies lie on both sides of this, so patches vary in length.
    "blt": {"patching_threshold": 4.1},
    "dory": {  # Its settings count a layer's attention and its MLP apart.
        "num_hidden_layers": 8,
        "n_input_layers": 2,
        "n_recurrent_layers": 4,
        "n_output_layers": 2,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"] * 2,
    },
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "index_layers": [1],
        "kv_source_layers": [0, 1, 1],
        "mlp_only_layers": [0],
        "head_dim": 16,  # Its keys are rounded in blocks of 16.
        "index_num_heads": 2,
        # An indexer drops keys only in a row that is longer than its budget.
        "index_topk": 4,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
        "index_pool_size": 8,
        "index_compression": 2,
    },
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
}


def _narrowed(config: Any) -> dict[str, Any]:
    """A config's settings with every size made small, those of its sub-configs included."""
    given, changes = config.to_dict(), dict[str, Any]()
    for names, size in _SIZES.items():
        changes |= {n: size for n in names.split() if type(given.get(n)) is int and given[n]}
    for name, size in (("num_key_value_heads", 4), ("head_dim", 8)):
        if name in given and given[name] is None:
            changes[name] = size
    if 0 < (given.get("num_key_value_heads") or 0) < (given.get("num_attention_heads") or 0):
        changes["num_key_value_heads"] = 2  # Grouped heads stay grouped.
    if "qk_rope_head_dim" in changes:
        changes |= {"head_dim": 4, "qk_head_dim": 8} if "qk_head_dim" in given else {}
    per_layer = {name: given.get(name) for name in _PER_LAYER.split()}
    kinds = {n: list(dict.fromkeys(v)) for n, v in per_layer.items() if isinstance(v, list) and v}
    depth = max([2, *map(len, kinds.values())])  # One layer of each kind.
    changes |= {name: depth for name in _DEPTHS.split() if type(given.get(name)) is int}
    changes |= {name: (each + each[-1:] * depth)[:depth] for name, each in kinds.items()}
    old_depth = getattr(config, "num_hidden_layers", 0)
    for name, value in given.items():
        if isinstance(value, list) and len(value) == old_depth > 3 and name not in changes:
            changes[name] = value[:depth]  # Some other setting for each layer.
        if name.endswith(("token_id", "_index")) and value is not None:
            ids = value if isinstance(value, list) else [value]
            changes |= {name: 1} if any(type(n) is int and n >= _VOCABULARY for n in ids) else {}
        if name in config.sub_configs and hasattr(getattr(config, name), "to_dict"):
            changes[name] = _narrowed(getattr(config, name))
    if isinstance(given.get("intermediate_size"), list):
        changes["intermediate_size"] = 32
    if given.get("per_layer_config"):
        changes["per_layer_config"] = {}
    if given.get("ple_layer_ids"):  # These count from 1, and must name linear attention.
        changes["ple_layer_ids"] = [changes["layer_types"].index("linear_attention") + 1]
    if given.get("activation_sparsity_pattern"):
        changes["activation_sparsity_pattern"] = [0.95, 0.0]
    if rotary := given.get("rope_parameters"):  # Some hold one factor for each pair of features.
        changes["rope_parameters"] = {
            n: v[:4] if isinstance(v, list) else v for n, v in rotary.items()
        }
    given.pop("quantization_config", None)
    return {**given, **changes, **_SPECIAL.get(config.model_type, {})}


def tiny_model(auto: Any, config: Any, **options: Any) -> Any:
    """`auto` is one of transformers' Auto classes. The same config gives the same weights."""
    import torch

    if config.model_type == "gemma3n":  # Its vision tower needs timm, and text never reaches it.
        config = config.text_config
    narrow = type(config).from_dict(_narrowed(config))
    with torch.device("meta"):
        size = sum(p.numel() for p in auto.from_config(narrow, **options).parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"its config has sizes that are unknown here, and leave {size} parameters")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return auto.from_config(narrow, dtype=torch.float32, **options).eval()
