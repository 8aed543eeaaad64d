"""Tiny transformers models, from each family's default config with its sizes shrunk."""

import re

import torch
import transformers

VOCABULARY = 128
# No two sizes are equal, so that none can stand in for another.
SIZES = {
    r"(encoder_|decoder_)?(hidden_size|d_model|n_embd|n_embed|dim|embed_dim|emb_dim)": 64,
    r"embedding_size|word_embed_proj_dim|attention_hidden_size|output_hidden_size": 64,
    r"(encoder_|decoder_|dense_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?": 96,
    r"d_ff|dff|n_inner|d_inner|hidden_dim|dim_ff|feed_forward_size": 96,
    r"(moe|expert|shared|shared_expert|moe_shared_expert)_(intermediate|ffn_hidden)_size": 48,
    r"(num_)?(encoder_|decoder_)?attention_heads|num_heads|n_heads?": 4,
    r"num_key_value_heads|num_kv_heads|kv_n_heads": 2,
    r"qk_nope_head_dim|qk_rope_head_dim|rotary_dim": 8,
    r"kv_lora_rank|q_lora_rank": 24,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 4,
    r"num_experts_per_tok|moe_topk|moe_k|moe_top_k|top_k_experts|num_experts_per_token": 2,
    r"n_group|topk_group": 1,
    r"(src_|tgt_|decoder_|entity_|pronunciation_|shape_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(pad|bos|eos|sep|cls|mask|decoder_start)_token_id": 1,
    r"image_size": 32,
    r"mamba_n_heads|mamba_num_heads": 8,
    r"mamba_d_head|mamba_head_dim": 16,
    r"mamba_d_ssm": 128,
    r"(mamba_)?chunk_size|mamba_d_state|ssm_state_size|state_size": 8,
    r"n_groups|mamba_n_groups": 1,
    r"linear_(key|value)_head_dim": 16,
    r"linear_num_(key|value)_heads": 4,
    r"hidden_size_per_layer_input|laurel_rank": 8,
}
HEAD_SIZE = r"(v_|global_|attention_)?head_dim|d_kv|d_head|kv_channels|dim_head"
# What a default config leaves open, or gives in a form that is not shrunk.
NEEDS = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96, "moe_top_k": 4},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    **dict.fromkeys(
        ("gemma4_text", "gemma4_unified_text", "gemma3n_text"), {"num_kv_shared_layers": 0}
    ),
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8, "head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    **{name: {"head_dim": 16} for name in ("ministral", "hunyuan_v1_dense", "hunyuan_v1_moe")},
}
DEPTH = r"(num_)?(hidden_|encoder_|decoder_)?layers|n_layers?"


def shrunk(values, layers, head_size):
    sizes = SIZES | {HEAD_SIZE: head_size}
    depths = {v for k, v in values.items() if re.fullmatch(DEPTH, k) and isinstance(v, int)}
    small = {}
    for key, value in values.items():
        size = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, dict) and not key.startswith(("rope", "id2", "label2")):
            small[key] = value | shrunk(value, layers, head_size)
        elif isinstance(value, list) and len(value) in depths and re.search("layer|window", key):
            small[key] = (value * layers)[:layers]
        elif type(value) is int and value > 0 and re.fullmatch(DEPTH, key):
            small[key] = layers
        elif type(value) is int and value > 0 and size:
            small[key] = size
    if "per_layer_config" in values:
        small["per_layer_config"] = None
    if values.get("use_cache"):
        small["use_cache"] = False
    if values.get("num_key_value_heads", 0) == values.get("num_attention_heads"):
        small["num_key_value_heads"] = 4
    if any(
        part in values.get("model_type", "") for part in ("2_vl_text", "2_5_vl_text", "glm4v_text")
    ):
        size = small.get("head_dim", 16) // 2
        sections = {"mrope_section": [size - 4, 2, 2], "partial_rotary_factor": 1.0}
        small["rope_parameters"] = values["rope_parameters"] | sections
    if "qk_rope_head_dim" in small:
        small.pop("head_dim", None)
    small.pop("num_hidden_layers" if "encoder_layers" in small else "", None)
    return small


def tiny_config(family, layers=2, head_size=16, **changes):
    kind = transformers.CONFIG_MAPPING[family]
    if family == "gpt_neo":
        changes["attention_types"] = [[["global"], layers]]
    changes = NEEDS.get(family, {}) | changes
    return kind(**shrunk(kind().to_dict(), layers, head_size) | changes)


def example_for(model, batch=2, tokens=8):
    generator = torch.Generator().manual_seed(0)
    config, name = model.config, model.main_input_name
    ids = torch.randint(3, VOCABULARY, (batch, tokens), generator=generator, device="cpu")
    if name == "pixel_values":
        size = config.image_size
        shape = config.num_channels, *((size, size) if isinstance(size, int) else size)
    elif name == "input_values":
        shape = (4000,)
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        shape = config.num_mel_bins, 2 * config.max_source_positions
    elif name == "input_features":
        shape = tokens, config.feature_projection_input_dim
    else:
        shape = None
    example = {name: ids}
    if shape is not None:
        example[name] = torch.randn(batch, *shape, generator=generator, device="cpu")
    if config.is_encoder_decoder:
        example["decoder_input_ids"] = ids[:, 1:]
    return {key: value.to(torch.get_default_device()) for key, value in example.items()}


def tiny(family, layers=2, kind=transformers.AutoModel, attn_implementation=None, **changes):
    """A model and an example for it."""
    model = kind.from_config(
        tiny_config(family, layers, **changes), attn_implementation=attn_implementation
    )
    return model, example_for(model)
